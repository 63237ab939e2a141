"""What cannot win, however fast it is, in every command that ranks."""

import csv
import json
from pathlib import Path

import pytest

from aggbench.analysis import formats
from aggbench.network import Cluster
from aggbench.network.trace import Call
from tests.analysis.cases import counted, document, save, traced

SLOW = {"samples_s": [0.9, 1.0, 1.1], "median_s": 1.0, "link": "40mbit"}
FAST = {"samples_s": [0.009, 0.01, 0.011], "median_s": 0.01, "link": "40mbit"}
EXACT = counted("allreduce", 2, ("all_reduce", 4e6)) | SLOW
ODD = counted("odd", 1, ("all_reduce", 22), payload_bytes=22) | FAST
UNSEEN = ODD | dict.fromkeys(["operations", "wire_bytes", "payload_bytes", "compute_s"])
FLAWED = {
    "some traffic was not seen": UNSEEN,
    "no closer to the true one than zeros": ODD | {"relative_error": 1, "accumulated_error": 1},
    "the result is no closer": ODD | {"relative_error": 0.9, "accumulated_error": 0.999},
    "the ranks exchange nothing": ODD | {"relative_error": 0.4, "disagreement": 0.4},
}


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("reason", FLAWED)
def test_a_flawed_strategy_wins_in_no_command(cli, reason):
    cases = EXACT, FLAWED[reason]
    save("in.json", *cases)
    cli("report in.json --output page.html")
    predicted = json.loads(cli("predict in.json --link 1mbit --format json").stdout)
    assert predicted["recommendations"][0]["strategy"] == "allreduce"
    assert not predicted["recommendations"][0]["depends_on_device"]
    for shown in (
        formats.render(document(*cases), "table"),
        cli("compare in.json").stdout,
        cli("predict in.json --link 1mbit").stdout,
        Path("page.html").read_text(),
    ):
        assert reason in words(shown)
        for claim in ("odd aggregated", "fewest bytes", "largest lead", "odd leads", "odd wins"):
            assert claim not in words(shown)
    ranked = json.loads(cli("compare in.json --format json").stdout)["comparisons"]
    assert [each["verdict"] for each in ranked] == ["baseline", "not ranked"]


def test_a_late_or_lossy_result_can_still_win():
    late = counted("late", 1, ("all_reduce", 4e4), relative_error=1, accumulated_error=0.03)
    assert "late aggregated fastest" in formats.render(document(EXACT, late | FAST), "table")


def test_low_rank_on_random_values_is_not_taken_for_zeros():
    rough = counted("powersgd", 1, ("all_reduce", 4e4), accumulated_error=0.997, synthetic=True)
    table = words(formats.render(document(EXACT, rough | FAST), "table"))
    assert "powersgd aggregated fastest" in table
    assert "error of 1 on random numbers" in table


def test_on_hosts_of_several_ranks_the_bytes_are_those_between_hosts(cli):
    def on_hosts(spec, wire_bytes, host_link_bytes):
        about = {"cluster": Cluster.parse("40mbit", 2).to_json(), "relative_error": 0.1}
        about |= {"wire_bytes": wire_bytes, "host_link_bytes": host_link_bytes}
        calls = [Call("all_reduce", host_link_bytes, (0, 1, 2, 3))]
        return traced(spec, lambda *_: calls, 4, 2) | SLOW | about

    cases = on_hosts("allreduce", 6e6, 4e6), on_hosts("flat", 2e6, 2e6), on_hosts("two", 5e6, 5e5)
    table = words(formats.render(document(*cases), "table"))
    assert "two sent the fewest bytes between hosts, 8.0× fewer" in table
    cli(f"report {save('in.json', *cases)} --output page.html")
    for shown in (table, cli("compare in.json").stdout, Path("page.html").read_text()):
        assert "500 kB" in shown
        assert "5.00 MB" not in shown
        assert "busiest host" in words(shown)


def test_traffic_that_was_not_seen_has_no_speed(cli):
    assert "odd ? ? ? ? ?" in words(formats.render(document(EXACT, UNSEEN), "table"))
    save("in.json", EXACT, UNSEEN)
    odd = json.loads(cli("compare in.json --format json").stdout)["comparisons"][1]
    assert (odd["ratio"], odd["median_s"]) == (None, None)
    cli("report in.json --chart time --output bars.csv")
    assert "odd" not in Path("bars.csv").read_text()


def test_hiding_traffic_from_a_link_trips_the_gate(cli):
    files = save("old.json", ODD | SLOW), save("new.json", UNSEEN)
    output = cli(f"compare {' '.join(files)} --fail-if median:10%", status=1).stdout
    assert "no longer has a known median_s" in words(output)
    assert "1 faster" not in output


@pytest.mark.parametrize(("link", "status"), [("40mbit,0.5s", 0), ("40mbit,50ms", 1)])
def test_a_slower_emulated_transport_does_not_trip_the_gate(cli, link, status):
    """An earlier release emulated ideal rings, and gloo waits for two more latencies here."""
    old = EXACT | {"link": link}
    slower = {"samples_s": [1.9, 2.0, 2.1], "median_s": 2.0, "transport": "shm"}
    new = old | slower | {"cluster": Cluster.parse(link).to_json()}
    shown = cli(f"compare {save('a.json', old)} {save('b.json', new)} --fail-if time:10%", status)
    assert ("transport may explain" in words(shown.stdout)) == (status == 0)


def test_training_that_escapes_the_link_reaches_the_target_in_no_known_time():
    def run(spec, seconds, sent):
        points = [(0, 0, 2.0), (10, seconds, 1.0)]
        curve = [{"step": s, "seconds": t, "loss": x, "wire_bytes": sent} for s, t, x in points]
        about = {"lr": 0.1, "seed": 0, "steps": 10, "curve": curve}
        return EXACT | {"spec": spec, "strategy": spec} | about

    saved = document(run("allreduce", 9, 1e6), run("odd", 1, None), kind="train")
    shown = words(formats.render(saved, "table"))
    assert "allreduce reached the target first" in shown
    assert "some traffic was not seen: odd" in shown


def test_cases_on_different_clusters_are_never_mixed_up(cli):
    shared = {"cluster": Cluster.parse("40mbit", 2).to_json(), "world_size": 4}
    apart = {"world_size": 4}
    odd = counted("odd", 1, ("all_reduce", 4e4), world_size=4) | FAST
    plain = counted("allreduce", 2, ("all_reduce", 4e6), world_size=4)
    cases = plain | SLOW | apart, plain | FAST | shared, odd | shared
    table = words(formats.render(document(*cases), "table"))
    assert "2 ranks on a host: allreduce and odd aggregated about as fast" in table
    assert "fastest" not in table
    assert "Nothing is clearly faster" in cli(f"compare {save('in.json', *cases)}").stdout
    files = save("a.json", cases[0]), save("b.json", cases[1])
    assert "--across link" in cli(f"compare {' '.join(files)}", status=2).stderr
    assert "2 ranks on a host" in words(cli(f"compare {' '.join(files)} --across link").stdout)
    assert "2 ranks on a host" in cli("compare in.json --format csv").stdout
    cli("report in.json --chart bandwidth --output lines.csv")
    with Path("lines.csv").open() as file:
        assert len({point["panel"] for point in csv.DictReader(file)}) == 2
