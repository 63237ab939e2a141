import io
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from sklearn import metrics

from aggbench import comm, stats
from aggbench.backend import meter

_generator = torch.Generator().manual_seed(0)
SCORES = torch.rand(60, 5, generator=_generator)
CLASSES = torch.randint(4, (60,), generator=_generator)  # The last class never occurs.
FLAGS = (torch.rand(60, 5, generator=_generator) < 0.3).long()


def computed(make):
    """Feeds batches, computes in between, and goes on in a new meter from a saved state."""

    def work(*tensors):
        first, second, file = make(), make(), io.BytesIO()
        batches = [*zip(*(t.split(7) for t in tensors), strict=True)] if len(tensors[0]) else []
        for batch in batches[:1]:
            first.update(*batch)
        first.compute()
        torch.save(first.state_dict(), file)
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for batch in batches[1:]:
            second.update(*batch)
        second.compute()
        return second.compute()

    return work


def agree(results, expected):
    for result in results:
        np.testing.assert_allclose(result, expected, rtol=1e-12, strict=True)


def test_averages(split):
    values, wide = SCORES.double().numpy(), SCORES.repeat(1, 500)
    agree(split(computed(stats.Average), SCORES), values.mean(0))
    agree(split(computed(stats.Average), wide), wide.double().numpy().mean(0))
    agree(split(computed(stats.GeometricAverage), SCORES), values.prod(0) ** (1 / 60))

    def weighted(numbers, weights):
        average = stats.Average()
        for number, weight in zip(numbers, weights, strict=True):
            average.update(number, weight)
        return average.compute()

    agree(split(weighted, values[:, 0].tolist(), CLASSES), np.average(values[:, 0], 0, CLASSES))


@pytest.mark.parametrize(
    ("op", "options", "reference"),
    [
        (lambda a, x: a + x * x, {}, lambda v: (v * v).sum(0)),
        (lambda a, x: a + x.sum(0), {"reduce": "sum"}, lambda v: v.sum(0)),
        (torch.minimum, {"initial": np.inf, "reduce": "MIN"}, lambda v: v.min(0)),
        (lambda a, x: a / 2 + x, {}, lambda v: 0.5 ** np.arange(59, -1, -1) @ v),
    ],
)
def test_any_accumulation_is_that_of_one_process(split, op, options, reference):
    results = split(computed(partial(stats.VariableAccumulation, op, **options)), SCORES)
    agree([total for total, _ in results], reference(SCORES.double().numpy()))
    assert {count for _, count in results} == {60}


@pytest.mark.parametrize("k", [1, 3])
def test_the_best_k(split, k):
    accuracy = metrics.top_k_accuracy_score(CLASSES, SCORES, k=k, labels=range(5))
    agree(split(computed(partial(stats.TopKAccuracy, k)), SCORES, CLASSES), accuracy)
    best = SCORES.argsort(descending=True).argsort() < k
    for cls, score in (
        (stats.PrecisionAtK, metrics.precision_score),
        (stats.RecallAtK, metrics.recall_score),
    ):
        agree(split(computed(partial(cls, k)), SCORES, FLAGS), score(FLAGS, best, average="micro"))


def test_ties_padding_and_nan_in_top_k():
    accuracy = stats.TopKAccuracy(2)
    scores = torch.tensor([[1.0, 1, 1]] * 4 + [[torch.nan] * 3])
    accuracy.update(scores, torch.tensor([0, 1, 2, -100, 0]))
    assert accuracy.compute() == 2 / 4


@pytest.mark.parametrize("average", [None, False, True, "macro", "micro", "samples", "auto"])
@pytest.mark.parametrize("name", ["Precision", "Recall"])
def test_precision_and_recall(split, name, average):
    work = computed(partial(getattr(stats, name), average=average))
    theirs = {False: None, True: "macro", "auto": None}.get(average, average)
    score = partial(getattr(metrics, f"{name.lower()}_score"), average=theirs, zero_division=0)
    agree(split(work, SCORES, FLAGS), score(FLAGS, SCORES > 0.5))
    if average != "samples":
        scores, each = SCORES * torch.tensor([1, 1, 1, 1, 0]), None if theirs else range(5)
        agree(split(work, scores, CLASSES), score(CLASSES, scores.argmax(1), labels=each))
        binary = {"average": "binary"} if average == "auto" else {}
        expected = score(FLAGS[:, 0], SCORES[:, 0] > 0.5, **binary)
        agree(split(work, SCORES[:, 0], FLAGS[:, 0]), expected)
        agree(split(work, SCORES[:, :1], FLAGS[:, 0]), expected)


def test_average_precision_with_ties(split):
    tied = SCORES.round(decimals=1)
    for average in (None, "macro"):
        expected = metrics.average_precision_score(FLAGS, tied, average=average)
        agree(split(computed(partial(stats.AveragePrecision, average)), tied, FLAGS), expected)
    each = [metrics.average_precision_score(c == CLASSES, tied[:, c]) for c in range(4)]
    agree(split(computed(stats.AveragePrecision), tied, CLASSES), np.mean(each))
    agree(split(computed(stats.AveragePrecision), tied[:, 0], CLASSES == 0), each[0])


class Own:
    def __init__(self):
        self.total, self.peak, self.table, self.least = 0, -np.inf, None, np.inf

    def update(self, rows):
        self.total, self.peak = self.total + rows.double().sum(0), max(self.peak, rows.max().item())
        self.table = rows.double().sum().expand(50, 50) + (0 if self.table is None else self.table)
        self.least = torch.tensor(min(self.least, len(rows)))

    @stats.sync_all_reduce("total", "peak:MAX", "table", "least:min")
    def compute(self):
        return self.total.mul_(2), self.peak, self.table, self.least


class Child(Own):
    @stats.sync_all_reduce("total")
    def compute(self):
        return super().compute()


def test_a_users_own_meter(split):
    def work(rows):
        own = Child()
        if len(rows):
            own.update(rows)
        own.compute()
        return own.compute()

    for total, peak, table, least in split(work, SCORES):
        agree([total], 2 * SCORES.double().sum(0).numpy())
        agree([table], np.full((50, 50), SCORES.double().sum()))
        assert peak == SCORES.max()
        assert int(least) in (60, 12, 18)


def test_no_data_mismatches_subgroups_and_the_count_of_collectives(ranks):
    def work(rank):
        for make in (stats.Average, stats.Precision, stats.AveragePrecision, stats.RecallAtK):
            with pytest.raises(stats.NotComputableError):
                make().compute()
        uneven, recall, pair = stats.Average(), stats.Recall(), dist.new_group([0, 2])
        uneven.update(torch.ones(rank + 1))
        with pytest.raises(ValueError, match="shapes"):
            uneven.compute()
        with pytest.raises(ValueError, match="different meters"):
            stats.TopKAccuracy(1 + rank).compute()
        recall.update(torch.rand(4, 1000), torch.arange(4))
        with meter.recording() as counted:
            recall.compute()
        if rank == 1:
            return None
        average = stats.Average(group=pair)
        average.update(rank)
        result = average.compute()
        average.reset()
        with pytest.raises(stats.NotComputableError):
            average.compute()
        dist.destroy_process_group(pair)
        return result, counted.operations.total()

    assert ranks(3, work) == [(1, 1), None, (1, 1)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.TopKAccuracy(0), "at least 1"),
        (lambda: stats.TopKAccuracy(6).update(SCORES, CLASSES), "at least 6 classes"),
        (lambda: stats.TopKAccuracy().update(SCORES, CLASSES + 2), "not one of the 5"),
        (lambda: stats.TopKAccuracy().update(SCORES, CLASSES[1:]), "do not go with"),
        (lambda: stats.Precision("weighted"), "unknown average"),
        (lambda: stats.Precision("samples").update(SCORES, CLASSES), "multilabel"),
        (lambda: stats.Precision().update(SCORES - 0.5, FLAGS), "sigmoid"),
        (lambda: stats.Recall().update(CLASSES, CLASSES), "one_hot"),
        (lambda: stats.AveragePrecision().update(SCORES * torch.nan, FLAGS), "NaN"),
        (lambda: stats.GeometricAverage().update(-1), "at least 0"),
        (lambda: stats.sync_all_reduce("total:mean"), "unknown op"),
        (
            lambda: stats.TopKAccuracy(1).load_state_dict(stats.TopKAccuracy(2).state_dict()),
            "'k': 2",
        ),
        (lambda: stats.Average().load_state_dict({"version": 2}), "newer"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_own_state_neither_overflows_nor_rounds(ranks):
    class Narrow:
        group = "validation"

        @stats.sync_all_reduce("small", "mixed")
        def compute(self):
            return self.small.item(), self.mixed.item()

    def work(rank):
        own = Narrow()
        own.small, own.mixed = torch.tensor(200).byte(), torch.tensor(0.0) if rank else 2**24 + 1
        return own.compute()

    assert ranks(2, work) == [(400, 2**24 + 1)] * 2


def test_another_rank_s_state_is_warned_of(ranks):
    def work(rank):
        (meter := stats.Average()).update(rank)
        with warnings.catch_warnings(record=True, action="always") as caught:
            meter.load_state_dict(comm.broadcast(meter.state_dict()))
        return [str(each.message)[:49] for each in caught]

    assert ranks(2, work) == [[], ["rank 1 of 2 is loading the Average of rank 0 of 2"]]
