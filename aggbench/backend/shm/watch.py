"""Ends a wait that cannot succeed, and says whom it was for."""

import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from aggbench.backend.shm.segment import Segment

# A waiting rank checks far more often, so such a gap means that the job was stopped and resumed.
_SUSPENDED_S = 2.0


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


class Watch:
    """The health of one rank's side of a group."""

    def __init__(self, segment: Segment, rank: int, group_timeout: Callable[[], timedelta]) -> None:
        self._segment, self._rank, self._group_timeout = segment, rank, group_timeout
        self.failure: str | None = None
        self._last_check = self._resumed = 0.0

    def check(
        self, doing: str, since: float, awaited: Callable[[], list[int]], timeout: timedelta | None
    ) -> None:
        """Raise if a rank that is `awaited` has gone, or has been awaited for too long.

        With no `timeout`, that is for longer than the group's.
        """
        self.require_usable()
        peers = awaited()
        gone = sorted(set(peers) - set(self.present(peers)))
        # A peer may have done its part just before it left, so ask again.
        missing = awaited()
        if gone := [peer for peer in gone if peer in missing]:
            raise dist.DistBackendError(
                f"{_ranks(gone)} exited or left the group while rank {self._rank} waited in "
                f"{doing}: look for an earlier error there"
            )
        timeout_s = (timeout or self._group_timeout()).total_seconds()
        now = time.monotonic()
        if now - max(since, self._last_check) > _SUSPENDED_S:
            self._resumed = now
        self._last_check = now
        if missing and now - max(since, self._resumed) > timeout_s:
            raise dist.DistBackendError(
                f"timed out after {timeout_s:g} s in {doing}: rank {self._rank} is waiting "
                f"for {_ranks(missing)}. All ranks must make the same calls in the same order; "
                "if one is only slow, raise the timeout of the group"
            )

    def present(self, ranks: list[int]) -> list[int]:
        return [rank for rank in ranks if rank == self._rank or not self._segment.has_left(rank)]

    def give_up(self, error: BaseException) -> None:
        """An operation was left half done, so no later one can be trusted."""
        self.failure = self.failure or str(error) or type(error).__name__

    def require_usable(self) -> None:
        if self.failure is not None:
            raise dist.DistBackendError(f"this group is out of use: {self.failure}")
