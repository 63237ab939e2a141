"""The table and the sentences of `train`, from curves made by hand."""

from aggbench.analysis import formats
from tests.analysis.cases import SHARED, document


def run(spec, seconds_per_step, losses, lr=0.1, seed=0, **more):
    curve = [
        {"step": 10 * i, "seconds": 10 * i * seconds_per_step, "wire_bytes": 1e4 * i, "loss": loss}
        for i, loss in enumerate(losses)
    ]
    about = {"strategy": spec, "spec": spec, "lr": lr, "seed": seed, "steps": curve[-1]["step"]}
    return SHARED | about | {"curve": curve, "aggregating_s": 0} | more


def shown(*cases):
    return " ".join(formats.render(document(*cases, kind="train", target_loss=2), "table").split())


def test_a_difference_within_the_spread_of_seeds_is_a_tie():
    exact = [run("allreduce", pace, [4, 3, 1], seed=seed) for seed, pace in enumerate([1, 1.4])]
    for paces, is_tie in (([0.8, 1.1], True), ([0.5, 0.6], False)):
        text = shown(*exact, *(run("topk", p, [4, 3, 1], seed=s) for s, p in enumerate(paces)))
        assert "topk reached the target first" in text
        assert ("a tie with allreduce" in text) == is_tie


def test_a_best_rate_at_the_edge_is_flagged():
    finals = {"allreduce": (1.5, 1, 1.2), "topk": (1.5, 1.2, 1), "sign": (1, 1.2, 1.5)}
    text = shown(
        *(
            run(spec, 1, [4, loss], lr)
            for spec, losses in finals.items()
            for lr, loss in zip((0.1, 0.2, 0.4), losses, strict=True)
        )
    )
    assert "The best rate of topk is the highest" in text
    assert "The best rate of sign is the lowest" in text


def test_longer_runs_count_once_all_their_seeds_have_finished():
    short = [run("topk", 1, [4, 3], seed=seed) for seed in range(2)]
    longer = [run("topk", 1, [4, 3, 1], seed=seed, base_steps=10) for seed in range(2)]
    assert "> 10 > 10.0 s > 10.0 kB not reached" in shown(*short, longer[0])
    assert "15 15.0 s ±0% 15.0 kB" in shown(*short, *longer)
    assert "not reached" in shown(*short, longer[0], longer[1] | {"status": "diverged"})


def test_a_default_target_that_asks_for_little_is_flagged():
    for losses, is_flagged in (([2.6, 2.5], True), ([5, 2.5], False)):
        text = formats.render(document(run("allreduce", 1, losses), kind="train"), "table")
        assert ("The target is only 50% of the way" in text) == is_flagged


def test_arriving_sooner_only_on_a_longer_schedule_is_flagged():
    exact, short = run("allreduce", 1, [4, 3, 1]), run("topk", 1, [4, 3, 2.1])
    for losses, is_flagged in (([4, 1.9, 1, 1], True), ([4, 3, 2.5, 1], False)):
        text = shown(exact, short, run("topk", 1, losses, base_steps=20))
        assert ("only on a longer schedule" in text) == is_flagged
