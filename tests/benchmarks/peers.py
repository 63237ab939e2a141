"""aggbench beside mlbench-core, Open MPI, stock gloo, DDP's hooks and the memory floor.

`make peers` starts this under mpirun, so that all of them take turns in the same processes. The
default group is stock gloo, since mlbench can use no other.
"""

import statistics
import sys
import types
import warnings
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
from mpi4py import MPI

import aggbench
from aggbench.aggregators.schedule import usual_target
from aggbench.analysis import text
from aggbench.backend import group as backend
from aggbench.units import format_seconds, parse_size, three_digits
from tests.benchmarks import test_ddp
from tests.benchmarks.race import first_results, race, subject

WORLD = MPI.COMM_WORLD
rows = []


def load_mlbench():
    """Its packages import much that is long gone, so empty ones stand in for them."""
    (root,) = find_spec("mlbench_core").submodule_search_locations
    for name in ("", "aggregation", "aggregation.pytorch", "utils", "utils.pytorch"):
        package = types.ModuleType(f"mlbench_core.{name}".rstrip("."))
        package.__path__ = [str(Path(root, *name.split(".")))]
        sys.modules[package.__name__] = package
    return [import_module(f"mlbench_core.aggregation.pytorch.{n}centralized") for n in ("", "de")]


def record(work, times, rival, least=None, most=None):
    """`least` bounds how many times as fast aggbench is, and `most` how many times as slow."""
    ours, theirs = times["aggbench"], times[rival]
    ratio = ours / theirs if most else theirs / ours
    met = ratio <= most if most else ratio >= (least or 0)
    target = f"{most or least}{'' if met else ', missed'}" if most or least else ""
    pace = f"{three_digits(ratio)}× {'its time' if most else 'as fast'}"
    rows.append([work, rival, format_seconds(ours), format_seconds(theirs), pace, target])


def medians(steps, refill, group, rounds, repeats=1):
    samples = race(list(steps.values()), refill, rounds, repeats, group)
    return dict(zip(steps, map(statistics.median, samples), strict=True))


def flat(shm):
    def by_mpi(tensor):
        WORLD.Allreduce(MPI.IN_PLACE, tensor.numpy())
        tensor.div_(WORLD.size)

    def by_gloo(tensor):
        dist.all_reduce(tensor)
        tensor.div_(WORLD.size)

    targets = {
        "4KiB": (50, 20, 1.2, None),
        "1MiB": (20, None, 2, None),
        "100MB": (1, None, 4, 1.35),
    }
    for size, (repeats, gloo, mpi, floor) in targets.items():
        tensor = torch.empty(parse_size(size) // 4)
        steps = {
            "aggbench": partial(dist.all_reduce, tensor, dist.ReduceOp.AVG, shm),
            "stock gloo": partial(by_gloo, tensor),
            "Open MPI": partial(by_mpi, tensor),
        }
        refill = lambda _, tensor=tensor: tensor.fill_(WORLD.rank)  # noqa: E731
        for result in first_results(steps.values(), refill, lambda tensor=tensor: [tensor]):
            assert result.unique().item() == (WORLD.size - 1) / 2
        times = medians(steps | {"floor": partial(tensor.mul_, 1.0)}, refill, shm, 25, repeats)
        record(f"mean of {size}", times, "stock gloo", gloo)
        record(f"mean of {size}", times, "Open MPI", mpi)
        if floor:
            record(f"mean of {size}", times, "floor", most=floor)


class Resnet:
    """Races on ResNet-50's real gradients, which are fresh tensors for every step."""

    def __init__(self, shm):
        self.subject, self.shm = subject("resnet50"), shm
        self.model = self.subject.model
        self.spare = torch.ones(sum(parameter.numel() for parameter in self.model.parameters()))
        self.floor = partial(self.spare.mul_, 1.0)

    def ours(self, spec, by_layer=False, group=None):
        strategy = aggbench.create(spec, group=group or self.shm)
        bind = strategy.agg_model if usual_target(strategy) == "weights" else strategy.agg_grad
        return partial(bind(by_layer), self.model)

    def race(self, checked, unchecked, target="grads", rounds=11):
        """The `checked` steps must give the same result."""
        refill = partial(self.subject.load, target)
        first, *others = first_results(
            checked.values(), refill, partial(self.subject.values, target)
        )
        assert first.any()
        assert all((first - other).norm() <= 1e-5 * first.norm() for other in others)
        del first, others
        return medians(checked | unchecked, refill, self.shm, rounds)

    def error(self, step):
        """Of a first step, against the exact mean."""
        refill, read = partial(self.subject.load, "grads"), partial(self.subject.values, "grads")
        result, exact = first_results([step, self.ours("allreduce")], refill, read)
        return float((result - exact).norm() / exact.norm())


def exact(resnet, central, gloo):
    theirs = central.AllReduceAggregation(WORLD.size)
    packed, by_layer = (
        partial(theirs.agg_grad(each), resnet.model, "avg_world") for each in (False, True)
    )
    times = resnet.race(
        {"aggbench": resnet.ours("allreduce"), "mlbench": packed}, {"floor": resnet.floor}
    )
    if WORLD.size > 2:
        return record(f"allreduce, packed, {WORLD.size} ranks", times, "mlbench", 10)
    record("allreduce, packed", times, "mlbench", 12)
    record("allreduce, packed", times, "floor", most=1.45)
    times = resnet.race({"aggbench": resnet.ours("allreduce", True), "mlbench": by_layer}, {})
    record("allreduce, by layer", times, "mlbench", 20)
    bare = {"flat, stock gloo": lambda: dist.all_reduce(resnet.spare, dist.ReduceOp.SUM)}
    resnet.spare.zero_()
    times = resnet.race({"aggbench": resnet.ours("allreduce", group=gloo), "mlbench": packed}, bare)
    record("allreduce, packed, on gloo", times, "mlbench", 2)
    return record("allreduce, packed, on gloo", times, "flat, stock gloo", most=1.25)


def inexact(resnet, central, decentral):
    ring = decentral.DecentralizedAggregation(WORLD.rank, [1 - WORLD.rank]).agg_model()
    steps = {"aggbench": resnet.ours("gossip"), "mlbench": partial(ring, resnet.model, "avg_world")}
    times = resnet.race(steps, floor := {"floor": resnet.floor}, "weights")
    record("ring gossip", times, "mlbench", 15)
    record("ring gossip", times, "floor", most=2.5)
    times = resnet.race({"aggbench": resnet.ours("diloco:period=1")}, floor, "weights")
    record("diloco, one exchange", times, "floor", most=5)
    targets = {"fp16": (1e-3, 2.5), "bf16": (1e-2, 2.5), "topk": (0.5, 3), "sign": (0.8, 4)}
    for spec, (most_error, most) in (targets | {"qsgd": (0.02, 4)}).items():
        step = resnet.ours(spec)
        assert resnet.error(step) < most_error
        record(spec, resnet.race({"aggbench": step}, floor), "floor", most=most)
    theirs = central.PowerAggregation(resnet.model, reuse_query=True, rank=4).agg_grad()
    ours, theirs = resnet.ours("powersgd:rank=4"), partial(theirs, resnet.model, "avg")
    # Their random starts differ, so they are alike only in how much they lose.
    assert abs(resnet.error(ours) - resnet.error(theirs)) < 0.1
    times = resnet.race({"aggbench": ours}, {"mlbench": theirs} | floor)
    record("powersgd:rank=4", times, "mlbench", 3)
    record("powersgd:rank=4", times, "floor", most=5)


def in_ddp(shm):
    rivals = {"allreduce": "DDP", "fp16": "its fp16 hook", "powersgd:rank=4": "its PowerSGD hook"}
    for spec, rival in rivals.items():
        # On gloo, the PowerSGD hook's calls for several buckets race with each other, and abort.
        theirs = test_ddp.pytorchs(spec, bucket_cap_mb=1000 if "powersgd" in spec else None)
        samples = test_ddp.race_of(test_ddp.attached(spec, shm), theirs, shm, 15)
        times = dict(zip(["aggbench", rival], map(statistics.median, samples), strict=True))
        record(f"a DDP step with {spec}", times, rival)


def main(folder):
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store-{WORLD.size}", WORLD.size)
    dist.init_process_group("gloo", store=store, rank=WORLD.rank, world_size=WORLD.size)
    backend.preference = "gloo"
    gloo = dist.new_group(backend="aggbench")
    backend.preference = "shm"
    shm = dist.new_group(backend="aggbench")
    central, decentral = load_mlbench()
    warnings.filterwarnings("ignore", module="mlbench_core")
    if WORLD.size == 2:
        flat(shm)
    exact(resnet := Resnet(shm), central, gloo)
    if WORLD.size == 2:
        inexact(resnet, central, decentral)
        in_ddp(shm)
    if WORLD.rank == 0:
        header = ["work", "against", "aggbench", "its time", "aggbench is", "target"]
        print(text.markdown(text.Table("", header, rows, 2)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
