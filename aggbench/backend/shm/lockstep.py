"""The kernels of the collectives, in which all ranks move in lockstep.

Each rank has a counter of finished steps, and two slots; step s + 1 starts once every counter has
been raised for step s. A slot has a share for each other rank, and the two take turns with it,
so one barrier moves a chunk.

Whoever reads a share writes its answer over it. A cache line then changes hands once for both
directions. To write a line that another core has only read is several times as slow, where the two
have no cache in common.

In a collective's first step each rank also posts a header that describes the call. All ranks
compare all headers before they read any data, and so they all refuse a mismatch together.

A kernel that has waited long returns WAITING. Called again, it goes on from the counters.
"""

from typing import Any

import numpy as np

from aggbench.backend.shm import reducers
from aggbench.backend.shm.atomics import acquire, back_off, release
from aggbench.kernels.jit import copy_bytes, inline, kernel, pointer, prefetch

DONE, WAITING, MISMATCH = range(3)

# The fields of a rank's private context. FIRST is its counter when the present collective began.
# LONGEST is read from the headers in step 1: by the last step, a peer may have posted its next one.
ME, SIZE, COUNTERS, HEADERS, HEADER_BYTES, SLOTS, SLOT_BYTES, FIRST, LONGEST = range(9)

#: Counters lie this far apart, so that no two share a cache line or the one prefetched with it.
LINE = 128

#: A reduce-scatter works on this many bytes of each part at a time: few, so that the reads and
#: writes of all its streams of memory overlap.
BLOCK = 1024

# A header: what is called, and the bytes of an all-reduce. An exchange goes on with the bytes
# that it sends to each rank, and then those that it expects from each.
CALL, BYTES, PEER_BYTES = range(3)


@inline
def _header(context: Any, rank: int) -> Any:
    index = 2 * rank + (context[FIRST] & 1)
    return pointer(context[HEADERS] + index * context[HEADER_BYTES], np.int64)


@inline
def _slot(context: Any, rank: int, step: int) -> int:
    return context[SLOTS] + (2 * rank + ((context[FIRST] + step) & 1)) * context[SLOT_BYTES]


@inline
def _next_step(context: Any) -> int:
    return acquire(context[COUNTERS] + context[ME] * LINE) - context[FIRST]


@inline
def _finish_step(context: Any, step: int) -> None:
    release(context[COUNTERS] + context[ME] * LINE, context[FIRST] + step + 1)


@inline
def _all_reached(context: Any, step: int, yields: int) -> bool:
    attempt = 0
    for rank in range(context[SIZE]):
        while acquire(context[COUNTERS] + rank * LINE) < context[FIRST] + step:
            if not back_off(attempt, yields):
                return False
            attempt += 1
    return True


@inline
def _calls_match(context: Any) -> bool:
    mine = _header(context, context[ME])
    for rank in range(context[SIZE]):
        theirs = _header(context, rank)
        if theirs[CALL] != mine[CALL] or theirs[BYTES] != mine[BYTES]:
            return False
    return True


@inline
def _find(table: Any, count: int, position: int) -> int:
    low, high = 0, count - 1
    while low < high:
        middle = (low + high + 1) // 2
        if table[count + middle] <= position:
            low = middle
        else:
            high = middle - 1
    return low


@inline
def locate(table: Any, count: int, position: int, left: int) -> tuple[int, int]:
    """Where a byte of the joined tensors lies, and how many of `left` follow it there."""
    index = _find(table, count, position)
    size = min(left, table[count + index + 1] - position)
    return table[index] + position - table[count + index], size


@inline
def _trade(share: int, target: int, taken: int, source: int, given: int) -> None:
    """Take bytes out of a share, and put others in their place."""
    both = max(0, min(taken, given))
    shared, out, fresh = (
        pointer(share, np.uint8),
        pointer(target, np.uint8),
        pointer(source, np.uint8),
    )
    for i in range(both):
        out[i] = shared[i]
        shared[i] = fresh[i]
    copy_bytes(target + both, share + both, max(0, taken - both))
    copy_bytes(share + both, source + both, max(0, given - both))


@inline
def _collect_and_stage(
    table: Any, count: int, end: int, share: int, size: int, old: int, new: int
) -> None:
    """Trade the result for the position `old`, if that is not negative, for the data at `new`."""
    taken, given, at = min(size, end - old) if old >= 0 else 0, min(size, end - new), 0
    while at < max(taken, given):
        target, source, run = 0, 0, size
        if at < taken:
            target, run = locate(table, count, old + at, taken - at)
        if at < given:
            source, run = locate(table, count, new + at, min(run, given - at))
        _trade(share + at, target, run * (at < taken), source, run * (at < given))
        at += run


@kernel("i8(i8, i8, i8, i8, i8, i8, i8, i8, i8)")
def all_reduce(
    context_at: int,
    call: int,
    table_at: int,
    count: int,
    begin: int,
    end: int,
    reducer: int,
    yields: int,
    first: int,
) -> int:
    """Reduce the bytes from `begin` to `end` of `count` tensors, as if those were joined.

    The table holds their addresses, and then the `count + 1` offsets of their ends in the joined
    bytes. A chunk has a share for each rank, and takes three steps, which overlap with those of
    its neighbours: stage the others' shares in this rank's slot; reduce this rank's share, in
    all their slots; collect the others' results.
    """
    context, table = pointer(context_at, np.int64), pointer(table_at, np.int64)
    me, n, total = context[ME], context[SIZE], end - begin
    share = min(context[SLOT_BYTES] // n // LINE, total // (n * LINE) + 1) * LINE
    chunks = max(1, (total + n * share - 1) // (n * share))
    step = _next_step(context)
    while True:
        if step == 0:
            header = _header(context, me)
            header[CALL], header[BYTES] = call, table[2 * count]
        elif not _all_reached(context, step, first):
            return WAITING
        elif step == 1 and not _calls_match(context):
            return MISMATCH
        first = yields
        for owner in range(n):
            if owner != me:
                place, new = _slot(context, me, step) + owner * share, (step * n + owner) * share
                old = begin + new - 2 * n * share if step > 1 else -1
                _collect_and_stage(table, count, end, place, share, old, begin + new)
        start, at = begin + ((step - 1) * n + me) * share, 0
        while step > 0 and at < min(share, end - start):
            data, size = locate(table, count, start + at, min(share, end - start) - at)
            parts = _slot(context, 0, step - 1) + me * share + at
            reducers.call(reducer, data, parts, 2 * context[SLOT_BYTES], size, me, n)
            at += size
        if step == chunks + 1:
            context[FIRST] += step
            return DONE
        _finish_step(context, step)
        step += 1


@inline
def _longest_message(context: Any) -> int:
    """The most bytes that any rank sends to another, or −1 if one expects another number."""
    n, longest = context[SIZE], 0
    for sender in range(n):
        for receiver in range(n):
            size = _header(context, sender)[PEER_BYTES + receiver]
            if size != _header(context, receiver)[PEER_BYTES + n + sender]:
                return -1
            longest = max(longest, size)
    return longest


@inline
def _begin_step(context: Any, call: int, table: Any, step: int, yields: int) -> int:
    """Post an exchange's header, or wait for the others. DONE says that the step may go ahead."""
    n = context[SIZE]
    if step == 0:
        header = _header(context, context[ME])
        header[CALL], header[BYTES] = call, 0
        for i in range(2 * n):
            header[PEER_BYTES + i] = table[2 * n + i]
    elif not _all_reached(context, step, yields):
        return WAITING
    elif step == 1:
        context[LONGEST] = _longest_message(context)
        if not _calls_match(context) or context[LONGEST] < 0:
            return MISMATCH
    return DONE


@inline
def _share_with(context: Any, peer: int, step: int, piece: int) -> int:
    """Of a pair's two shares, the one that the peer wrote in the step before."""
    owner, guest = (peer, context[ME]) if step % 2 else (context[ME], peer)
    return _slot(context, owner, 0) + guest * piece


@kernel("i8(i8, i8, i8, i8, i8, i8)")
def exchange(
    context_at: int, call: int, table_at: int, personal: int, yields: int, first: int
) -> int:
    """Move bytes between any ranks: the gathers, scatter, broadcast, all-to-all and barrier.

    The table holds an address for each rank to send from, one for each to receive into, and
    then their sizes. Unless messages are `personal`, a rank sends the same bytes to all, and
    stages them once: in slot s % 2 in step s.
    """
    context, table = pointer(context_at, np.int64), pointer(table_at, np.int64)
    me, n = context[ME], context[SIZE]
    piece = context[SLOT_BYTES] // n // LINE * LINE if personal else context[SLOT_BYTES]
    step = _next_step(context)
    while True:
        status = _begin_step(context, call, table, step, first)
        if status != DONE:
            return status
        first = yields
        for peer in range(n):
            at = step * piece
            target, taken = (
                table[n + peer] + at - piece,
                min(piece, table[3 * n + peer] - at + piece),
            )
            source, given = table[peer] + at, min(piece, table[2 * n + peer] - at)
            if personal:
                share = _share_with(context, peer, step, piece)
                _trade(share, target, taken if step else 0, source, given)
            else:
                _trade(_slot(context, peer, step - 1), target, taken if step else 0, 0, 0)
                _trade(_slot(context, me, step), 0, 0, source, given * (peer == (me + 1) % n))
        if step > 0 and step * piece >= context[LONGEST]:
            context[FIRST] += step
            return DONE
        _finish_step(context, step)
        step += 1


@kernel("i8(i8, i8, i8, i8, i8, i8, i8)")
def reduce_scatter(
    context_at: int, call: int, table_at: int, reducer: int, workspace: int, yields: int, first: int
) -> int:
    """An exchange of personal messages, which are reduced as they arrive.

    The table is an exchange's, with this rank's own part among those to send, and its output as
    the place for all to receive. A reducer writes its result over every part, so they pass through
    the workspace: nothing but the parts themselves goes between the cores.
    """
    context, table = pointer(context_at, np.int64), pointer(table_at, np.int64)
    me, n = context[ME], context[SIZE]
    piece = context[SLOT_BYTES] // n // LINE * LINE
    step = _next_step(context)
    while True:
        status = _begin_step(context, call, table, step, first)
        if status != DONE:
            return status
        first = yields
        for at in range(0, piece, BLOCK):
            block, new = min(BLOCK, piece - at), step * piece + at
            taken = min(block, table[3 * n + me] - new + piece) if step else 0
            output, own = table[n + me] + new - piece, table[me] + new - piece
            if taken > 0:  # Memory fetches these while the parts are traded.
                prefetch(own, taken)
                prefetch(output, taken)
            for peer in range(n):
                given = min(block, table[2 * n + peer] - new)
                if peer != me and max(taken, given) > 0:
                    share = _share_with(context, peer, step, piece) + at
                    _trade(share, workspace + peer * BLOCK, taken, table[peer] + new, given)
            if taken > 0:
                if output != own:
                    copy_bytes(output, own, taken)
                reducers.call(reducer, output, workspace, BLOCK, taken, me, n)
        if step > 0 and step * piece >= context[LONGEST]:
            context[FIRST] += step
            return DONE
        _finish_step(context, step)
        step += 1
