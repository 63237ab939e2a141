"""The strategies in one process, from their equations. It imports nothing from aggbench.

A value is a dict from a parameter's name to a tensor with a flat row for each rank. Each
strategy's `__call__` takes one bucket's values and the number of the call.
"""

import math
import re
from collections import defaultdict

import torch


def joined(values):
    return torch.cat(list(values.values()), 1)


def parted(rows, like):
    return dict(zip(like, rows.split([v.shape[1] for v in like.values()], 1), strict=True))


def mean(rows):
    return rows.mean(0).expand_as(rows).clone()


class TieError(Exception):
    """Rounding decides which element is sent, so there is no one right result."""


def largest(rows, ratio):
    count, (sizes, places) = max(1, round(ratio * rows.shape[1])), rows.abs().sort(descending=True)
    last, following, places = sizes[:, count - 1 : count], sizes[:, count:], places[:, :count]
    if ((last - following < 8 * torch.finfo(rows.dtype).eps) & (last > 1e-5)).any():
        raise TieError
    return torch.zeros_like(rows, dtype=torch.bool).scatter(1, places, True)


def star(size, dtype):
    """Metropolis weights, with rank 0 in the middle. On three ranks a ring is the exact mean."""
    matrix = torch.zeros(size, size, dtype=dtype)
    matrix[0, 1:] = matrix[1:, 0] = 1 / size
    return matrix + torch.diag(1 - matrix.sum(1))


class Strategy:
    period, neighbors_only, children = 1, False, ()

    def __init__(self):
        self.state = defaultdict(dict)

    def get(self, key, like):
        return joined({n: self.state[key].get(n, torch.zeros_like(v)) for n, v in like.items()})

    def put(self, key, rows, like):
        self.state[key].update(parted(rows.clone(), like))

    def family(self):
        return [self, *(each for child in self.children for each in child.family())]

    def replace(self, names):
        for child in self.children:
            child.replace(names)


class Exact(Strategy):
    def __call__(self, values, call):
        return parted(mean(joined(values)), values)


class Sparse(Strategy):
    def __init__(self, choose, decay=1, momentum=0):
        super().__init__()
        self.choose, self.decay, self.momentum = choose, decay, momentum

    def __call__(self, values, call):
        velocity = self.momentum * self.get("velocity", values) + joined(values)
        residual = self.decay * self.get("residual", values) + velocity
        finite = bool(residual.isfinite().all())
        sent = self.choose(residual) if finite else torch.ones_like(residual, dtype=torch.bool)
        self.put("residual", residual.masked_fill(sent, 0), values)
        self.put("velocity", velocity.masked_fill(sent, 0), values)
        return parted(mean(residual * sent) * (1 if finite else math.nan), values)


class Delayed(Strategy):
    def __call__(self, values, call):
        earlier = self.get("mean", values)
        self.put("mean", mean(joined(values)), values)
        return parted(earlier, values)


class Halves(Strategy):
    def __init__(self, *children):
        super().__init__()
        self.children = children

    def __call__(self, values, call):
        results = [joined(child(values, call)) for child in self.children]
        return parted(sum(results) / len(results), values)


class Partition(Strategy):
    def __init__(self, match, matched, rest):
        super().__init__()
        self.match, self.children = match, (rest, matched)
        self.period = math.gcd(matched.period, rest.period)
        self.neighbors_only = matched.neighbors_only or rest.neighbors_only

    def __call__(self, values, call):
        child = self.children[bool(re.search(self.match, next(iter(values))))]
        return values if call % child.period else child(values, call)


class Gossip(Strategy):
    neighbors_only = True

    def __call__(self, values, call):
        rows = joined(values)
        return parted(star(len(rows), rows.dtype) @ rows, values)


class Choco(Gossip):
    def __init__(self, ratio, step_size):
        super().__init__()
        self.ratio, self.step_size = ratio, step_size

    def __call__(self, values, call):
        rows, estimate = joined(values), self.get("estimate", values)
        begun = values.keys() <= self.state["estimate"].keys()
        gap = rows - estimate
        estimate = estimate + gap * largest(gap, self.ratio) if begun else rows
        self.put("estimate", estimate, values)
        pull = star(len(rows), rows.dtype) @ estimate - estimate
        return parted(rows + self.step_size * pull, values)


class LocalSGD(Exact):
    def __init__(self, period):
        super().__init__()
        self.period = period


class DiLoCo(LocalSGD):
    def __init__(self, period, inner, rate=0.7, momentum=0.9):
        super().__init__(period)
        self.children, self.rate, self.momentum, self.replaced = (inner,), rate, momentum, {}

    def replace(self, names):
        self.replaced |= dict.fromkeys(names)

    def __call__(self, values, call):
        anchor, rows, (inner,) = self.get("anchor", values), joined(values), self.children
        replaced = self.replaced.keys() & values.keys()
        if not values.keys() <= self.state["anchor"].keys():
            anchor = mean(rows)
        elif replaced:
            anchor = mean(rows)
            inner(parted(rows * math.nan, values), call)
            for name in replaced:
                self.state["velocity"].pop(name, None)
        else:
            change = joined(inner(parted(anchor - rows, values), call))
            velocity = self.momentum * self.get("velocity", values) + change
            self.put("velocity", velocity, values)
            anchor = anchor - self.rate * (change + self.momentum * velocity)
        self.put("anchor", anchor, values)
        return parted(anchor, values)


def buckets(strategy, sizes, limit):
    """Lists of names. `sizes` are in bytes, and a limit of 0 goes by layer."""
    patterns = [each.match for each in strategy.family() if isinstance(each, Partition)]
    found, filling = [], {}
    for name, size in sizes.items():
        part = tuple(bool(re.search(pattern, name)) for pattern in patterns)
        if part not in filling or sum(map(sizes.get, filling[part])) + size > limit:
            found.append([])
            filling[part] = found[-1]
        filling[part].append(name)
    return found


class Aggregator:
    """A strategy on some parameters, with what the driver keeps for it."""

    def __init__(self, strategy, names, limit):
        self.strategy, self.names, self.limit = strategy, names, limit
        self.calls, self.shared, self.leaves_out = 0, {}, False

    def exchange(self, values, frozen, planned):
        """Frozen weights that are as all ranks had them stay, whether or not they are sent."""
        family, kept = self.strategy.family(), {}
        drifts = any(each.neighbors_only or each.period > 1 for each in family)
        frozen = [name for name in frozen if name in self.names and drifts]
        for name in frozen:
            known = values[name][:1] if self.calls == 0 else self.shared.get(name, math.nan)
            if (values[name] == known).all():
                kept[name] = values[name]
        left_out = kept if self.leaves_out else ()
        sizes = {name: rows[0].nbytes for name, rows in (planned or values).items()}
        sizes = {n: size for n, size in sizes.items() if n in self.names and n not in left_out}
        for names in buckets(self.strategy, sizes, self.limit):
            if bucket := {name: values[name] for name in names if name in values}:
                values.update(self.strategy(bucket, self.calls))
        values.update(kept)
        among_all = not self.strategy.neighbors_only
        self.leaves_out |= self.calls == 0 and among_all and bool(frozen)
        are_equal = among_all and all(self.calls % each.period == 0 for each in family)
        self.shared = {name: values[name] for name in frozen} if are_equal else kept

    def __call__(self, values, frozen=(), planned=None):
        """`planned` has the parameters that the buckets were made for, if not those in `values`."""
        if self.calls % self.strategy.period == 0:
            self.exchange(values, frozen, planned)
        for each in self.strategy.family():
            if isinstance(each, DiLoCo) and self.calls % each.period == 0:
                each.replaced.clear()
        self.calls += 1
