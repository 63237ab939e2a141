"""Check emulated and predicted times against others' clusters, and against real TCP.

    python scripts/check_network.py FOLDER [PART ...]

The parts are published, emulated, scale and tcp, or one of tcp's settings, such as 2x2-20ms. By
default all run. Results that are in the folder already are used as they are.
"""

import sys
from pathlib import Path

import namespaces
import network_published
import network_runs

from aggbench.analysis import text

PARTS = ("published", "emulated", "scale", "tcp")


def main(folder: Path, parts: list[str]) -> None:
    settings = [name for name in network_runs.SETTINGS if name in parts or "tcp" in parts]
    if settings and (reason := namespaces.obstacle()):
        print(f"Real TCP is skipped: {reason}")
        settings = []
    elif settings:
        namespaces.enter()
    folder.mkdir(parents=True, exist_ok=True)
    checks = [network_published.logs, network_published.shaped_ethernet] * ("published" in parts)
    checks += [lambda: network_runs.emulated(folder)] * ("emulated" in parts)
    checks += [lambda: network_runs.scale(folder)] * ("scale" in parts)
    checks += [lambda: network_runs.tcp(folder, settings)] * bool(settings)
    missed = False
    for check in checks:
        blocks, is_met = check()
        print(text.lay_out(blocks, "markdown"), flush=True)
        missed |= not is_met
    sys.exit("A target is missed." if missed else 0)


if __name__ == "__main__":
    if len(sys.argv) < 2 or {*sys.argv[2:]} - {*PARTS, *network_runs.SETTINGS}:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:] or [*PARTS])
