"""The bytes of a training run: the busiest rank's, or those on the busiest emulated host's link."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

import torch.distributed as dist

from aggbench.backend.meter import Meter
from aggbench.bench.train.cases import Case
from aggbench.network.replay import Links

#: The bytes that one rank has put on each link.
Sent = dict[Hashable, float]


def new_meter(case: Case) -> Meter:
    """It keeps each call's group where hosts have several ranks, since some calls stay inside."""
    shares_links = case.cluster is not None and 1 < case.cluster.ranks_per_host < case.world_size
    return Meter(tally=Counter() if shares_links else None)


def sent(counted: Meter, case: Case, scale: float = 1) -> Sent:
    """This rank's bytes so far, times `scale`."""
    rank = dist.get_rank()
    if counted.tally is None or case.cluster is None:
        return {rank: scale * counted.wire_bytes}
    links, found = Links(case.cluster), defaultdict[Hashable, float](float)
    for call, count in counted.tally.items():
        if call.kind != "recv" or call.peer is not None:  # Its sender counts it in any case.
            for link, size in links.host_bytes_of(rank, call).items():
                found[link] += scale * count * size
    return dict(found)


def busiest(ranks: Iterable[Sent]) -> float:
    """The most that all the ranks together have put on one link."""
    totals = defaultdict[Hashable, float](float)
    for each in ranks:
        for link, size in each.items():
            totals[link] += size
    return max(totals.values(), default=0)
