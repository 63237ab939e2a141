"""`train --task hf:NAME` on the real transformers and peft, and on many ranks."""

from pathlib import Path

import pytest

from tests.cli.test_train import SPIRALS

transformers = pytest.importorskip("transformers")

QUICK = "--strategy allreduce --steps 10 --data story.txt"


@pytest.fixture
def config(cli):
    Path("story.txt").write_text("Ça va, all work and no play. " * 100, encoding="utf-16")
    sizes = {"n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}
    return transformers.GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes)


def test_a_bare_configuration_and_lora_on_saved_weights(cli, config):
    config.to_json_file("tiny.json")
    (bare,) = cli(f"train --task hf:tiny.json {QUICK} --lr 0.01 --dtype bfloat16").cases
    assert bare["curve"][-1]["loss"] < bare["curve"][0]["loss"] - 1
    assert "no weights" in cli(f"train --task hf:tiny.json {QUICK} --lora-rank 2", 2).stderr

    transformers.GPT2LMHeadModel(config).save_pretrained("saved")
    (lora,) = cli(f"train --task hf:saved {QUICK} --lr 0.01 --lora-rank 2").cases
    assert lora["elements"] == 2 * (32 + 96 + 32 + 32 + 2 * (32 + 128))
    assert lora["curve"][-1]["wire_bytes"] == pytest.approx(10 * 4 * lora["elements"], rel=0.15)
    assert lora["curve"][-1]["loss"] < lora["curve"][0]["loss"]


def test_what_cannot_learn_the_text_is_refused(cli, config):
    transformers.BertConfig().save_pretrained("encoder")
    assert "no causal language model" in cli(f"train --task hf:encoder {QUICK}", 2).stderr
    config.vocab_size = 128
    config.save_pretrained("small")
    assert "raise its vocab_size" in cli(f"train --task hf:small {QUICK}", 2).stderr


def test_32_ranks_learn_as_two_do_with_the_same_samples(cli):
    command = f"train {SPIRALS} --strategy allreduce --steps 10"
    (many,) = cli(f"{command} --world-size 32 --batch-size 1").cases
    (few,) = cli(f"{command} --batch-size 16").cases
    assert many["curve"][-1]["loss"] == pytest.approx(few["curve"][-1]["loss"], rel=1e-3)
