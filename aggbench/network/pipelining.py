"""In how many pieces a pipelined call travels. The exchanges and the predictions both ask here."""

_MOST_PIECES = 16
# Each piece waits for the network's latencies. With a rank's share of it as large as one of
# gloo's segments, those are at most twice the latencies of gloo's all-reduce of as many bytes.
_LEAST_SHARE_BYTES = 2**20
# A GPU encodes a smaller share in about the time that its launches take.
_LEAST_NCCL_SHARE_BYTES = 2**24


def count_pieces(kind: str, payload_bytes: float, ranks: int, transport: str) -> int:
    """`payload_bytes` is what a rank hands over in all the pieces together."""
    share = payload_bytes if kind == "all_gather" else payload_bytes / ranks
    least = _LEAST_NCCL_SHARE_BYTES if transport == "nccl" else _LEAST_SHARE_BYTES
    return max(1, min(_MOST_PIECES, int(share // least))) if ranks > 1 else 1
