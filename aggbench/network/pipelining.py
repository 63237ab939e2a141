"""In how many pieces a pipelined call travels. The exchanges and the predictions both ask here.

A trace has the whole call, and a prediction cuts it for the cluster in hand. With P pieces, the
shorter of their traffic and the measured `pipelined_s` is hidden, except for one part in P. Under
the DDP hook and in deferred work a bucket stays whole, since the next bucket or step overlaps it.

On a real network the count can depend on a timed all-reduce, and so differ between runs. That can
change the last bit of a 16-bit sum on three hosts or more, but never a quantizer's result.
"""

from collections.abc import Callable

_MOST_PIECES = 16
_LEAST_SHARE_BYTES = 2**20
# A GPU encodes a smaller share in about the time that its launches take.
_LEAST_NCCL_SHARE_BYTES = 2**24
# About what the quickest codec takes on a CPU. No more than that can be gained from an overlap.
_ENCODING_S_PER_BYTE = 0.25e-9


def count_pieces(
    kind: str, payload_bytes: float, ranks: int, transport: str, latency_s: Callable[[], float]
) -> int:
    """Each piece waits for the network, so there are no more than the overlap pays for.

    Args:
        payload_bytes: what a rank hands over in all the pieces together.
        latency_s: gives the time of a tiny all-reduce. It is called only if that matters.
    """
    share = payload_bytes if kind == "all_gather" else payload_bytes / ranks
    least = _LEAST_NCCL_SHARE_BYTES if transport == "nccl" else _LEAST_SHARE_BYTES
    count = min(_MOST_PIECES, share // least) if ranks > 1 else 1
    if count > 1 and transport != "nccl" and (seconds := latency_s()):
        count = min(count, _ENCODING_S_PER_BYTE * share * ranks // seconds)
    return max(1, int(count))
