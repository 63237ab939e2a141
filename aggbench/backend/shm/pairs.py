"""A weighted sum with some neighbours, which reads their data where it arrives.

Only those ranks take part. As in `lockstep`, two ranks take turns with two shares: each reads the
other's chunk and writes its own next one over it. A rank also has a counter of its steps with each
peer, and two headers, which successive calls use in turn.
"""

import threading
from array import array
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from aggbench.backend.shm.atomics import YIELDS, acquire, back_off, release
from aggbench.backend.shm.collectives import table_of, wait_out
from aggbench.backend.shm.lockstep import DONE, LINE, MISMATCH, WAITING, locate
from aggbench.backend.shm.segment import Segment
from aggbench.backend.shm.watch import Watch
from aggbench.kernels.jit import address, copy_bytes, inline, kernel, pointer, prefetch, scratch
from aggbench.kernels.layers import read, write

# The fields of a peer: the two ends of the pair, the counter
# when this call began, the calls before it, and whether this rank takes and gives data.
_MINE, _THEIRS, _FIRST, _CALLS, _TAKES, _GIVES = range(_FIELDS := 6)
_BLOCK = 256


@inline
def _header(peer: Any, end: int) -> Any:
    return pointer(peer[end] + LINE + LINE // 2 * (peer[_CALLS] & 1), np.int64)


@inline
def _begin_step(peer: Any, step: int, size: int, width: int, yields: int) -> int:
    if step == 0:
        mine = _header(peer, _MINE)
        mine[0], mine[1], mine[2], mine[3] = size, width, peer[_GIVES], peer[_TAKES]
        return DONE
    attempt, theirs = 0, _header(peer, _THEIRS)
    while acquire(peer[_THEIRS]) < peer[_FIRST] + step:
        if not back_off(attempt, yields):
            return WAITING
        attempt += 1
    posted = theirs[0], theirs[1], theirs[2], theirs[3]
    return MISMATCH if step == 1 and posted != (size, width, peer[_TAKES], peer[_GIVES]) else DONE


@kernel("i8(i8, i8, i8, i8, i8, i8, i8, i8, i8)")
def _mix(
    peers_at: int,
    peers: int,
    weights_at: int,
    table_at: int,
    count: int,
    width: int,
    share: int,
    yields: int,
    first: int,
) -> int:
    """Step s sends chunk s and mixes chunk s − 1. The weights are the peers', then this rank's."""
    table, weights = pointer(table_at, np.int64), pointer(weights_at, np.float32)
    total, buffer = scratch(_BLOCK, np.float32), scratch(_BLOCK, np.float32)
    size, peer = table[2 * count], pointer(peers_at, np.int64)
    step = acquire(peer[_MINE]) - peer[_FIRST]
    while True:
        for index in range(peers):
            peer = pointer(peers_at + 8 * _FIELDS * index, np.int64)
            status = _begin_step(peer, step, size, width, first)
            if status != DONE:
                return status
        new, at, first = step * share, 0, yields
        taken, given = min(share, size - new + share) if step else 0, min(share, size - new)
        while at < max(taken, given):
            target, source, run = 0, 0, width * _BLOCK
            if at < taken:
                target, run = locate(table, count, new - share + at, min(run, taken - at))
            if at < given:
                source, run = locate(table, count, new + at, min(run, given - at))
                prefetch(source + 2 * run, run)
            length = run // width if at < taken else 0
            values, weight = read(target, length, width, buffer), weights[peers]
            for i in range(length):
                total[i] = weight * values[i]
            for index in range(peers):
                peer = pointer(peers_at + 8 * _FIELDS * index, np.int64)
                place = peer[(peer[_FIRST] + step) & 1] + 2 * LINE + at
                values, weight = read(place, length * peer[_TAKES], width, buffer), weights[index]
                for i in range(length * peer[_TAKES]):
                    total[i] += weight * values[i]
                copy_bytes(place, source, run * peer[_GIVES] * (at < given))
            copy_bytes(target, address(total), 4 * length * (width == 4))
            write(target, length, width, total)
            at += run
        if step > 0 and given <= 0:
            return DONE
        step += 1
        for index in range(peers):
            peer = pointer(peers_at + 8 * _FIELDS * index, np.int64)
            release(peer[_MINE], peer[_FIRST] + step)


class Pairs:
    """One rank's ends of all pairs, which start at `offset`."""

    def __init__(self, segment: Segment, offset: int, rank: int, size: int, watch: Watch) -> None:
        self.share_bytes = self._share_bytes(size)
        self._segment, self._offset, self._watch = segment, offset, watch
        self._rank, self._size, self._calls = rank, size, [0] * size
        self._lock = threading.Lock()

    @staticmethod
    def _share_bytes(size: int) -> int:
        """There are none in a large group, whose pairs would take too much memory."""
        return min(32, 1024 // size**2) * 4096

    @classmethod
    def bytes_needed(cls, size: int) -> int:
        return size**2 * (2 * LINE + share) if (share := cls._share_bytes(size)) else 0

    def _end(self, owner: int, peer: int) -> int:
        return self._offset + (owner * self._size + peer) * (2 * LINE + self.share_bytes)

    def _counter(self, owner: int, peer: int) -> int:
        return int(self._segment.words(self._end(owner, peer), 8)[0])

    def mix(
        self, tensors: list[Tensor], own: float, sources: dict[int, float], targets: list[int]
    ) -> None:
        """tensors = own · tensors + Σ weight · a source's, for float32 or bfloat16."""
        me, peers, base = self._rank, sorted({*sources, *targets}), self._segment.address
        weights, table = array("f", [*(sources.get(p, 0) for p in peers), own]), table_of(tensors)

        def behind() -> list[int]:
            return [peer for peer in peers if self._counter(peer, me) < self._counter(me, peer)]

        with self._lock:
            fields = array("q")
            for peer in peers:
                fields.extend((base + self._end(me, peer), base + self._end(peer, me)))
                fields.extend((self._counter(me, peer), self._calls[peer]))
                fields.extend((peer in sources, peer in targets))
                self._calls[peer] += 1
            addresses = [each.buffer_info()[0] for each in (fields, weights, table)]
            arguments = addresses[0], len(peers), *addresses[1:], len(tensors)
            run = partial(_mix, *arguments, tensors[0].itemsize, self.share_bytes, YIELDS)
            self._watch.require_usable()
            try:
                if (status := run(YIELDS)) == WAITING:
                    resume, steps = partial(run, 0), partial(self._counter, me, peers[0])
                    status = wait_out(resume, steps, self._watch, "send or recv", behind, None)
                if status == MISMATCH:
                    raise dist.DistBackendError(
                        f"rank {me} mixes {table[-1]} bytes of {tensors[0].dtype} with the ranks "
                        f"{peers}, and one of them has other data: pass the same sizes and dtypes"
                    )
            except BaseException as error:
                self._watch.give_up(error)
                raise
