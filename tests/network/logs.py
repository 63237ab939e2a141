"""Logs in the forms that nccl-tests prints, with times made up for the tests."""

SIZES = [8 * 4**power for power in range(14)]
_COLUMNS = {
    "all_reduce": ("sum", -1),
    "all_gather": ("none", -1),
    "reduce_scatter": ("sum", -1),
    "alltoall": ("none", -1),
    "sendrecv": ("sum", -1),
    "broadcast": ("none", 0),
    "reduce": ("sum", 0),
    "gather": ("none", 0),
}
_IN_PARTS = ("all_gather", "reduce_scatter", "alltoall", "gather")


def _microseconds(value):
    return f"{value:7.0f}" if value >= 1e4 else f"{value:7.1f}" if value >= 100 else f"{value:7.2f}"


def log(program="all_reduce", hosts=2, per_host=4, sizes=SIZES, rate=1e10, first_s=3e-5, old=False):
    """Each size takes `first_s`, and its bytes on the bus at `rate` bytes a second."""
    ranks, (op, root) = hosts * per_host, _COLUMNS[program]
    parts = ranks if program in _IN_PARTS else 1
    bus = 2 * (ranks - 1) / ranks if program == "all_reduce" else (parts - 1) / parts or 1
    lines = ["# nThread 1 nGpus 1 minBytes 8 maxBytes 536870912 step: 4(factor)", "# Using devices"]
    for rank in range(ranks):
        place = f"Pid {700 + rank:6} on node-{rank // per_host} device {rank % per_host:2} [0x07]"
        lines.append(f"#  Rank {rank:2} {'' if old else 'Group  0 '}{place} A GPU")
    lines.append("#  size  count  type  redop  root" + "  time  algbw  busbw #wrong" * 2)
    for wanted in sizes:
        count = wanted // parts // 4
        size = 4 * count * parts
        seconds = first_s + size * bus / rate
        times = f"{_microseconds(seconds * 1e6)} {size / seconds / 1e9:7.2f}"
        times += f" {size * bus / seconds / 1e9:7.2f}"
        wrong = ["0", "N/A" if program in ("alltoall", "sendrecv") else "0"]
        middle = f"{op:>7} {root:7}"
        if old:
            middle, wrong = f"{op.replace('none', ''):>7} {'0' * (root == 0)}", ["2e-07", "0e+00"]
        lines.append(f"{size:12} {count:12} float {middle} {times} {wrong[0]} {times} {wrong[1]}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth : 3.1", ""])


def without_ranks(text):
    return "".join(line for line in text.splitlines(True) if " Rank " not in line)
