"""Finding out where a command's ranks run.

The first launcher whose variables are set describes the job, so `torchrun` can run inside `srun`.
`MASTER_ADDR` and `MASTER_PORT` override the last column.

    launcher         variables                                   the ranks meet at
    torchrun, yours  RANK, WORLD_SIZE                            MASTER_ADDR and MASTER_PORT
    Open MPI         OMPI_COMM_WORLD_RANK, OMPI_COMM_WORLD_SIZE  loopback, on one host
    MPICH, PMI       PMI_RANK, PMI_SIZE                          loopback, on one host
    srun             SLURM_PROCID, SLURM_STEP_NUM_TASKS          the step's first node

Under `mpirun` and `srun` the port follows from the job's id, from 19000 to 28999, so jobs can share
a host. MPICH gives no id across hosts, so two such jobs with one master need `MASTER_PORT`. A
single task is no job, nor is the shell of `salloc`: a command starts its own ranks there. A process
warns after 30 seconds of waiting for the others, and a command gives up after 5 minutes.

Each of the launcher's processes supervises one rank. A rank's GPU is its local rank modulo the GPUs
that it sees, which has never run on a GPU. Every rank gets as many threads as the rank with the
fewest cores, within any cgroup's CPU quota. Shared memory is used only if every rank can read back
a secret that the first rank of its host wrote there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from aggbench.errors import InputError

if TYPE_CHECKING:
    from aggbench.bench.site import Site

_LEADERS_OWN = ("output", "force", "style")


@contextmanager
def joined() -> Iterator["Site"]:
    """Under a launcher, all processes must have been given the same command."""
    from aggbench.bench import site

    context = click.get_current_context()
    options = {
        option.opts[0]: context.params[option.name]
        for option in context.command.params
        if option.name is not None and option.name not in _LEADERS_OWN
    }
    spelt = {k: ", ".join(map(str, v)) if isinstance(v, tuple) else v for k, v in options.items()}
    found, is_early = site.find(), False
    try:
        found.require_same({"the command": context.command.name} | spelt)
        yield found
    except (InputError, click.ClickException, SystemExit):  # All processes end like this at once.
        raise
    except BaseException:
        is_early = True
        raise
    finally:
        found.close(is_early)
