"""The `aggbench` process group, with its transports, its meter and its emulated link.

Importing this registers the backend with torch.distributed. It sits below that interface, so DDP
and a user's strategy get its speed, byte counts and emulation without knowing. Start with
`group.py` and `shm/lockstep.py`.

Control messages are the ranks' agreement before a call, and the collectives of `aggbench.comm`.
They have a group of their own: see `routes.control`.

A call becomes a prediction in four steps:

1. `meter.py` notes each rank's calls, with their groups, roots and peers.
2. `bench/tracing.py` makes the trace of a mean step, which the result file keeps.
3. `network/costs.py` gives one call's time on a `Cluster`, from the transport's algorithm or from
   measured curves. `emulation.py` holds a call for that long.
4. `network/replay.py` plays a whole trace by the same rules. For another number of ranks,
   `analysis/carrying.py` first works out the calls there, or says why it cannot.
"""

from aggbench.backend import group

group.register_backend()
