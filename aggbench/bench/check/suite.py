"""Running the properties over groups of several sizes."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.registry import Recipe, claims_of
from aggbench.analysis.text import paragraph
from aggbench.bench import choices
from aggbench.bench.check import claims, habits, models, numbers
from aggbench.bench.check.examiner import Examiner, FailedError, NotApplicableError, Property
from aggbench.bench.compiling import compile_kernels
from aggbench.errors import InputError, choose
from aggbench.launcher.pool import Pool, RankError
from aggbench.network import LOCAL

PASSED, FAILED, NOT_APPLICABLE = "passed", "failed", "not applicable"
NOT_RUN = "not run, since "
DEFAULT_TIMEOUT_S = 10.0
_COMPILING_S = 30

_HANG_HINT = "Every rank must make the same calls in the same order, whatever its data."
_NO_MEAN_HINT = (
    "Sum over self.group and divide; keep what is not sent for the next step. A strategy that "
    'does not aim at the mean, as a median does not, says so with claims = {"agrees"}.'
)


@dataclass(frozen=True)
class Finding:
    """How one property fared. A failure has the smallest example found, and a hint."""

    name: str
    status: str
    detail: str = ""
    example: str = ""
    hint: str = ""

    def __str__(self) -> str:
        indent = " " * 16
        if self.status != FAILED:
            return paragraph(
                f"{self.name}: {self.detail}" if self.detail else self.name,
                indent,
                f"{self.status:16}",
            )
        notes = {"example": self.example, "seen": self.detail, "hint": self.hint}
        lines = [
            paragraph(f"{key}: {text}", indent + "  ", indent + "  ")
            for key, text in notes.items()
            if text
        ]
        return "\n".join([paragraph(self.name, indent, f"{'FAILED':16}"), *lines])


def start_pool(size: int, timeout_s: float, device: str = "cpu") -> Pool:
    pool = Pool(size, timeout_s=timeout_s, threads=1, quiet_stdout=True, use_gpus=device == "cuda")
    compile_kernels(pool, ["float32", "float64", "float16", "bfloat16"])
    return pool


class Suite:
    """The findings for one strategy, as they come. `pool_of` lends groups, if given."""

    def __init__(
        self,
        spec: str | type,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        pool_of: Callable[[int], Pool] | None = None,
        device: str = "cpu",
    ) -> None:
        self._device = choose("device", device, ("cpu", "cuda"))
        choices.backend("auto", self._device, 2, 2, LOCAL)
        # A GPU compiles kernels during the trials.
        timeout_s += _COMPILING_S * (self._device == "cuda")
        self.recipe = Recipe.of(spec)
        self._strategy = self.recipe.preview()
        self._timeout_s, self._pool_of = timeout_s, pool_of
        self._examiners: dict[int, Examiner] = {}
        self._pools = ExitStack()
        self._hang: Finding | None = None
        self._stopped = ""
        self._crashes: dict[str, str] = {}
        self._claims = claims_of(self._strategy)
        self.sizes = self._choose_sizes()

    def _choose_sizes(self) -> list[int]:
        """A graph of the user's own fits only one size."""
        usual = [2, 3, 5] if self._strategy.neighbors_only else [2, 3]
        if not isinstance(self._strategy, Aggregation):
            return usual
        fitting = []
        for size in range(2, 17):
            with suppress(InputError):
                choices.require_fit(self._strategy, size)
                fitting.append(size)
        if not fitting:
            choices.require_fit(self._strategy, 16)
        return [size for size in usual if size in fitting] or fitting[:1]

    def _examiner(self, size: int) -> Examiner:
        known = self._examiners.get(size)
        if known is None or not known.pool.alive:
            if self._pool_of is None:
                pool = start_pool(size, self._timeout_s, self._device)
                self._pools.callback(pool.kill)
            else:
                pool = self._pool_of(size)
            self._examiners[size] = Examiner(
                self.recipe, self._strategy, pool, self._timeout_s + 2, self._claims, self._device
            )
        return self._examiners[size]

    def _examine(self, subject: Property, name: str = "") -> Finding:
        name = name or subject.name
        if self._stopped:
            return Finding(name, NOT_APPLICABLE, NOT_RUN + self._stopped)
        for size in self.sizes:
            examiner = self._examiner(size)
            try:
                subject.examine(examiner)
            except NotApplicableError as reason:
                return Finding(name, NOT_APPLICABLE, str(reason))
            except FailedError as error:
                return Finding(name, FAILED, str(error), examiner.example, subject.hint)
            except RankError as error:
                if "timed out" in error.summary.lower():
                    self._hang = Finding(
                        "no hang", FAILED, error.summary, examiner.example, _HANG_HINT
                    )
                    self._stopped = "it hangs"
                    return Finding(name, FAILED, "it hangs", examiner.example, _HANG_HINT)
                return self._crash(name, error, examiner.example, subject.hint)
        return Finding(name, PASSED)

    def _crash(self, name: str, error: RankError, example: str, hint: str) -> Finding:
        """A property's hint is for a fault of its own, not for one that others have met."""
        cause = re.sub(r"\d+(?!\d*\)$)", "", error.summary)  # Sizes differ, and the line does not.
        if "different collectives" in cause:
            hint = _HANG_HINT
        elif (first := self._crashes.setdefault(cause, name)) != name:
            hint = f'Mend "{first}" first, which fails in the same way.'
        elif "must match the size" in cause:
            hint += " A tensor kept on self fits one bucket only: use self.bucket.state."
        elif isinstance(error, InputError):
            hint = ""
        return Finding(name, FAILED, error.summary[:600], example, hint)

    def _examine_claims(self) -> Iterator[Finding]:
        if self._claims:
            for claim in claims.PROPERTIES:
                if claim.name in self._claims:
                    yield self._examine(claim, f"claim {claim.name}")
                else:
                    yield Finding(f"claim {claim.name}", NOT_APPLICABLE, "not claimed")
            return
        findings = [self._examine(claim) for claim in claims.PROPERTIES]
        for found in findings:
            detail = {
                PASSED: "not claimed, but it holds",
                FAILED: "not claimed, and it does not hold",
            }
            status = PASSED if found.status == PASSED else NOT_APPLICABLE
            yield Finding(f"claim {found.name}", status, detail.get(found.status, found.detail))
        # The examiners share this set, and hold the later properties to what was found.
        self._claims.update(found.name for found in findings if found.status == PASSED)
        name, running_mean = "reaches the mean in some sense", findings[2]
        if self._claims - {"agrees"}:
            yield Finding(name, PASSED)
        elif running_mean.status == FAILED:
            yield Finding(name, FAILED, running_mean.detail, running_mean.example, _NO_MEAN_HINT)
        else:
            yield Finding(name, NOT_APPLICABLE, running_mean.detail)

    def __iter__(self) -> Iterator[Finding]:
        with self._pools:
            basics = []
            for subject in models.BASICS:
                basics.append(self._examine(subject))
                yield basics[-1]
            if all(found.status == FAILED for found in basics):
                self._stopped = self._stopped or "it works in no layout"
            yield from self._examine_claims()
            for subject in (*models.PROPERTIES, *numbers.PROPERTIES, *habits.PROPERTIES):
                yield self._examine(subject)
            yield self._hang or (
                Finding("no hang", NOT_APPLICABLE, NOT_RUN + self._stopped)
                if self._stopped
                else Finding("no hang", PASSED)
            )
