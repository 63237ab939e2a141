"""The processes that cases run on: reused from case to case, and restarted after a failure."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from aggbench.backend import default_group
from aggbench.bench.cases import Case
from aggbench.bench.choices import all_counted
from aggbench.bench.compiling import compile_kernels
from aggbench.bench.site import Site
from aggbench.bench.suspension import undisturbed
from aggbench.launcher.pool import Pool, RankError

# A collective's own timeout says more than the parent's, so it should come first.
_MARGIN_S = 3
_BUILD_TIMEOUT_S = 1800


def _backend(rank: int) -> str:
    return default_group.backend_of()


def _explained(summary: str) -> str:
    """torch's message for a full GPU goes on for a paragraph about its allocator."""
    if "CUDA out of memory" not in summary:
        return summary
    remedy = "use fewer ranks on each GPU, a 16-bit dtype, or --sample"
    return f"{'. '.join(summary.split('. ')[:2])}: {remedy}"


class Ranks:
    """Runs the cases of `run` and of `train` alike. `watchdog` is as for a `Pool`."""

    def __init__(self, site: Site, watchdog: Callable[[], None] | None = None) -> None:
        self._site, self._watchdog = site, watchdog
        self._pool: Pool | None = None
        self._place: tuple[int, str] | None = None
        self._backends: dict[tuple[int, str], str] = {}
        self._unbuildable: dict[object, RankError] = {}

    def _pool_for(self, case: Any) -> Pool:
        place = case.world_size, case.backend
        if self._pool is None or not self._pool.alive or place != self._place:
            self.close()
            self._place, timeout_s, gpus = place, case.settings.timeout_s, case.backend == "nccl"
            self._pool = self._site.pool(
                *place, timeout_s, case.threads, quiet_stdout=True, use_gpus=gpus
            )
            self._backends[place] = self._pool.run(_backend)[0]
            self._pool.watchdog = self._watchdog
        return self._pool

    def attempt(
        self,
        case: Any,
        built: object,
        prepare: Callable[[int, Any], None],
        work: Callable[[int, Any], Any],
        judge: Callable[[list[Any]], dict[str, Any]],
        on_progress: Callable[[Any], None] | None = None,
    ) -> dict[str, Any]:
        """What `judge` makes of the ranks' results, or else the failure.

        `built` names what `prepare` builds, so that what has failed to build is not tried again.
        """
        key = built, case.world_size, case.backend
        try:
            if key in self._unbuildable:
                raise self._unbuildable[key]
            try:
                pool = undisturbed(self._site, partial(self._prepared, case, prepare), False)
            except RankError as error:
                self._unbuildable[key] = error
                raise

            def timed() -> list[Any]:
                ready = pool if pool.alive else self._prepared(case, prepare)
                patience_s = case.settings.timeout_s + _MARGIN_S
                results = ready.run(work, case, patience_s=patience_s, on_progress=on_progress)
                if case.backend != "nccl" and not all(ready.run(all_counted)):
                    self.close()  # The strategy's own groups would leave the next bytes unknown.
                return results

            return judge(undisturbed(self._site, timed))
        except RankError as error:
            return {
                "status": "failed",
                "error": _explained(error.summary),
                "traceback": error.args[1],
            }

    def _prepared(self, case: Any, prepare: Callable[[int, Any], None]) -> Pool:
        pool, identity = self._pool_for(case), case.identity()
        # `run` measures a case's errors before its time, and `train` has no such steps.
        compile_kernels(pool, [identity["dtype"]], identity["op"], not isinstance(case, Case))
        pool.run(prepare, case, patience_s=_BUILD_TIMEOUT_S)
        return pool

    def entry(self, case: Any) -> dict[str, Any]:
        """The keys that every case of a result file has."""
        identity: dict[str, Any] = case.identity()
        if (case.world_size, case.backend) not in self._backends:
            with suppress(RankError):  # Only a group can tell what `auto` stands for.
                self._pool_for(case)
        return identity | {
            "backend": self._backends.get((case.world_size, case.backend), case.backend),
            "spec": str(case.recipe),
            "status": None,
            "error": None,
            "threads": case.threads,
            "oversubscribed": case.threads > self._site.cores_per_rank(case.world_size),
            "hosts": self._site.hosts,
            "staged": identity["device"] == "cuda"
            and case.backend != "nccl"
            and case.world_size > 1,
            "emulated": case.cluster is not None,
        }

    def close(self) -> None:
        if self._pool is not None:
            self._pool.kill()
