"""Reading what nccl-tests prints, among whatever else a terminal or a job's log holds.

Lines are searched rather than split, since launchers and loggers put their own text before them.
Old and new columns, several runs in a file, and `NCCL INFO` lines inside a row are all read. The
times are those of the first, out-of-place columns.

An all-gather and an all-to-all have the same columns, so one that nothing names counts as an
all-gather. An unnamed gather or scatter is skipped. Without the `Rank` lines, the ranks follow from
the columns, and the hosts from `nNodes`, `nGpus` or `--ranks-per-host`. Two such ranks count as two
hosts.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from aggbench.errors import InputError, fold
from aggbench.network.curve import Curve
from aggbench.network.layout import Layout

_LONGEST_LINE = 2000
_SWEEP = "-b 8 -e 1G -f 2"
# Longer names come first, since some hold another.
_KINDS = {
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "sendrecv": "send",
    **{kind: kind for kind in ("broadcast", "reduce", "gather", "scatter", "hypercube")},
}
_ELEMENT_BYTES = {
    **dict.fromkeys(("int8", "uint8", "char", "f8e4m3", "f8e5m2", "fp8_e4m3", "fp8_e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "int", "float"), 4),
    **dict.fromkeys(("int64", "uint64", "double"), 8),
}

_PROGRAM = re.compile(r"\b([a-z_]{4,20})_perf(?:_mpi)?\b")
_START = re.compile(r"nThreads? +(\d{1,4}) +nGpus +(\d{1,4})")
_RANK = re.compile(r"Rank +(\d{1,7}) +(?:Group +(\d{1,7}) +)?Pid +\d+ +on +(\S+)")
_HOSTS = re.compile(r"nRanks (\d{1,7}) nNodes (\d{1,7})")
_FAILURE = re.compile(r"Test (?:\w+ )?(?:failure|timeout).{0,120}|Out of bounds values *: *[1-9].*")
_CRASH = re.compile(r"Segmentation fault|exited on signal|core dumped|\bKilled\b|CANCELLED AT")
_SIZES = re.compile(
    rf"(?<![\w.])(\d{{1,15}}) +(\d{{1,15}}) +({'|'.join(_ELEMENT_BYTES)})\b"
    r"(?: +(sum|prod|max|min|avg|mulsum|none|N/A))?"
    # Older tables have no root, and a long time in its place looks like one.
    r"(?: +(-1|\d{1,7})(?= \S+ \d+\.\d\d \d+\.\d\d|(?![\d.]| \d)))?"
)
_TIMES = re.compile(
    r"(?<![\w.])(\d{1,12}(?:\.\d{1,6})?(?:e\+\d\d)?) +(\d{1,7}\.\d\d) +(\d{1,7}\.\d\d)"
    r"(?: +(N/A|\d{1,15}(?:\.\d+)?(?:e[+-]\d\d)?)(?![\w.]))?"
)


class _Row(NamedTuple):
    """One size's line. `seconds` and the bandwidths are from its first, out-of-place columns.

    `parts` is its size over the bytes of its count, which is the number of ranks if each has one.
    """

    size: int
    parts: float
    reduces: bool
    has_root: bool
    seconds: float
    algorithm_gb_per_s: float
    bus_gb_per_s: float
    errors: list[str]


@dataclass
class _Run:
    """What one program printed. `line` is where it starts."""

    line: int
    name: str = ""
    ranks_per_process: int = 1
    hosts_by_size: dict[int, int] = field(default_factory=dict)
    ranks: list[tuple[int, str]] = field(default_factory=list)
    is_split: bool = False
    has_ended: bool = False
    rows: list[_Row] = field(default_factory=list)


def _row(sizes: re.Match[str], times: list[tuple[str, ...]]) -> _Row:
    size, count, dtype, op, root = sizes.groups()
    microseconds, algorithm, bus = map(float, times[0][:3])
    return _Row(
        int(size),
        int(size) / max(1, int(count) * _ELEMENT_BYTES[dtype]),
        op not in (None, "none", "N/A"),
        int(root or -1) >= 0,
        microseconds / 1e6,
        algorithm,
        bus,
        [each[3] for each in times],
    )


def _is_of_another_collective(row: _Row, earlier: list[_Row]) -> bool:
    """Whether its columns show that a table has ended, in a log whose headers were filtered out."""
    shapes = {(r.reduces, r.has_root, r.parts > 1.5) for r in (row, *earlier[-1:]) if r.size}
    is_reset = bool(earlier) and row.size < earlier[-1].size
    return is_reset and (len(shapes) > 1 or row.reduces != earlier[-1].reduces)


def _runs(text: str) -> Iterator[_Run]:
    run, name, sizes, was_called = _Run(1), "", None, False
    for number, whole in enumerate(text.splitlines(), 1):
        line, _, debug = " ".join(whole[:_LONGEST_LINE].split()).partition(" NCCL INFO ")
        run.has_ended |= "Out of bounds" in line or "Avg bus bandwidth" in line
        is_under_way = run.rows and not run.has_ended
        if failure := _FAILURE.search(line) or (is_under_way and _CRASH.search(line)):
            raise InputError(f"the run failed. Line {number} says {failure[0]!r}")
        if hosts := _HOSTS.search(debug):
            run.hosts_by_size[int(hosts[1])] = int(hosts[2])
        start, rank = _START.search(line), _RANK.search(line)
        if "_perf" in line and "concluded" not in line and (named := _PROGRAM.findall(line)):
            # In the header itself, the name is a logger's prefix and starts nothing.
            name, was_called = named[-1], not start
        if start and was_called and not run.rows:
            run = _Run(number)  # One that printed no row was given up.
        if run.rows and (start or rank or "algbw" in line):
            yield run
            run, sizes = _Run(number), None
        if start:
            run.ranks_per_process, was_called = int(start[1]) * int(start[2]), False
        if rank:
            run.ranks.append((int(rank[1]), rank[3]))
            run.is_split |= int(rank[2] or 0) > 0
        if "cputime" in line and "algbw" in line:
            raise InputError("it has the CPU's times, not the collective's: run it without -C")
        # A row is printed in pieces, so an INFO line may come between its sizes and its times.
        sizes = _SIZES.search(line) or sizes
        if sizes and (times := _TIMES.findall(line, sizes.end() * (sizes.string is line))):
            if _is_of_another_collective(row := _row(sizes, times), run.rows):
                yield run
                run = _Run(number)
            if not run.rows:
                run.name, name = name, ""
            run.rows.append(row)
            sizes = None
    if run.rows:
        yield run


def _kind(run: _Run, file_name: str) -> str:
    """The columns leave a few collectives possible. The command or the file's name picks one."""
    row = max(run.rows)
    if row.has_root:
        whole = ["reduce" if row.reduces else "broadcast"]
        possible = whole if row.parts < 1.5 else ["unknown", "gather", "scatter"]
    elif row.parts > 1.5:
        possible = ["reduce_scatter"] if row.reduces else ["all_gather", "all_to_all", "hypercube"]
    elif not row.reduces:
        possible = ["send"]
    else:
        is_one_way = row.algorithm_gb_per_s == row.bus_gb_per_s
        possible = ["all_reduce", "send"] if is_one_way else ["all_reduce"]
    names = [fold(run.name), fold(file_name)]
    named = [next((_KINDS[key] for key in _KINDS if key in name), "") for name in names]
    # These two have no in-place form, so its results are not checked.
    is_unchecked = len(row.errors) > 1 and row.errors[0] != row.errors[1] == "N/A"
    unchecked = ["all_to_all", "send"] if is_unchecked else []
    choices = [named[0], *unchecked, named[1], possible[0]]
    return next(kind for kind in choices if kind in possible)


def _ranks_by_columns(run: _Run, kind: str) -> range:
    """The numbers of ranks that fit the table. Bus bandwidth is rounded to two decimals."""
    row = max(run.rows, key=lambda row: row.algorithm_gb_per_s)
    if max(run.rows).parts > 1.5:
        return range(ranks := round(max(run.rows).parts), ranks + 1)
    if kind != "all_reduce":
        return range(1, 2**20)
    exact = row.size / row.seconds / 1e9
    rate = exact if row.algorithm_gb_per_s < 1 else row.algorithm_gb_per_s
    shares = [(row.bus_gb_per_s + error) / rate / 2 for error in (-0.02, 0.02)]
    least, most = (1 / max(1 - share, 2**-20) for share in shares)
    return range(-int(-least // 1), int(most) + 1)


def _layout(run: _Run, kind: str, ranks_per_host: int | None) -> Layout:
    numbers, possible = sorted(rank for rank, _ in run.ranks), _ranks_by_columns(run, kind)
    if numbers == list(range(len(numbers))) and len(numbers) in possible:
        on_host = Counter(host for _, host in run.ranks)
        return Layout(len(numbers), len(on_host), max(on_host.values()))
    # The list of ranks is missing, or someone has shortened it.
    stated = [*run.hosts_by_size, *(last + 1 for last in numbers[-1:])]
    ranks = next((n for n in stated if n in possible), possible[0] if len(possible) == 1 else 0)
    if ranks < 2:
        raise InputError("it does not show how many ranks ran: keep all of its 'Rank' lines")
    here = run.ranks_per_process
    if ranks in run.hosts_by_size:
        here = -(-ranks // max(1, run.hosts_by_size[ranks]))
    elif here < ranks > 2:
        if not ranks_per_host or ranks % ranks_per_host:
            raise InputError(
                f"it does not show where its {ranks} ranks ran: keep all of its 'Rank' lines, or "
                "give the --ranks-per-host that it had"
            )
        here = ranks_per_host
    return Layout(ranks, -(-ranks // here), min(here, ranks))


def _require_sound(run: _Run) -> None:
    numbers, largest = [rank for rank, _ in run.ranks], max(run.rows)
    if run.is_split:
        raise InputError("it timed several groups at once: run it without NCCL_TESTS_SPLIT")
    if (copies := numbers.count(0)) > 1:
        size = len({*numbers})
        raise InputError(
            f"it is {copies} separate runs of {size} rank{'s' * (size > 1)} each, printed into one "
            "another, so nothing crossed between them. Build nccl-tests with MPI=1, and start it "
            "with that MPI's mpirun"
        )
    if largest.bus_gb_per_s == 0 < largest.algorithm_gb_per_s:
        raise InputError("it ran on one rank, so nothing was sent: run it on two ranks or more")
    for row in run.rows:
        if any(error.isdecimal() and int(error) for error in row.errors):
            raise InputError(f"its results were wrong at {row.size} bytes: mend the cluster first")
        rate = row.size / max(row.seconds, 1e-12) / 1e9
        if row.size and abs(rate - row.algorithm_gb_per_s) > 0.01 + 0.05 * rate:
            raise InputError(
                f"at {row.size} bytes its time and its bandwidth disagree: pass the output as it "
                "was printed, with times in microseconds"
            )


def _curve(run: _Run, file_name: str, ranks_per_host: int | None) -> Curve | None:
    _require_sound(run)
    if (kind := _kind(run, file_name)) in ("unknown", "hypercube"):
        return None
    run.rows = [row for row in run.rows if row.size]
    layout = _layout(run, kind, ranks_per_host) if run.rows else Layout(2, 2, 1)
    parts = layout.ranks if kind in ("all_gather", "gather") else 1
    if kind == "send":  # Each rank sends to the next, so one message leaves each host.
        layout = Layout(2, 2, 1) if layout.hosts > 1 else Layout(2, 1, 2)
    times = defaultdict(list)
    for row in run.rows:
        times[max(1, row.size // parts)].append(row.seconds)
    sizes = sorted(times)
    seconds = [median(times[size]) for size in sizes]
    if not seconds or seconds[-1] < 1.5 * min(seconds):
        raise InputError(f"its sizes cannot tell bandwidth from latency: run it with {_SWEEP}")
    return Curve.from_json(Curve(kind, layout, "nccl", (*sizes,), (*seconds,)).to_json())


def parse(text: str, file_name: str = "", ranks_per_host: int | None = None) -> list[Curve]:
    """A curve for each table in a log. It raises `InputError` if any of its runs is broken."""
    runs, curves = list(_runs(text)), []
    for run in runs:
        try:
            curves.append(_curve(run, file_name, ranks_per_host))
        except InputError as error:
            place = f"in the run from line {run.line}, " * (len(runs) > 1)
            raise InputError(f"{place}{error}") from None
    if not any(curves):
        raise InputError(
            f"it has no table of a known collective: pass what 'all_reduce_perf {_SWEEP}' "
            "prints, or what probe --output saves"
        )
    return [curve for curve in curves if curve]
