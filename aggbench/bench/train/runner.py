"""Training runs, so that one that fails or diverges costs only itself."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from aggbench.bench.ranks import Ranks
from aggbench.bench.site import Site
from aggbench.bench.train import loop
from aggbench.bench.train.cases import Case


def run(
    cases: list[Case], site: Site, on_progress: Callable[[str], None]
) -> Generator[dict[str, Any], None, None]:
    """Each run's entry for the result file, as it finishes."""
    with closing(Ranks(site)) as ranks:
        for case in cases:
            outcome = ranks.attempt(
                case, case.seed, loop.prepare, loop.train, lambda results: results[0], on_progress
            )
            yield ranks.entry(case) | {"curve": [], "aggregating_s": None} | outcome
