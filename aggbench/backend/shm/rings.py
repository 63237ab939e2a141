"""The kernel that streams bytes between pairs of ranks.

Each ordered pair has a ring: a count of bytes written, a count of bytes read, and the bytes.
"""

import numpy as np

from aggbench.backend.shm.atomics import acquire, back_off, release
from aggbench.backend.shm.lockstep import LINE
from aggbench.kernels.jit import copy_bytes, kernel, pointer

# The fields of a stream, which is this rank's end of a ring. LEFT is negative while it is idle.
RING, WRITES, ADDRESS, LEFT = range(4)
FIELDS = 4
COUNTS_BYTES = 2 * LINE

# Publishing in pieces lets the reader copy one while the writer copies the next.
_PIECE_BYTES = 256 * 1024

STALLED, MOVED = -1, -2


@kernel("i8(i8, i8, i8, i8)")
def move(streams_at: int, count: int, capacity: int, yields: int) -> int:
    """Move bytes until a stream has none left, and return its index.

    After a long wait, or any wait if `yields` is negative, it returns whether anything MOVED or
    all streams STALLED.
    """
    streams = pointer(streams_at, np.int64)
    attempt, outcome = 0, STALLED
    while True:
        attempt += 1
        for index in range(count):
            at = index * FIELDS
            left, ring, writes = streams[at + LEFT], streams[at + RING], streams[at + WRITES]
            if left < 0:
                continue
            written, read = acquire(ring), acquire(ring + LINE)
            position = written if writes else read
            ready = capacity - (written - read) if writes else written - read
            size = min(left, ready, _PIECE_BYTES, capacity - position % capacity)
            if size > 0:
                shared = ring + COUNTS_BYTES + position % capacity
                if writes:
                    copy_bytes(shared, streams[at + ADDRESS], size)
                else:
                    copy_bytes(streams[at + ADDRESS], shared, size)
                release(ring if writes else ring + LINE, position + size)
                streams[at + ADDRESS] += size
                streams[at + LEFT] -= size
                attempt, outcome = 0, MOVED
            if size == left:
                streams[at + LEFT] = -1
                return index
        if attempt and (yields < 0 or not back_off(attempt, yields)):
            return outcome
