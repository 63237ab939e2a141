"""Exchanging tensors with a few ranks, on any backend."""

import torch.distributed as dist
from torch import Tensor

from aggbench.backend import staging
from aggbench.backend.default_group import backend_of, resolve

# Apart from the messages that the program itself may have in flight.
_TAG = 0x61676762


class SendRecv:
    """Sends and receives in flight between ranks of a group, which are given relative to it."""

    def __init__(
        self,
        sends: dict[int, Tensor],
        receives: dict[int, Tensor],
        group: dist.ProcessGroup | None,
    ) -> None:
        resolved = resolve(group)
        self._receives = self._landing = receives
        tensors = [*sends.values(), *receives.values()]
        if tensors and tensors[0].is_cuda and backend_of(resolved) == "nccl":
            # NCCL deadlocks if neighbours that exchange both ways do not batch their calls.
            calls = [dist.P2POp(dist.isend, t, group=group, group_peer=p) for p, t in sends.items()]
            calls += [
                dist.P2POp(dist.irecv, t, group=group, group_peer=p) for p, t in receives.items()
            ]
            self._works = dist.batch_isend_irecv(calls)
            return
        # Stock gloo sends and receives host tensors only.
        self._sends = {peer: staging.staged(tensor) for peer, tensor in sends.items()}
        self._landing = {peer: staging.host_buffer(tensor) for peer, tensor in receives.items()}
        self._works = [resolved.recv([t], peer, _TAG) for peer, t in self._landing.items()]
        self._works += [resolved.send([t], peer, _TAG) for peer, t in self._sends.items()]

    def wait(self) -> dict[int, Tensor]:
        """What was received from each rank. It may be called again, which gloo's may not."""
        while self._works:
            self._works.pop(0).wait()
        staging.copy_back([*self._receives.values()], [*self._landing.values()])
        self._landing = self._receives
        return self._receives
