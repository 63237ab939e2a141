"""Measuring again if the job was suspended, as by Ctrl-Z or a scheduler."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from aggbench.bench.site import Site
from aggbench.launcher import clock
from aggbench.launcher.pool import RankError

T = TypeVar("T")

_ATTEMPTS = 3


def undisturbed(site: Site, work: Callable[[], T], is_timed: bool = True) -> T:
    """What `work` gives or raises when the job runs without a break.

    The ranks' clocks go on in a suspension, so their timeouts expire and their times are too long.
    """
    for left in reversed(range(_ATTEMPTS)):
        before = clock.suspended_s()
        try:
            result = work()
            if not is_timed or not site.anywhere(clock.suspended_s() > before):
                return result
        except RankError:
            if not site.anywhere(clock.suspended_s() > before):
                raise
        if left and site.is_leader:
            warnings.warn("the job was suspended, so this measurement starts again", stacklevel=1)
    raise RankError(
        f"the job was suspended in each of {_ATTEMPTS} attempts: let it run without a break"
    )
