"""What each collective costs a rank on a network."""


def wire_bytes(kind: str, payload_bytes: int, peers: int) -> float:
    """Bytes that a rank sends to carry out one call with `peers` other ranks, by ring algorithms.

    `payload_bytes` is what the rank hands over to be sent, so it is zero on a rank that only
    receives a broadcast.
    """
    others_share = peers / (peers + 1)
    once = min(peers, 1)
    factors = {
        "all_reduce": 2 * others_share,
        "all_gather": peers,
        "all_to_all": others_share,
        "reduce_scatter": others_share,
        "scatter": others_share,
        "broadcast": once,
        "reduce": once,
        "gather": once,
        "send": once,
        "barrier": 0,
    }
    return payload_bytes * factors[kind]
