"""One case of `aggbench run`, from Python."""

from typing import Any

from aggbench.bench import cases, choices, runner
from aggbench.bench.site import Site
from aggbench.errors import InputError, choose, whole_number
from aggbench.network import LOCAL, Link


def measure_one(
    strategy: str | type,
    model: str | None = None,
    *,
    size: str | int | None = None,
    layout: str = "packed",
    world_size: int = 2,
    dtype: str = "float32",
    device: str = "cpu",
    backend: str = "auto",
    link: str | None = None,
    timeout: float = cases.Settings.timeout_s,
    **settings: Any,
) -> dict[str, Any]:
    """`settings` are the other fields of `Settings`, such as `iters` and `op`."""
    site = Site()
    planned = cases.plan(
        site,
        [strategy],
        [model] if model else [] if size else ["mlp"],
        [str(size)] if size else [],
        [choose("layout", layout, choices.LAYOUTS)],
        [whole_number("world_size", world_size, 1)],
        [choose("dtype", str(dtype).removeprefix("torch."), choices.DTYPES)],
        [choose("device", device, ("cpu", "cuda"))],
        [backend],
        [str(Link.parse(link) or LOCAL)],
        cases.Settings(timeout_s=timeout, **settings),
        baseline=False,
    )
    if len(planned) > 1:
        raise InputError("a benchmark is one case: use pytest.mark.parametrize for a sweep")
    (entry,) = runner.run(planned, site, lambda _: None)
    return entry
