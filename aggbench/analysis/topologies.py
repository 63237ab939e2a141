"""The table of `aggbench list topologies`."""

from aggbench.analysis.text import Table


def describe(world_size: int) -> list[Table | str]:
    # numpy would slow down every other command's start.
    from aggbench.topology import create
    from aggbench.topology.families import FAMILIES

    rows = []
    for name, family in FAMILIES.items():
        topology = create(name, world_size)
        rows.append(
            [name, family.summary, str(topology.degree()), f"{topology.spectral_gap():.4g}"]
        )
    return [
        Table(
            f"Topologies of {world_size} ranks",
            ["name", "neighbours", "degree", "spectral gap"],
            rows,
            2,
        ),
        "The degree is the most ranks that one sends to in a round. The gap is the share of the "
        "disagreement that a round removes in the long run; where the neighbours change, it is "
        "taken over a period, and is 1 if that ends in the exact mean. Also topology=FILE, an "
        "edge list.",
    ]
