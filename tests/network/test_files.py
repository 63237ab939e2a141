"""The files that `--network` reads."""

import json
import random
import re
from contextlib import suppress

import pytest

from aggbench.errors import InputError
from aggbench.network import Cluster, Layout, call_cost, curve_files, nccl_tests
from tests.network.logs import SIZES, log, without_ranks

INFO = "node-0:700:712 [0] NCCL INFO Channel 00/02 : 0 1 2 3"


@pytest.fixture
def read(tmp_path):
    def read(content, name="saved.txt", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Cluster.parse(network=tmp_path / name, **options)

    return read


def test_a_log_gives_its_hosts_its_times_and_its_link(read):
    cluster = read(log())
    (curve,) = cluster.curves
    assert (cluster.ranks_per_host, cluster.transport, cluster.name) == (4, "nccl", "measured")
    assert (curve.kind, curve.layout) == ("all_reduce", Layout(8, 2, 4))
    assert curve.seconds == pytest.approx([3e-5 + 1.75e-10 * size for size in SIZES], 1e-3)
    assert cluster.between.bits_per_s == pytest.approx(8e10, 1e-3)
    assert Cluster.from_json(json.loads(json.dumps(cluster.to_json()))) == cluster
    assert read(curve_files.to_text(cluster.curves, {})) == cluster


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(True))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode("utf-8-sig"),
        lambda text: f"caf\xe9$ ./build/all_reduce_perf -b 8\n{text}caf\xe9$ ".encode("latin-1"),
        lambda text: re.sub(" +", "\t", text),
        lambda text: text.replace(" ", "\xa0"),
        lambda text: text.replace("\n", f"\n{INFO}\n"),
        lambda text: text.replace(" -1 ", f" -1{INFO}\n"),
        lambda text: prefixed("[1,0]<stdout>:")(text.replace(" -1 ", f" -1 {INFO}\n")),
        prefixed(" 0: "),
        prefixed("Mar 01 node-0 all_reduce_perf[700]: "),
        lambda text: "".join(json.dumps({"log": line}) + "\n" for line in text.splitlines()),
        lambda text: f"{text}Segmentation fault (core dumped)",
        prefixed("2025-03-01 12:00:00.25 "),
        lambda text: text.replace(" 0\n", " 0  2025-03-01 12:00:00\n"),
        lambda text: f"$ all_gather_perf\n{text[:300]}^C\n$ all_reduce_perf\n{text}",
        lambda text: log(old=True),
    ],
)
def test_however_a_log_was_saved_it_reads_the_same(read, saved):
    assert read(saved(log())) == read(log())


def test_the_columns_and_the_commands_tell_the_collectives_apart(read):
    unnamed = ("all_gather", "reduce_scatter", "alltoall", "sendrecv", "broadcast", "reduce")
    curves = read("".join(map(log, unnamed)) + "$ ./gather_perf\n" + log("gather")).curves
    kinds = ["all_gather", "reduce_scatter", "all_to_all", "send", "broadcast", "reduce", "gather"]
    assert [curve.kind for curve in curves] == kinds
    # nccl-tests counts all that is gathered, and a payload is one rank's part.
    assert [curve.payload_bytes[-1] for curve in curves[:2]] == [SIZES[-1] // 8, SIZES[-1]]
    old = log("alltoall", old=True)
    assert read(old, "all-to-all.log").curves[0].kind == "all_to_all"
    assert read("$ alltoall_perf\n" + old, "allgather.log").curves[0].kind == "all_to_all"
    assert read(log(), "allgather.log").curves[0].kind == "all_reduce"


def test_a_log_with_no_list_of_ranks_is_placed_only_by_evidence(read):
    assert read(without_ranks(log(per_host=1))).curves[0].layout == Layout(2, 2, 1)
    shortened = re.sub(r"#  Rank  [2-6].*", "...", log())
    for text in (without_ranks(log()), shortened):
        with pytest.raises(InputError, match="where its 8 ranks ran"):
            read(text)
        assert read(text, ranks_per_host=4).curves[0].layout == Layout(8, 2, 4)
        assert read(f"{INFO} nRanks 8 nNodes 4\n{text}").curves[0].layout == Layout(8, 4, 2)
    with pytest.raises(InputError, match="how many ranks"):
        read(without_ranks(log(hosts=64)))


def test_tables_with_no_headers_between_them_are_not_merged(read):
    text = log(per_host=1) + log("all_gather", per_host=1)
    rows = "".join(line for line in text.splitlines(True) if "float" in line)
    assert read(rows) == read(text)


def test_options_that_would_be_ignored_are_refused(read):
    with pytest.raises(InputError, match="both describe"):
        read(log(), link="1gbit")
    with pytest.raises(InputError, match="joins the ranks of a host"):
        read(log(per_host=1), host_link="1gbit")
    assert read(log(hosts=1), link="1gbit").between.bits_per_s == 1e9


def interleaved(text):
    return "".join(line * 2 for line in text.splitlines(True))


CURVE = {"kind": "send", "ranks": 2, "hosts": 2, "ranks_per_host": 1, "transport": "gloo"}
CURVE |= {"payload_bytes": [4, 8], "seconds": [1, 2]}


def probed(**changes):
    return json.dumps({"network_version": 1, "curves": [CURVE | changes]})


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (interleaved(log(hosts=1, per_host=1)), "2 separate runs of 1 rank each.*MPI=1"),
        (interleaved(log(hosts=1)), "2 separate runs of 4 ranks each"),
        (re.sub(r"(\d+\.\d\d) +[\d.]+ 0\b", r"\1 0.00 0", log()), "one rank"),
        (log().replace(" 0\n", " 17\n"), "results were wrong"),
        (log().replace("0 OK", "3 FAILED"), "run failed"),
        (log()[:1500] + "\nnode-1: Test NCCL failure common.cu:9 'remote error'", "remote error"),
        (log().partition("# Out")[0] + "slurmstepd: *** JOB 7 CANCELLED AT 12:00", "run failed"),
        (log().replace("Group  0 Pid    707", "Group  1 Pid    707"), "NCCL_TESTS_SPLIT"),
        (log().replace("  time", " cputime"), "without -C"),
        (log().replace("93982", "93.98"), "disagree"),
        (log() + log(sizes=[2**30]), "from line 28, .*bandwidth from latency"),
        (log(sizes=SIZES[:4]), "bandwidth from latency"),
        ("", "no table"),
        ('{"schema_version": 1}', "other JSON"),
        ('{"network_version": 2}', "upgrade"),
        (probed()[:-9], "truncated"),
        (probed(seconds=[1, -2]), "a time"),
        (probed(seconds=None), "lists"),
        (probed(payload_bytes=[8, 4]), "rising"),
        (probed(hosts=3), "cannot have been"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_refused_with_the_reason(read, text, reason):
    with pytest.raises(InputError, match=f"cannot use .*saved.txt: .*{reason}"):
        read(text)


def test_a_damaged_log_gives_an_error_or_finite_times():
    rng, words = random.Random(0), re.split(r"(\s+)", log() + log("all_gather", old=True))
    for _ in range(300):
        damaged = list(words)
        for place in rng.sample(range(len(words)), 4):
            damaged[place] = rng.choice(["", "0", "0.00", "9" * 14, "\n", "N/A", rng.choice(words)])
        with suppress(InputError):
            curves = nccl_tests.parse("".join(damaged))
            cluster = Cluster(transport="nccl", curves=(*curves,))
            assert 0 < call_cost(cluster, "all_gather", 1e6, Layout(64, 16, 4)).seconds < 1e9
