"""Strategies that `aggbench check` must judge rightly: subtly wrong ones, and unusual right ones.

A wrong one is listed with the property that must fail, and with words that the report must have.
"""

import functools
import os
import re
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed import get_world_size

import aggbench
from aggbench import Aggregation, Codec, comm
from aggbench.bench.check.findings import NOT_RUN, Finding
from aggbench.bench.check.suite import Suite
from aggbench.errors import InputError

NO_MEAN = "reaches the mean in some sense"
BY_LAYER = "shapes, dtypes and finite values, by layer"
OPS, SUBGROUP, HOSTS = "each of its ops", "a subgroup", "two hosts"
RESUMES = "resumes exactly from state_dict"
ATTACH = "attach gives what the explicit call gives"
WRAPPER = "AggregatingOptimizer gives what the explicit call gives"
EXACT, AGREES = frozenset({"exact"}), frozenset({"agrees"})
TRACKS, UNBIASED = frozenset({"agrees", "tracks_mean"}), frozenset({"agrees", "unbiased"})


@dataclass(frozen=True)
class Fault:
    spec: type
    property: str
    words: str
    is_slow: bool
    timeout_s: float


WRONG: dict[str, Fault] = {}
RIGHT: dict[str, tuple[type, int]] = {}


def wrong(name, words, *, slow=False, timeout_s=30):
    def add(cls):
        WRONG[cls.__name__] = Fault(cls, name, words, slow, timeout_s)
        return cls

    return add


def right(world_size=2):
    """The size is the smallest that shows what is unusual about it."""

    def add(cls):
        RIGHT[cls.__name__] = cls, world_size
        return cls

    return add


def findings(spec, pools, only=None, timeout_s=30, world_size=None):
    """A strategy's findings by name. With `only`, those whose names do not match are not run."""

    class Selection(Suite):
        def _check(self, subject, is_optional=False):
            if only is None or re.match(only, subject.name):
                return super()._check(subject, is_optional)
            return Finding(subject.name, NOT_RUN)

    return {each.name: each for each in Selection(spec, timeout_s, pools, world_size=world_size)}


def report_on(fault, pools):
    """What is printed about the property that must fail, on one line."""
    only = "claim" if fault.property == NO_MEAN else re.escape(fault.property)
    return " ".join(str(findings(fault.spec, pools, only, fault.timeout_s)[fault.property]).split())


class Mean(Aggregation):
    ops = ("avg",)

    def _agg(self, data, op, denom=None):
        dist.all_reduce(data, group=self.group)
        return data / dist.get_world_size(self.group)


class ExactMean(Mean):
    claims = EXACT


class Sparse(Mean):
    """Top-k with error feedback."""

    target = "grads"

    def residual(self, data):
        return self.bucket.state.setdefault("residual", torch.zeros_like(data))

    def _agg(self, data, op, denom=None):
        total = self.residual(data).add_(data)
        limit = total.abs().flatten().topk(max(1, data.numel() // 8)).values[-1]
        sent = torch.where(total.abs() < limit, 0, total)
        total.sub_(sent).nan_to_num_(0)
        return super()._agg(sent, op)


def gathered(data, group):
    rows = data.new_empty(dist.get_world_size(group), *data.shape)
    dist.all_gather(list(rows), data, group=group)
    return rows


def uniform(like, seed):
    return torch.rand(like.shape, generator=torch.Generator().manual_seed(seed))


# Groups


@wrong(SUBGROUP, r"0.5 times that in a world of 2 .* no group to get_world_size \(at zoo.py:\d+\)")
class DividesByTheWorld(ExactMean):
    def _agg(self, data, op, denom=None):
        dist.all_reduce(data, group=self.group)
        return data / get_world_size()


@wrong(SUBGROUP, r"on the default group.* all_reduce \(at zoo.py")
class OnTheDefaultGroup(ExactMean):
    def _agg(self, data, op, denom=None):
        dist.all_reduce(data)
        return data / dist.get_world_size(self.group)


@wrong(SUBGROUP, "on the default group.* barrier")
class OccasionalBarrier(ExactMean):
    def _agg(self, data, op, denom=None):
        if self.bucket.step % 10 == 9:
            dist.barrier()
        return super()._agg(data, op)


@wrong(SUBGROUP, "no group to get_world_size")
class SizeFromTheConstructor(ExactMean):
    """It takes no `group`, so `self.group` is still None there."""

    def __init__(self):
        self.size = dist.get_world_size(self.group)

    def _agg(self, data, op, denom=None):
        dist.all_reduce(data, group=self.group)
        return data / self.size


@wrong(SUBGROUP, "0.5 times that in a world of 2")
class SizeFromTheEnvironment(Sparse):
    claims = TRACKS

    def _agg(self, data, op, denom=None):
        return super()._agg(data, op) * self.bucket.group.size() / int(os.environ["WORLD_SIZE"])


@wrong(SUBGROUP, "rank 0 is not part of group.* group_src=", slow=True)
class RootedAtRankZero(ExactMean):
    def _agg(self, data, op, denom=None):
        mean = super()._agg(data, op)
        dist.broadcast(mean, src=0, group=self.group)
        return mean


@wrong(SUBGROUP, r"no group to rank \(at zoo.py")
class RowByGlobalRank(ExactMean):
    def _agg(self, data, op, denom=None):
        rows = gathered(data, self.group)
        others = rows[torch.arange(len(rows)) != comm.rank()]
        return (data + others.sum(0)) / len(rows)


@wrong(SUBGROUP, "it hangs, though not in a world of 2 ranks.* get_rank", slow=True)
class LeaderByGlobalRank(ExactMean):
    """In a subgroup without rank 0, all wait for a leader's message."""

    def _agg(self, data, op, denom=None):
        mean, size = super()._agg(data, op), dist.get_world_size(self.group)
        if dist.get_rank():
            dist.recv(mean, group=self.group)
        for peer in () if dist.get_rank() else range(1, size):
            dist.send(mean, group=self.group, group_dst=peer)
        return mean


@wrong(HOSTS, "4 ranks as 2 hosts.* 2 times that on one host")
class DividesByTheHost(Mean):
    claims = AGREES

    def _agg(self, data, op, denom=None):
        dist.all_reduce(data, group=self.group)
        return data / int(os.environ["LOCAL_WORLD_SIZE"])


@wrong(HOSTS, "claim exact holds on one host, but here", slow=True)
class ShardByLocalRank(ExactMean):
    def _agg(self, data, op, denom=None):
        rows = gathered(data.flatten(), self.group)
        owners = torch.arange(data.numel()) % len(rows)
        shard = torch.where(owners == comm.local_rank(), rows.mean(0), 0)
        dist.all_reduce(shard, group=self.group)
        return shard


@wrong(HOSTS, "claim tracks_mean holds on one host, but here", slow=True)
class StaysOnItsHost(Mean):
    def _agg(self, data, op, denom=None):
        size, host = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["GROUP_RANK"])
        return gathered(data, self.group).split(size)[host].mean(0)


@wrong("claim exact", "keeps making process groups", slow=True)
class NewGroupInEachCall(ExactMean):
    def _agg(self, data, op, denom=None):
        group = dist.new_group(dist.get_process_group_ranks(self.bucket.group))
        dist.all_reduce(data, group=group)
        return data / group.size()


# Claims


class Ring(Mean):
    def _agg(self, data, op, denom=None):
        rows, rank = gathered(data, self.group), dist.get_rank(self.group)
        return rows[sorted({(rank + step) % len(rows) for step in (-1, 0, 1)})].mean(0)


@wrong("claim exact", "example: 4 ranks")
class ExactRing(Ring):
    claims = EXACT


@wrong("claim exact", "example: 3 ranks", slow=True)
class Butterfly(ExactMean):
    """Right for a power of two."""

    def _agg(self, data, op, denom=None):
        rows = list(gathered(data, self.group))
        while len(rows) > 1:
            rows = [
                sum(pair) / len(pair) for pair in (rows[i : i + 2] for i in range(0, len(rows), 2))
            ]
        return rows[0]


@wrong("claim exact", "in exchange 60")
class ExactAtFirst(ExactMean):
    def _agg(self, data, op, denom=None):
        return super()._agg(data, op) if self.bucket.step < 59 else data


@wrong("float32, bfloat16 and float64 in one model", "the avg of")
class ExactInFloat32(ExactMean):
    def _agg(self, data, op, denom=None):
        return super()._agg(data.float(), op)


@wrong(NO_MEAN, "running mean", slow=True)
class Silent(Mean):
    def _agg(self, data, op, denom=None):
        return data


@wrong(NO_MEAN, "settles at 2.00 times", slow=True)
class Undivided(Mean):
    def _agg(self, data, op, denom=None):
        dist.all_reduce(data, group=self.group)
        return data


@wrong(NO_MEAN, "running mean", slow=True)
class NoResidual(Sparse):
    def residual(self, data):
        return torch.zeros_like(data)


@wrong(NO_MEAN, "settles at -1.00 times", slow=True)
class Negated(aggbench.CompressedAggregation):
    def __init__(self):
        super().__init__(Codec(), error_feedback=False)
        self.codec.encode = lambda data, state: (data,)
        self.codec.decode = lambda message, like: -message[0]


@wrong("claim exact", "IndexError", slow=True)
class OutrunsItsSchedule(Mean):
    """With no claims, a crash must not pass for a claim that does not hold."""

    def _agg(self, data, op, denom=None):
        return super()._agg(data, op) * ([1] * 500)[self.bucket.step]


@wrong("claim tracks_mean", "settles at 0.90 times")
class TenPercentShort(Sparse):
    claims = TRACKS

    def _agg(self, data, op, denom=None):
        return 0.9 * super()._agg(data, op)


@wrong("claim tracks_mean", "running mean is off", slow=True)
class LosesTheRemainder(Sparse):
    claims = TRACKS

    def _agg(self, data, op, denom=None):
        mean = super()._agg(data, op).flatten()
        mean[len(mean) - len(mean) % dist.get_world_size(self.group) :] = 0
        return mean


@wrong("claim tracks_mean", "running mean", slow=True)
class FalselyAdditive(Codec):
    additive_messages = True

    def encode(self, data, state):
        return data.sign(), data.abs().mean()

    def decode(self, message, like):
        return message[0] * message[1]


@wrong("claim unbiased", "not by chance")
class UnbiasedTopK(Sparse):
    claims = UNBIASED


class Rounding(Codec):
    fixed_size_messages = True

    def offset(self, data, state):
        return 0.5

    def encode(self, data, state):
        return ((data * 4 + self.offset(data, state)).floor(),)

    def decode(self, message, like):
        return message[0] / 4


@wrong("claim unbiased", "each with no residual", slow=True)
class NearestUnderFeedback(Rounding):
    claims = UNBIASED


class WithoutFeedback(aggbench.CompressedAggregation):
    claims = UNBIASED

    def __init__(self):
        super().__init__(Rounding(), error_feedback=False)
        self.codec.offset = self.offset


@wrong("claim unbiased", "not by chance")
class SameSeedInEachStep(WithoutFeedback):
    def offset(self, data, state):
        return uniform(data, dist.get_rank(self.group))


@wrong("claim unbiased", "not by chance")
class NarrowDither(WithoutFeedback):
    def offset(self, data, state):
        return 0.1 + 0.8 * uniform(data, state.seed)


@wrong("claim agrees", "rank 0 got")
class KeepsItsOwnUnrounded(Mean):
    claims = AGREES

    def _agg(self, data, op, denom=None):
        rows = gathered(data.bfloat16(), self.group).to(data.dtype)
        rows[dist.get_rank(self.group)] = data
        return rows.mean(0)


@wrong("claim agrees", "in exchange 31", slow=True)
class DriftsLater(Ring):
    claims = AGREES

    def _agg(self, data, op, denom=None):
        return (Mean if self.bucket.step < 30 else Ring)._agg(self, data, op)


@wrong("claim consensus", "as far from the mean")
class RowStochastic(Mean):
    """The ranks come to agree, but on a weighted mean."""

    claims, target = frozenset({"consensus"}), "weights"

    def _agg(self, data, op, denom=None):
        return (data + gathered(data, self.group)[0]) / 2


@wrong("every rank's data counts", "with other data on rank 3")
class DropsTheLastRank(Mean):
    claims = AGREES

    def _agg(self, data, op, denom=None):
        return gathered(data, self.group)[:-1].median(0).values


# Ops


@wrong(OPS, "op min.* no ops accepts all five")
class NoOps(ExactMean):
    ops = Aggregation.ops

    def _agg(self, data, op, denom=None):
        dist.all_reduce(data, group=self.group)
        return data / self.bucket.divisor(op)


@wrong(OPS, "sum gives 1 times what avg gives, where 2 is right")
class LossySumIsAMean(Sparse):
    ops, claims = ("avg", "sum"), TRACKS


@wrong(OPS, "custom_avg gives 1 times what avg gives, where 0.8 is right")
class IgnoresDenom(Sparse):
    ops, claims = ("avg", "custom_avg"), TRACKS


@wrong(OPS, "with the op avg_world")
class MissesTheAlias(ExactMean):
    ops = ("avg", "sum")

    def _agg(self, data, op, denom=None):
        dist.all_reduce(data, group=self.group)
        return data / dist.get_world_size(self.group) if op == "avg" else data


@wrong(OPS, "min of values around 0")
class MinForMax(Mean):
    ops, claims = ("avg", "min", "max"), AGREES

    def _agg(self, data, op, denom=None):
        rows = gathered(data.half(), self.group)
        return {"min": rows.amax, "max": rows.amin}.get(op, rows.mean)(0)


# Models and values


@wrong(BY_LAYER, r"on float32\[3, 2\].* 1D tensors expected", slow=True)
class FlatOnly(ExactMean):
    def _agg(self, data, op, denom=None):
        return super()._agg(data, op) + 0 * data.dot(data)


@wrong(
    "a branch used on one rank, and one on none",
    "same calls in the same order",
    slow=True,
    timeout_s=4,
)
class SkipsZeros(ExactMean):
    def _agg(self, data, op, denom=None):
        return super()._agg(data, op) if data.any() else data


@wrong("all zeros", "is not finite")
class Unguarded(Codec):
    def encode(self, data, state):
        return (data / data.abs().max()).half(), data.abs().max()

    def decode(self, message, like):
        return message[0].to(like.dtype) * message[1]


@wrong("all zeros", "after the warm-up.* is not finite")
class UnguardedAfterItsWarmUp(Mean):
    claims, warmup = TRACKS, 1000

    def _agg(self, data, op, denom=None):
        scale = data.abs().max() if self.bucket.step >= self.warmup else 1
        return super()._agg(data / scale * scale, op)


@wrong("equal elements and tiny tensors get through", "only zeros")
class StrictlyAboveTheMedian(Mean):
    claims = AGREES

    def _agg(self, data, op, denom=None):
        return super()._agg(data * (data.abs() > data.abs().median()), op)


@wrong("the last of 70,000 float16 elements", "arrived at 4,463")
class ShortIndices(Codec):
    def encode(self, data, state):
        index = data.abs().argmax()
        return data.flatten()[index], index.to(torch.int16)

    def decode(self, message, like):
        decoded = like.new_zeros(like.numel())
        decoded[int(message[1])] = message[0]
        return decoded


@wrong("infinity and NaN", "is finite, though rank 1 gave")
class HidesOverflow(ExactMean):
    def _agg(self, data, op, denom=None):
        return super()._agg(data.nan_to_num(0, 0, 0), op)


@wrong("infinity and NaN", "still not finite")
class KeepsNaN(Mean):
    claims = TRACKS

    def _agg(self, data, op, denom=None):
        total = self.bucket.state_tensor("residual").add_(data)
        total -= (sent := total.bfloat16().to(total.dtype))
        return super()._agg(sent, op)


@wrong("claim exact", "'fc.bias' is")
class ForgetsBiases(ExactMean):
    def _agg_partition(self, names):
        return ["bias" in name for name in names]

    def _agg(self, data, op, denom=None):
        return data if "bias" in self.bucket.names[0] else super()._agg(data, op)


@wrong(BY_LAYER, r"on float32\[3, 2\].* 1D tensors expected", slow=True)
class BrokenMatchedPart(aggbench.PartitionAggregation):
    def __init__(self):
        super().__init__(r"^blocks\.(1[0-2]|2\d)\.attn\.[qk]_proj", FlatOnly, "allreduce")


# State


@wrong(RESUMES, "after resuming")
class ResidualOnSelf(Sparse):
    claims = TRACKS

    def __init__(self):
        self.kept = {}

    def residual(self, data):
        return self.kept.setdefault((self.bucket.names, data.dtype), torch.zeros_like(data))


@wrong(RESUMES, "after resuming")
class GeneratorOnSelf(Mean):
    claims = UNBIASED

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def _agg(self, data, op, denom=None):
        return super()._agg(2 * data * (torch.rand(data.shape, generator=self.generator) < 0.5), op)


@wrong(RESUMES, "after resuming")
class StateIsTheInput(Mean):
    """It keeps `data` itself, which the next step overwrites."""

    claims, target = TRACKS, "grads"

    def _agg(self, data, op, denom=None):
        last = self.bucket.state.get("last", data)
        self.bucket.state["last"] = data
        return super()._agg((data + last) / 2, op)


@wrong("global random state untouched", "generator of torch")
class Reseeding(ExactMean):
    def _agg(self, data, op, denom=None):
        torch.manual_seed(0)
        return super()._agg(data, op)


@wrong("no memory growth", "more after each exchange")
class Leaking(ExactMean):
    def __init__(self):
        self.history = []

    def _agg(self, data, op, denom=None):
        self.history.append(data.clone())
        return super()._agg(data, op)


# DDP and the optimizer


@wrong(ATTACH, "under DDP")
class NeverWaits(ExactMean):
    def _agg_bucket(self, bucket, op):
        total = bucket.flat().clone()
        dist.all_reduce(total, group=self.group, async_op=bucket.async_op)
        return total / bucket.divisor(op)


@wrong(ATTACH, "keep nothing of a bucket on self")
class BucketOnSelf(ExactMean):
    def _agg_bucket(self, bucket, op):
        self.scale = bucket.flat().numel()
        total = bucket.flat().double() / self.scale
        yield dist.all_reduce(total, group=self.group, async_op=bucket.async_op)
        return total * self.scale / bucket.divisor(op)


@wrong(ATTACH, "_agg_elementwise")
class ElementwiseWithAScale(Mean):
    claims, _agg_elementwise = AGREES, True

    def _agg(self, data, op, denom=None):
        scale = data.abs().max().clamp(min=1e-3) / 7
        return super()._agg((data / scale).round() * scale, op)


@wrong(ATTACH, "loss scale")
class ElementwiseWithALimit(Mean):
    claims, _agg_elementwise = AGREES, True

    def _agg(self, data, op, denom=None):
        return super()._agg(data.clamp(-100, 100), op)


@wrong(WRAPPER, "TypeError.*scaler", slow=True)
class NarrowAggGrad(ExactMean):
    def agg_grad(self, by_layer=False, bucket_mb=None):
        return super().agg_grad(by_layer, bucket_mb=bucket_mb)


# Unusual, and right


@functools.cache
def group_of(*ranks):
    return dist.new_group(list(ranks), use_local_synchronization=True)


@right(4)
class Hierarchical(Mean):
    """A sum on each host, and then among the ranks with one local rank, on groups of its own."""

    claims, groups = EXACT, None

    def _agg(self, data, op, denom=None):
        if self.groups is None:
            ranks = dist.get_process_group_ranks(self.bucket.group)
            size = int(os.environ["LOCAL_WORLD_SIZE"])
            host, place = divmod(ranks.index(dist.get_rank()), size)
            members = ranks[host * size :][:size], ranks[place::size]
            self.groups = [group_of(*m) for m in members if len(m) > 1]
        for group in self.groups:
            dist.all_reduce(data, group=group)
        return data / dist.get_world_size(self.group)


@right(4)
class LossyBetweenHosts(Mean):
    """Exact on one host. It has no claims, so they are found."""

    def _agg(self, data, op, denom=None):
        rows = gathered(data.double(), self.group)
        hosts = torch.stack([h.mean(0) for h in rows.split(int(os.environ["LOCAL_WORLD_SIZE"]))])
        return hosts[0] if len(hosts) == 1 else hosts.bfloat16().double().mean(0)


@right(3)
class ParameterServer(ExactMean):
    """The last rank serves, and is addressed by its rank in the world."""

    def _agg(self, data, op, denom=None):
        *workers, server = dist.get_process_group_ranks(self.bucket.group)
        if dist.get_rank() == server:
            total = data.double()
            for worker in workers:
                dist.recv(theirs := torch.empty_like(data), worker, group=self.group)
                total = total + theirs
            data.copy_(total / (len(workers) + 1))
        else:
            dist.send(data, server, group=self.group)
        dist.broadcast(data, server, group=self.group)
        return data


@right()
class WholeWorldOnly(ExactMean):
    def _agg(self, data, op, denom=None):
        if dist.get_world_size(self.group) < dist.get_world_size():
            raise InputError("WholeWorldOnly needs all ranks: leave out group")
        return super()._agg(data, op)


@right()
class EvenSizesOnly(ExactMean):
    def _agg_check(self, world_size, names):
        if world_size % 2:
            raise ValueError("it pairs the ranks: use an even number")

    def _agg(self, data, op, denom=None):
        return gathered(data.double(), self.group).unflatten(0, (-1, 2)).mean(1).mean(0)


@right()
class RaisesForOtherOps(ExactMean):
    ops = Aggregation.ops

    def _agg(self, data, op, denom=None):
        if op != "avg":
            raise NotImplementedError(op)
        return super()._agg(data, op)


@right()
class MaxOnly(Aggregation):
    ops, claims = ("max",), EXACT

    def _agg(self, data, op, denom=None):
        return gathered(data, self.group).amax(0)


@right(3)
class Krum(Mean):
    """The gradient that is nearest to the others."""

    claims = AGREES

    def _agg(self, data, op, denom=None):
        rows = gathered(data.flatten(), self.group)
        return rows[torch.cdist(rows.double(), rows.double()).sum(1).argmin()]


@right()
class OneRankAtRandom(Mean):
    """Unbiased, with all elements sharing one random number."""

    claims = UNBIASED

    def _agg(self, data, op, denom=None):
        rows = gathered(data, self.group)
        chosen = int(len(rows) * uniform(torch.empty(()), self.bucket.step))
        return rows[chosen] + 0 * rows.amax(0)  # Any rank's overflow shows.


@right()
class DitherUnderFeedback(Rounding):
    claims = UNBIASED | TRACKS

    def offset(self, data, state):
        return uniform(data, state.seed)

    def encode(self, data, state):
        return ((data.double() * 4 + self.offset(data, state)).floor(),)


@right()
class DenseThenSparse(Sparse):
    claims, warmup = TRACKS, 40

    def _agg(self, data, op, denom=None):
        return (Mean if self.bucket.step < self.warmup else Sparse)._agg(self, data, op)


@right(4)
class UndeclaredGossip(Ring):
    """On four ranks they disagree, which suits no DDP and is no fault."""


@right()
class SignOfTheMean(Mean):
    claims = AGREES

    def _agg(self, data, op, denom=None):
        return super()._agg(data, op).sign()


@right()
class OnTheWholeModel(ExactMean):
    """It needs its model, and `attach` refuses it."""

    def __init__(self, model, world_size):
        self.size = world_size

    def _agg(self, data, op, denom=None):
        dist.all_reduce(data, group=self.group)
        return data / self.size

    def _agg_gradients_by_model(self, model, op="avg", denom=None):
        self._agg_gradients_by_layer(model, op, denom)


@right()
class BrokenPartThatNoNameReaches(aggbench.PartitionAggregation):
    def __init__(self):
        super().__init__(".", "allreduce", FlatOnly)
