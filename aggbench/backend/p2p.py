"""Exchanging tensors with a few ranks, on any backend."""

from collections import deque
from collections.abc import Callable, Iterable

import torch.distributed as dist
from torch import Tensor

from aggbench.backend import emulation, meter, routes, staging
from aggbench.backend.default_group import backend_of, resolve
from aggbench.backend.group import Group, forbidden
from aggbench.kernels import dispatch, layers

# Apart from the messages that the program itself may have in flight.
_TAG = 0x61676762

#: Neighbours exchange a long tensor in pieces, of which so many travel at once.
PIECES_IN_FLIGHT = 2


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


def mix_in_place(
    tensors: list[Tensor],
    own: float,
    sources: dict[int, float],
    targets: list[int],
    group: dist.ProcessGroup,
    piece_bytes: Callable[[], Iterable[int]],
) -> bool:
    """tensors = own · tensors + Σ weight · a source's, or say that shared memory cannot do that.

    It is counted as the pieces that it would be sent in, so that its trace holds on a network.
    """
    shared = None if emulation.active or forbidden.get() else routes.shared_memory(group)
    if shared is None or shared._shm is None or not shared._shm.pairs.share_bytes:
        return False
    # The neighbours must choose alike, so nothing counts here that may differ between ranks.
    if dispatch.is_accelerator(tensors[0].device) or not layers.suit(tensors):
        return False
    if counter := meter.active:
        counter.end_decoding()
        start = counter.now()
    plain = [*map(staging.staged, tensors)]
    shared._shm.pairs.mix(plain, own, sources, targets)
    staging.copy_back(tensors, plain)
    if counter:
        _count(counter, shared, piece_bytes(), [*sources], targets)
        counter.unblock(start)
    return True


def _count(
    counter: meter.Meter, group: Group, sizes: Iterable[int], sources: list[int], targets: list[int]
) -> None:
    peers = [*(("recv", peer) for peer in sources), *(("send", peer) for peer in targets)]
    in_flight: deque[tuple[int, str]] = deque()
    for size in sizes:
        for _ in peers if len(in_flight) == PIECES_IN_FLIGHT * len(peers) else ():
            counter.end(*in_flight.popleft())
        for kind, peer in peers:
            index = counter.count(group._call(kind, size, peer, _TAG), group._name, size)
            counter.launch(index, kind, None)
            in_flight.append((index, kind))
    for index, kind in in_flight:
        counter.end(index, kind)
