"""Compare emulated and predicted step times with those of gloo over real, rate-limited TCP.

    python scripts/check_network.py FOLDER

Each emulated and predicted link is the one that `aggbench probe` finds between the hosts, since
headers take a part of the nominal rate. Files that are in the folder already are used as they are.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import namespaces

from aggbench.analysis import reader, text
from aggbench.analysis.predict.forecast import forecast
from aggbench.analysis.predict.prediction import Scenario
from aggbench.network import Cluster, Link
from aggbench.units import format_seconds

STRATEGIES = ("fp16", "topk", "powersgd", "gossip")
# Each link has a model whose all-reduce takes about half a second.
MODELS = {"100mbit": "mlp", "1gbit": "resnet18"}
WORLD_SIZES = (2, 4)
TOLERANCE, CLEAR_LEAD = 0.15, 1.2


def measure(path: Path, model: str, options: list[str], hosts: int = 0) -> dict[str, float]:
    """Each strategy's step time, on local ranks or on that many hosts."""
    arguments = ["run", "--model", model, "--strategy", "allreduce", "--no-baseline", *options]
    arguments += [word for name in STRATEGIES for word in ("--strategy", name)]
    arguments += ["--output", str(path)]
    commands = [namespaces.torchrun(host, hosts, arguments) for host in range(hosts)]
    if not path.exists():
        local = [sys.executable, "-m", "aggbench", *arguments]
        started = [subprocess.Popen(each, stdout=sys.stderr) for each in commands or [local]]
        if any([process.wait() for process in started]):  # noqa: C419
            sys.exit(f"The run for {path} failed: delete that file, and see the errors above.")
    return {case["spec"]: case["median_s"] for case in reader.read(path)["cases"]}


def probe(path: Path, hosts: int) -> Link:
    if not path.exists():
        arguments = ["probe", "--backend", "gloo", "--format", "json"]
        commands = [namespaces.torchrun(host, hosts, arguments) for host in range(hosts)]
        started = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
        outputs = [process.communicate()[0] for process in started]
        if not outputs[0]:
            sys.exit("The probe failed: see the errors above.")
        path.write_text(json.loads(outputs[0])["link"] + "\n")
    link = Link.parse(path.read_text().strip())
    assert link is not None
    return link


def predict(path: Path, size: int, link: Link) -> dict[str, float]:
    rankings = forecast(reader.read(path), Scenario([size], [Cluster(link)]))
    return {each.row["spec"]: each.cost.seconds for r in rankings for each in r.predictions}


def main(folder: Path) -> None:
    rows, emulation, prediction, winners = [], [], [], []
    for name, model in MODELS.items():
        nominal, local = Link.parse(name), folder / f"local-{model}.json"
        assert nominal is not None
        measure(local, model, [])
        for size in WORLD_SIZES:
            with namespaces.hosts(size, nominal.bits_per_s):
                link = probe(folder / f"probed-{name}-{size}.txt", size)
                path = folder / f"real-{name}-{size}.json"
                real = measure(path, model, ["--backend", "gloo"], size)
            path = folder / f"emulated-{name}-{size}.json"
            emulated = measure(path, model, ["--link", str(link), "--world-size", str(size)])
            predicted = predict(local, size, link)
            for spec, seconds in real.items():
                emulation.append(emulated[spec] / seconds - 1)
                prediction.append(predicted[spec] / seconds - 1)
                cells = [format_seconds(seconds), format_seconds(emulated[spec])]
                cells += [f"{emulation[-1]:+.0%}", format_seconds(predicted[spec])]
                rows.append([str(link), spec, str(size), *cells, f"{prediction[-1]:+.0%}"])
            best, second, *_ = sorted(real, key=real.__getitem__)
            if real[second] > CLEAR_LEAD * real[best]:
                winners.append(min(predicted, key=predicted.__getitem__) == best)
    header = ["probed link", "strategy", "ranks", "real", "emulated", "off", "predicted", "off"]
    close = sum(abs(error) <= TOLERANCE for error in emulation)
    summary = (
        f"Emulated: {close} of {len(rows)} within {TOLERANCE:.0%}. Predicted from two local ranks: "
        f"median error {statistics.median(map(abs, prediction)):.1%}, and the same winner in "
        f"{sum(winners)} of the {len(winners)} settings that have a clear one."
    )
    print(text.lay_out([text.Table("", header, rows, 2), summary], "markdown"), end="")
    predicts = statistics.median(map(abs, prediction)) < TOLERANCE and all(winners)
    sys.exit(0 if predicts and close == len(rows) else "A target is missed.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if reason := namespaces.obstacle():
        print(f"Skipped: {reason}")
    else:
        namespaces.enter()
        main(Path(sys.argv[1]))
