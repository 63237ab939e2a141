"""Count how often `compare --fail-if median:10%` trips on real runs, rightly and wrongly.

    python scripts/check_gate.py FOLDER

Plain and slowed runs take turns. Each plain run is compared with the next plain one, and with the
slowed one between them. Result files that are in the folder already are used as they are.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from aggbench import SparsifiedAggregation

COMPARISONS, LAUNCHES, SLOWDOWN = 20, 8, 0.3
_AGGBENCH = [sys.executable, "-m", "aggbench"]


class Subject(SparsifiedAggregation):
    """Top-k, with each step drawn out by the share that the environment gives."""

    def _agg_gradients_by_model(self, *args: Any, **kwargs: Any) -> None:
        start = time.perf_counter()
        super()._agg_gradients_by_model(*args, **kwargs)
        end = start + (time.perf_counter() - start) * (1 + float(os.environ["SLOWDOWN"]))
        while time.perf_counter() < end:
            pass


def run(path: Path, slowdown: float) -> Path:
    options = ["--model", "mlp", "--no-baseline", "--iters", "48", "--repeat", str(LAUNCHES)]
    command = [
        *_AGGBENCH,
        "run",
        "--strategy",
        f"{__file__}:Subject",
        *options,
        "--output",
        str(path),
    ]
    if not path.exists():
        environment = os.environ | {"SLOWDOWN": str(slowdown)}
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    return path


def trips(old: Path, new: Path) -> bool:
    command = [*_AGGBENCH, "compare", str(old), str(new), "--fail-if", "median:10%"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(done.stderr)
    return done.returncode == 1


def main(folder: Path) -> None:
    false_alarms = catches = 0
    for index in range(COMPARISONS):
        plain = run(folder / f"plain-{index}.json", 0)
        catches += trips(plain, run(folder / f"slowed-{index}.json", SLOWDOWN))
        false_alarms += trips(plain, run(folder / f"plain-{index + 1}.json", 0))
    print(
        f"Identical code: tripped in {false_alarms} of {COMPARISONS} comparisons (target: at most "
        "1)."
    )
    print(f"Slowed by {SLOWDOWN:.0%}: tripped in {catches} of {COMPARISONS} (target: at least 19).")
    sys.exit(0 if false_alarms <= 1 and catches >= COMPARISONS - 1 else "A target is missed.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
