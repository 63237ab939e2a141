"""The fixture `aggbench_benchmark`. pytest loads this for every suite, so it imports nothing."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest


class Replay:
    """A clock for pytest-benchmark that advances only by times that were measured elsewhere."""

    _now = 0.0

    @classmethod
    def read(cls) -> float:
        return cls._now

    @classmethod
    def install(cls, item: pytest.Item) -> None:
        """Make it the clock of a test's `benchmark`, and keep the test's other settings."""
        marker = item.get_closest_marker("benchmark")
        settings = dict(marker.kwargs if marker else {}) | {"timer": cls.read}
        item.add_marker(pytest.mark.benchmark(**settings), append=False)

    @classmethod
    def play(cls, benchmark: Any, samples_s: Sequence[float]) -> None:
        def advance(left: Iterator[float]) -> None:
            cls._now += next(left, 0)

        benchmark.pedantic(advance, (iter(samples_s),), rounds=len(samples_s))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        uses = "aggbench_benchmark" in getattr(item, "fixturenames", ())
        if uses and config.pluginmanager.hasplugin("benchmark"):
            Replay.install(item)


@pytest.fixture
def aggbench_benchmark(benchmark: Any) -> Callable[..., dict[str, Any]]:
    """`aggbench_benchmark(strategy, model="mlp", …)` times a strategy on real ranks.

    The strategy is a spec or a class, and the keywords are the options of `aggbench run`. It
    returns the case as a result file would hold it. It needs pytest-benchmark.
    """

    def run(strategy: str | type, model: str | None = None, **options: Any) -> dict[str, Any]:
        __tracebackhide__ = True
        from aggbench.bench.single import measure_one

        if benchmark.disabled:
            options["iters"] = 1
        case = measure_one(strategy, model, **options)
        if case["status"] != "ok":
            pytest.fail(f"{case['spec']}: {case['error']}\n{case.get('traceback', '')}", False)
        benchmark.extra_info.update({k: v for k, v in case.items() if not isinstance(v, list)})
        Replay.play(benchmark, case["samples_s"])
        return case

    return run
