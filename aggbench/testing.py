"""For users' own test suites."""

from collections.abc import Iterable

from aggbench.bench.check.findings import FAILED
from aggbench.bench.check.suite import DEFAULT_TIMEOUT_S, Suite

__all__ = ["check"]


def check(
    spec: str | type,
    *,
    world_size: int | Iterable[int] | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
    device: str = "cpu",
) -> None:
    """Run the suite of `aggbench check` on a strategy, given as a spec or as a class.

    The findings are printed, which pytest shows with `-s` or on a failure.

    Args:
        world_size: the ranks to check on, or several such numbers, from 2 to 32. By default 2,
            3, and 4 as two hosts.
        timeout: seconds after which a step counts as hung.
        device: `cpu` or `cuda`, where the trials' models are.

    Raises:
        AssertionError: with an example and a hint for each property that failed.
    """
    __tracebackhide__ = True
    suite, failures = Suite(spec, timeout, device=device, world_size=world_size), []
    for finding in suite:
        print(finding)
        if finding.status == FAILED:
            failures.append(str(finding))
    if failures:
        raise AssertionError("\n".join([f"{suite.recipe} fails aggbench check:", *failures]))
