"""What each collective costs. The emulator and the predictions both ask here."""

from aggbench.network.link import Load


def load(kind: str, payload_bytes: float, peers: int, ranks_per_host: int = 1) -> Load:
    """One collective of a rank with `peers` others, by ring algorithms.

    The ranks of a host share its link and are neighbours in the ring, which leaves each host once.
    """
    ranks = peers + 1
    others, remote = -(-ranks // ranks_per_host) - 1, max(0, ranks - ranks_per_host)
    once = min(others, 1)
    share = once * peers / ranks
    factors = {
        "all_reduce": 2 * share,
        "all_gather": once * peers,
        "all_to_all": ranks_per_host * remote / ranks,
        "reduce_scatter": share,
        "scatter": remote / ranks,
        "gather": remote,
        "broadcast": once,
        "reduce": once,
        "send": once,
        "barrier": 0,
    }
    return Load(payload_bytes * factors[kind], others * (2 if kind == "all_reduce" else 1))


def wire_bytes(kind: str, payload_bytes: int, peers: int) -> float:
    """Bytes that a rank sends to carry out one call with `peers` other ranks.

    `payload_bytes` is what the rank hands over to be sent, so it is zero on a rank that only
    receives a broadcast. In a gather, only the root's link carries more than one rank's part.
    """
    return load("reduce" if kind == "gather" else kind, payload_bytes, peers).bytes
