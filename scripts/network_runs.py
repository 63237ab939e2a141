"""The checks of `check_network.py` that run `aggbench`, as a user would."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import namespaces

from aggbench.aggregators.registry import BUILT_IN
from aggbench.analysis import reader, text
from aggbench.units import format_seconds

Report = tuple[list[text.Table | str], bool]


class Setting(NamedTuple):
    hosts: int
    ranks_per_host: int
    latency_s: float
    backend: str = "auto"


SETTINGS = {
    "2x2-1ms": Setting(2, 2, 0.001),
    "2x2-20ms": Setting(2, 2, 0.02),
}
_BITS_PER_S = 1e8
_TWO_LEVELS = "hierarchical:between=(qsgd:bits=4)"
_OVER_TCP = ["allreduce", "fp16", "topk", "powersgd", "gossip"]
_WITH_OPTIONS = {
    "hierarchical": _TWO_LEVELS,
    "partition": "partition:match=.,matched=(topk),rest=(fp16)",
    "localsgd": "localsgd:period=4",
    **{name: f"{name}:period=4" for name in ("diloco", "sparseloco", "noloco")},
}
_ODD = (
    *("TwoLevel", "BroadcastsInTurn", "ParameterServer", "SometimesDense"),
    *("Polling", "WaitsInTheNextCall"),
)
_AGGBENCH = [sys.executable, "-m", "aggbench"]


def _output(*commands: list[str]) -> str:
    """What the first of some commands prints. They run together."""
    with ExitStack() as stack:
        started = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
        for process in started:
            stack.callback(process.kill)
        outputs = [process.communicate()[0] for process in started]
    if any(process.returncode for process in started):
        sys.exit(f"{' '.join(commands[0])} failed: see above, and delete any file that it saved.")
    return outputs[0]


def _steps(path: Path, specs: list[str], options: list[str]) -> dict[str, float]:
    if not path.exists():
        strategies = [f"--strategy={spec}" for spec in specs]
        _output([*_AGGBENCH, "run", *strategies, "--no-baseline", *options, f"--output={path}"])
    return {case["spec"]: case["median_s"] for case in reader.read(path)["cases"]}


def _predicted(path: Path, options: list[str]) -> dict[str, Any]:
    found = json.loads(_output([*_AGGBENCH, "predict", str(path), *options, "--format=json"]))
    return {each["spec"]: each for each in found["predictions"]}


def _verdict(name: str, errors: list[float], each: float, middle: float) -> tuple[str, bool]:
    sizes = [*map(abs, errors)]
    words = (
        f"{name}: {sum(size <= each for size in sizes)} of {len(sizes)} within {each:.0%}. The "
        f"median error is {median(sizes):.1%}, and the worst {max(sizes):.1%}."
    )
    return words, max(sizes) <= each and median(sizes) <= middle


def _over_tcp(folder: Path, name: str) -> list[tuple[str, str, float, float, dict[str, Any]]]:
    """The probed link and each strategy's real, emulated and predicted step in one setting."""
    on, path = SETTINGS[name], folder / f"real-{name}.json"
    size, backend = on.hosts * on.ranks_per_host, f"--backend={on.backend}"
    specs = _OVER_TCP + [_TWO_LEVELS] * (on.ranks_per_host > 1)
    options = ["--model=mlp", "--iters=5", "--warmup=2", backend]
    if not path.exists():
        program = (str(Path(__file__).with_name("timed_steps.py")),)
        arguments = [on.backend, *specs], on.ranks_per_host, program
        commands = [namespaces.torchrun(host, on.hosts, *arguments) for host in range(on.hosts)]
        with namespaces.hosts(on.hosts, _BITS_PER_S, on.latency_s):
            path.write_text(_output(*commands))
    found = json.loads(path.read_text())
    ranks = [f"--world-size={size}", f"--ranks-per-host={on.ranks_per_host}"]
    cluster = [*ranks, f"--link={found['link']}"]
    emulated = _steps(folder / f"emulated-{name}.json", specs, [*options, *cluster])
    local = folder / f"local-{on.hosts}x{on.ranks_per_host}.json"
    _steps(local, specs, ["--model=mlp", "--iters=20", *ranks])
    predicted = _predicted(local, [*cluster, f"--transport={found['transport']}"])
    real = {spec.partition(":")[0]: step_s for spec, step_s in found["steps_s"].items()}
    return [
        (found["link"], spec, real[spec.partition(":")[0]], emulated[spec], predicted[spec])
        for spec in emulated
    ]


def tcp(folder: Path, names: list[str]) -> Report:
    """The link is the one that `probe` finds, since headers take a part of the nominal rate."""
    rows, emulation, prediction, inside = [], [], [], 0
    for name in names:
        for link, spec, real_s, emulated_s, predicted in _over_tcp(folder, name):
            emulation.append(emulated_s / real_s - 1)
            prediction.append(predicted["step_s"] / real_s - 1)
            inside += predicted["step_low_s"] <= real_s <= predicted["step_high_s"]
            errors = [f"{errors[-1]:+.0%}" for errors in (emulation, prediction)]
            rows.append([name, link, spec.partition(":")[0], format_seconds(real_s), *errors])
    header = ["setting", "probed link", "strategy", "real", "emulated", "predicted"]
    verdicts = [
        _verdict(name, errors, 0.2, 0.07)
        for name, errors in (("Emulated", emulation), ("Predicted", prediction))
    ]
    ranges = f"{inside} of {len(rows)} real times are inside the predicted range."
    table = text.Table("Real TCP", header, rows, 3)
    return [table, *(words for words, _ in verdicts), ranges], all(is_met for _, is_met in verdicts)


def _all_strategies(folder: Path) -> tuple[Path, dict[str, float], list[str]]:
    odd = Path(__file__).parents[1] / "tests" / "odd_strategies.py"
    odd = odd.relative_to(Path.cwd()) if odd.is_relative_to(Path.cwd()) else odd
    specs = [_WITH_OPTIONS.get(name, name) for name in BUILT_IN] + [f"{odd}:{n}" for n in _ODD]
    cluster = ["--world-size=4", "--ranks-per-host=2", "--link=40mbit,5ms"]
    path, options = folder / "emulated-all.json", ["--size=256KiB", "--iters=5", "--warmup=1"]
    return path, _steps(path, specs, [*options, *cluster]), cluster


def emulated(folder: Path) -> Report:
    path, steps, cluster = _all_strategies(folder)
    predicted = _predicted(path, cluster)
    errors = {spec: predicted[spec]["step_s"] / step_s - 1 for spec, step_s in steps.items()}
    rows = [[spec, format_seconds(steps[spec]), f"{off:+.1%}"] for spec, off in errors.items()]
    words, is_met = _verdict("Predicted", [*errors.values()], 0.1, 0.1)
    table = text.Table("The emulator's own times", ["strategy", "emulated", "predicted"], rows, 1)
    return [table, words], is_met


def scale(folder: Path) -> Report:
    """The time of the whole command, with Python's start."""
    path, steps, _ = _all_strategies(folder)
    log = Path(__file__).parents[1] / "results/reference/network/published/polaris-2x4.json"
    times_s = []
    for _ in range(5):
        start = time.perf_counter()
        _predicted(path, ["--world-size=65536", f"--network={log}"])
        times_s.append(time.perf_counter() - start)
    words = (
        f"Predicting {len(steps)} strategies for 65,536 ranks takes "
        f"{format_seconds(median(times_s))}, and at worst {format_seconds(max(times_s))}."
    )
    return [words], max(times_s) < 2
