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
    """Run the suite of `aggbench check` on a strategy, from a test of your own.

    Each property is printed as passed, as not applicable with the reason, or as failed with the
    smallest example found and a hint. pytest shows that with `-s` or on a failure.

    **Properties.**

    - Layouts: shapes, dtypes and finite values in each.
    - Ops: each op and its alias. One that the class accepts by having no `ops` must be right, or
      raise. Values are compared with the true ones only if the strategy is exact, and otherwise
      with its own `avg`.
    - Models: unused branches, a layer unfrozen later, shared, strided, mixed, scalar, empty,
      complex and sparse parameters, buffers, accumulation, and ranks that differ. Parameters have
      names such as `fc.weight`; for a `partition`, names that go to each part in turn.
    - Values: float16 near its limit, infinity and NaN, zeros, ties, tiny tensors, large indices,
      bfloat16, and a missing `denom`. A subclass whose float16 sum overflows, as a plain
      all-reduce's does, is told so and does not fail. A deferred result may show an infinity as
      late as it is due.
    - State: the global random state is untouched, resuming is exact, memory does not grow, and
      nothing hangs.
    - Two hosts: an even number of ranks, from four, is two hosts by `LOCAL_RANK`,
      `LOCAL_WORLD_SIZE`, `GROUP_RANK` and `GROUP_WORLD_SIZE`. Results may differ from one host's,
      but not by a factor, and the claims must hold.
    - A subgroup: on ranks such as 1 and 3 of four, the results are those of a world of that size,
      and the default group is not used. To refuse a subgroup, raise `aggbench.errors.InputError`.
    - Training: `attach` and `AggregatingOptimizer` give what the explicit call gives. `attach` runs
      with a loss scale and with `bucket.async_op` set, unless it refuses the strategy or the ranks
      disagree.

    Trials of models and values run both during a `warmup` and after it. The middle of a long one is
    skipped by advancing `bucket.step`.

    **Claims**, as the strategy lists them in `claims`.

    - `exact`: the true result, up to rounding, on several models in every layout and for 800 steps
      on one.
    - `agrees`: all ranks get the same result, on those models and for 100 steps on one.
    - `unbiased`: the expected result is the true one. It takes 300 draws on an input whose sign
      changes at random, and 150 from states with no residual, so that error feedback cannot hide a
      bias.
    - `tracks_mean`: the running mean approaches the true one. Its error falls between steps 100 and
      800, or is under 1%, and it settles at no multiple of the mean.
    - `consensus`: repeating it brings all ranks to the mean. Within 1,600 rounds the distance is
      under 1%, or still halving.
    - `agrees_eventually`: repeating it brings the ranks together, though not at their mean, as
      under `noloco` or `diloco:alpha=0.5`. Within 400 exchanges their spread is under 1%, or still
      halving.

    A subclass with no claims is told which hold, and fails if it reaches the mean in no sense. A
    median, a majority vote or momentum correction does not aim at the mean, and claims only
    `agrees`; then every rank's data must be able to change the result. Under error feedback a codec
    claims `agrees` and `tracks_mean`, unless it sets `claims` itself; with a `decay` below 1, only
    `agrees`.

    **Limits.** All ranks are forked on one machine, so they share a host name and a seed for
    `hash`. A fault that needs those to differ goes unseen. The longest trials run on one world size
    only, by default three.

    Args:
        spec: the strategy's spec, or its class.
        world_size: the ranks to check on, or several such numbers, from 2 to 32. By default 2, 3,
            and 4 as two hosts, and 5 as well for a neighbour-only strategy, less those that
            `_agg_check` refuses.
        timeout: seconds after which a step counts as hung.
        device: `cpu` or `cuda`, where the trials' models are.

    Raises:
        AssertionError: with an example and a hint for each property that failed.

    Examples:
        >>> import aggbench
        >>> aggbench.testing.check("allreduce", world_size=2)  # doctest: +ELLIPSIS
        passed          shapes, dtypes and finite values, packed
        ...
        passed          no hang
    """
    __tracebackhide__ = True
    suite, failures = Suite(spec, timeout, device=device, world_size=world_size), []
    for finding in suite:
        print(finding)
        if finding.status == FAILED:
            failures.append(str(finding))
    if failures:
        raise AssertionError("\n".join([f"{suite.recipe} fails aggbench check:", *failures]))
