"""What is predicted to aggregate fastest, and why, in sentences."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from aggbench.analysis import findings
from aggbench.analysis.costs import Cost, Time, rounded_rate
from aggbench.analysis.findings import listed
from aggbench.analysis.predict.forecast import Ranking
from aggbench.analysis.predict.prediction import BUSY, LEAD, RANDOM_NUMBERS, Prediction, Step
from aggbench.analysis.rows import Row
from aggbench.units import format_bytes, format_seconds

Label = Callable[[Row], str]
#: A way to look at a step, such as with free encoding.
Variant = Callable[[Step], Step]


def _is_ahead(time: Time, other: Time) -> bool:
    return LEAD * time.seconds < other.seconds and not time.overlaps(other)


def _candidates(ranking: Ranking) -> list[Prediction]:
    return [each for each in ranking.predictions if not (each.objection or each.row.is_baseline)]


def recommended(ranking: Ranking, variant: Variant = lambda step: step) -> Prediction | None:
    """The most faithful of the candidates that are ahead of all-reduce and behind no other.

    None stands for plain all-reduce, whether it was run or not.
    """
    plain = variant(ranking.exact).total
    timed = [(each, variant(each.step).total) for each in _candidates(ranking)]
    ahead = [(each, time) for each, time in timed if _is_ahead(time, plain)]
    front = [pair for pair in ahead if not any(_is_ahead(other, pair[1]) for _, other in ahead)]
    front.sort(key=lambda pair: (pair[0].best_known_error or 0, pair[1].seconds))
    return front[0][0] if front else None


def tied_with(step: Step, ranking: Ranking) -> list[Prediction]:
    """The other strategies whose ranges overlap this one's, end to end."""
    others = (each for each in ranking.predictions if each.step is not step and not each.row.flaw)
    return [each for each in others if each.step.total.overlaps(step.total)]


def _fidelity(best: Prediction) -> str:
    sizes = dict.fromkeys(str(row["world_size"]) for row in best.scaling.rows)
    error, kind = findings.format_error(best.best_known_error), findings.error_kind(best.row)
    text = f"at {kind} of {error}"
    if best.error is None:
        text = f"with {kind} that is unknown here, and was {error} on {' and '.join(sizes)} ranks"
    if (period := best.row["period"]) > 1:
        text += f"; it exchanges on one step in {period}, which that error does not show"
    return text


def _rival(ranking: Ranking, variant: Variant, label: Label) -> str | None:
    """The winner by another measure, if the recommended one is clearly behind it there."""
    best, other = recommended(ranking), recommended(ranking, variant)
    if other is best:
        return None
    ours, theirs = (variant(each.step if each else ranking.exact).total for each in (best, other))
    return (label(other.row) if other else "allreduce") if _is_ahead(theirs, ours) else None


def depends_on_device(ranking: Ranking, label: Label) -> str | None:
    """The winner with free encoding, if that is another."""
    return _rival(ranking, lambda step: step.free_encoding, label)


def _verdict(ranking: Ranking, label: Label) -> list[str]:
    best, plain = recommended(ranking), ranking.exact.total
    whole = " end to end" * (ranking.scenario.step_time_s is not None)

    def lead(each: Prediction) -> str:
        speed = findings.times(plain.seconds / (each.step.total.seconds or 1e-12))
        return f"predicted {speed} faster than allreduce{whole}"

    if best is not None:
        found = [f"By step time alone, {label(best.row)} leads: {lead(best)}, {_fidelity(best)}."]
        if ties := [each for each in tied_with(best.step, ranking) if not each.objection]:
            names = listed(label(each.row) for each in ties)
            found.append(f"It is a tie with {names}, since the ranges overlap.")
        return found
    fastest = next(iter(_candidates(ranking)), None)
    if fastest and LEAD * fastest.step.total.seconds < plain.seconds:
        return [
            f"A tie: {label(fastest.row)} is {lead(fastest)}, but their ranges overlap. Keep "
            "allreduce, which is exact, or measure both on the cluster."
        ]
    unproved = (each for each in ranking.predictions if each.objection == RANDOM_NUMBERS)
    if (quickest := next(unproved, None)) and _is_ahead(quickest.step.total, plain):
        return [
            f"{label(quickest.row)} is {lead(quickest)}, but an error on random numbers cannot "
            "show that it would train."
        ]
    is_all = not ranking.refused and not any(each.objection for each in ranking.predictions)
    which = "nothing" if is_all else "no candidate"
    found = [f"Don't compress, use allreduce: {which} is predicted to beat it by 10%."]
    if ties := [each for each in tied_with(ranking.exact, ranking) if not each.objection]:
        found.append(f"It is a tie with {listed(label(each.row) for each in ties)}.")
    return found


def recommendation(ranking: Ranking, label: Label) -> list[str]:
    """A paragraph on what to use, and one for each reason why some strategies have no number."""
    excluded = defaultdict(list)
    for row, why in ranking.refused:
        excluded[why].append(label(row))
    refusals = [f"No number for {listed(names)}: {why}." for why, names in excluded.items()]
    if ranking.world_size <= ranking.cluster.ranks_per_host and not ranking.exact.cost.comm.seconds:
        note = "All these ranks are on one host, so no link is used: raise --world-size."
        return [note, *refusals]
    sentences, best = _verdict(ranking, label), recommended(ranking)
    half_is_ahead = _is_ahead(ranking.half.total, (best.step if best else ranking.exact).total)
    if half_is_ahead and not any(each.row.is_half for each in ranking.predictions):
        sentences.append("16-bit all-reduce may be faster: measure it with --strategy fp16.")
    if other := depends_on_device(ranking, label):
        sentences.append(f"It depends on the device: with free encoding, {other} wins.")
    if other := _rival(ranking, lambda step: step.without_overlap, label):
        sentences.append(f"If no traffic overlaps the backward pass, {other} is the choice.")
    if other := _rival(ranking, lambda step: step.with_small_buckets, label):
        sentences.append(f"With buckets so small that the last one is free, {other} is the choice.")
    excluded.clear()
    for each in ranking.predictions:
        if each.objection:
            excluded[each.objection].append(label(each.row))
    sentences += [f"Not considered, {why}: {listed(names)}." for why, names in excluded.items()]
    return [" ".join(sentences), *refusals]


def _traffic_of_two(one: Step, two: Step) -> str:
    inside = f"on one host allreduce's traffic takes {format_seconds(one.cost.comm.seconds)}"
    if one.cost.cluster.ranks_per_host == 1:
        inside = "one rank alone sends nothing"
    elif not one.cost.comm.seconds:
        inside = "traffic within a host is taken to be free (see --host-link)"
    comm_s, waits_s = two.cost.comm.seconds, two.cost.unlimited.comm.seconds
    text = (
        f"{inside}. On two, allreduce puts {format_bytes(two.cost.link_bytes)} on each host's "
        f"link in every step, which takes {format_seconds(comm_s)}"
    )
    if waits_s > comm_s / 2:
        text += f", and would take {format_seconds(waits_s)} with any bandwidth"
    return text


def two_hosts(ranking: Ranking) -> str | None:
    """Whether all-reduce gets through fewer samples on two hosts than on one, and why."""
    cluster = ranking.cluster
    if cluster.between is None:
        return None
    two = ranking.allreduce_on(2 * cluster.ranks_per_host)
    if cluster.ranks_per_host > 1:
        one = ranking.allreduce_on(cluster.ranks_per_host)
    else:
        one = replace(two, cost=Cost.nothing(cluster), slowdown=cluster.slowest(1))
    text = f"Why two hosts can be slower than one: {_traffic_of_two(one, two)}."
    if not two.passes_s:
        if limit_s := two.passes_to_halve(one):
            return f"{text} They are slower if your passes take under {format_seconds(limit_s)}."
        return f"{text} That is too little to make them slower here."
    gain = 2 * one.total.seconds / two.total.seconds
    outcome = "so two hosts are slower than one" if gain < 1 else "of an ideal 2×"
    return (
        f"{text} A step goes from {format_seconds(one.total.seconds)} to "
        f"{format_seconds(two.total.seconds)}: {findings.format_speed(gain)} the samples a second, "
        f"{outcome}."
    )


def _needs(name: str, step: Step) -> str:
    needed = step.busy_bandwidth
    if needed.bits_per_s:
        links = step.cost.cluster.between
        each = f" on each of a host's {links.count} links" if links and links.count > 1 else ""
        rate = rounded_rate(needed.bits_per_s)
        return f"{name} needs {rate}{each}, and keeps them {step.busy:.0%} busy here"
    if needed.wins == "always":
        return f"{name} needs no link"
    unlimited = replace(step, cost=step.cost.unlimited)
    most = min(unlimited.busy, BUSY - 0.01)  # Or it could be rounded to what it does not reach.
    encoding_s, passes_s = step.cost.compute.seconds, step.passes_s * step.slowdown
    causes = {
        "encoding": encoding_s,
        "latency and traffic within hosts": unlimited.total.seconds - passes_s - encoding_s,
        "stragglers": step.passes_s * (step.slowdown - step.cost.cluster.slowest(1)),
    }
    cause = max(causes, key=causes.__getitem__)
    return f"no bandwidth is enough for {name}, which stops at {most:.0%} because of {cause}"


def busy(ranking: Ranking, label: Label) -> str | None:
    """What keeps the GPUs busy: a bandwidth if the passes' time is known, and else that time."""
    if ranking.world_size <= ranking.cluster.ranks_per_host:
        return None
    lead = f"To keep the GPUs {BUSY:.0%} busy"
    if ranking.scenario.step_time_s:
        best = recommended(ranking)
        steps = [("allreduce", ranking.exact), *([(label(best.row), best.step)] if best else [])]
        return f"{lead}, {'; '.join(_needs(*each) for each in steps)}."
    if not (passes_s := ranking.exact.busy_passes_s):
        return None
    return (
        f"{lead} here, allreduce needs a forward and backward pass of {format_seconds(passes_s)} "
        "or more. Give yours as --step-time, for the bandwidth that it needs."
    )
