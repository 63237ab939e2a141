"""The examples for FSDP2, under torchrun."""

import re
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def final_loss(output):
    return float(re.fullmatch(r"final loss (.*)\n", output)[1])


def test_a_compressed_reduce_scatter_learns(torchrun):
    assert final_loss(torchrun(EXAMPLES / "fsdp_reduce_scatter.py")) < 1e-3


def test_replicas_learn_and_go_on_with_fewer_shards(torchrun, tmp_path):
    first = final_loss(torchrun(EXAMPLES / "fsdp_replicas.py", tmp_path, ranks=4))
    second = final_loss(torchrun(EXAMPLES / "fsdp_replicas.py", tmp_path))
    assert second < first / 10 < 1e-3
