import random

import pytest

from aggbench.files import read_text
from aggbench.topology import edge_list

UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def saved(folder, data):
    (folder / "edges.txt").write_bytes(data)
    return folder / "edges.txt"


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode_is_read_as_it_was_written(tmp_path, encoding, mark):
    generator, letters = random.Random(0), '01 ,#{"\r\néßµЖ一模😀'
    texts = ["", "0", "0 1", "0 1\n", "é", "#一"]
    texts += [
        generator.choice("0#{é") + "".join(generator.choices(letters, k=length))
        for length in [*range(12)] * 20
    ]
    for text in texts:
        assert read_text(saved(tmp_path, (mark + text).encode(encoding)), 1000) == text


@pytest.mark.parametrize(
    ("encoding", "comment"), [("cp1252", "nœud à"), ("cp1251", "узел"), ("shift_jis", "ノード")]
)
def test_a_comment_in_a_legacy_encoding_leaves_the_edges_alone(tmp_path, encoding, comment):
    path = saved(tmp_path, f"# {comment}\n0 1 # {comment}\n1 2\n".encode(encoding))
    assert edge_list.read(path, 3) == [(0, 1), (1, 2)]
