import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aggbench import topology
from aggbench.topology.creation import NAMES
from aggbench.topology.mixing import Topology

PATH = np.array([[2, 1, 0], [1, 1, 1], [0, 1, 2]]) / 3


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 7, 13, 16])
def test_every_topology_is_doubly_stochastic_and_connected(name, size):
    made = topology.create(name, size)
    for step in range(5):
        matrix = made.matrix(step)
        assert matrix.min() >= 0
        np.testing.assert_allclose([matrix.sum(0), matrix.sum(1)], 1)
    assert 0.01 < made.spectral_gap() <= 1


@pytest.mark.parametrize(
    ("name", "size", "gap", "degree"),
    [
        ("ring", 4, 0.6667, 2),
        ("ring", 8, 0.1953, 2),
        ("ring", 16, 0.0507, 2),
        ("torus", 16, 0.4, 4),
        ("star", 8, 1 / 8, 7),
        ("complete", 5, 1, 4),
        ("exponential", 16, 0.4, 4),
        ("one-peer", 16, 1, 1),
    ],
)
def test_known_gaps_and_degrees(name, size, gap, degree):
    made = topology.create(name, size)
    assert (made.spectral_gap(), made.degree()) == (pytest.approx(gap, abs=5e-5), degree)


@pytest.mark.parametrize("hops", [2, 3, 4])
def test_one_peer_is_exact_after_log_n_rounds(hops):
    made = topology.create("one-peer", 2**hops)
    np.testing.assert_allclose(
        np.linalg.multi_dot([made.matrix(i) for i in range(hops)]), 2.0**-hops
    )


def test_the_gap_of_a_changing_topology_is_per_round():
    made = topology.create("one-peer", 6)
    second = np.sort(np.abs(np.linalg.eigvals(made.matrix(2) @ made.matrix(1) @ made.matrix(0))))[
        -2
    ]
    assert made.spectral_gap() == pytest.approx(1 - second ** (1 / 3))


def test_random_matchings_follow_the_seed_and_the_step():
    def matrix(seed, step):
        return topology.create("random", 9, seed=seed).matrix(step).tobytes()

    assert matrix(0, 3) == matrix(0, 3)
    assert len({matrix(0, 3), matrix(1, 3), matrix(0, 4), matrix(0, 67)}) == 4


@pytest.mark.parametrize(
    "own",
    [
        [[1], [0, 2], [1]],
        {0: {1}, 1: (2, 0, 1), 2: [1]},
        PATH,
        PATH.tolist(),
        torch.tensor(PATH).float(),
    ],
)
def test_a_graph_of_ones_own(own):
    np.testing.assert_allclose(topology.create(own, 3).matrix(), PATH, rtol=1e-6)


@pytest.mark.parametrize(
    "content",
    [
        b"0 1\n1 2",
        b"# a path\r\nsource,target\r\n0, 1  # first\r\n\r\n2,1\r\n1,0\r\n",
        b'\xef\xbb\xbf"from";"to"\n"0";"1"\n"1";"2"\n',
        b"My graph\nu v\n0.000e+00 1.000e+00\n1.0 2.0\n",
        b"0 1 {}\n1\t2 {}\n",
        "a b\n0 1\n1 2\n".encode("utf-16"),
    ],
)
def test_edge_lists(tmp_path, content):
    (tmp_path / "edges").write_bytes(content)
    np.testing.assert_allclose(topology.create(str(tmp_path / "edges"), 3).matrix(), PATH)


@pytest.mark.parametrize(
    "content",
    [
        "0,1\n1,2\n2,0",
        "to,from\n1,0\n2,1\n0,2",
        "# dst src\n1 0\n2 1\n0 2",
        "# ToNodeId\tFromNodeId\n1\t0\n2\t1\n0\t2",
        "Ring of 3\n\nTarget rank;Source rank\n1;0\n2;1\n0;2",
        "rank,receives_from\n1,0\n2,1\n0,2",
        "# links to the hub, and back\n0,1\n1,2\n2,0",
        "Target graph\n0 1\n1 2\n2 0",
        'from,to,note\n0,1,"rack #1, 50% slower"\n1,2,"two\nlines"\n2,0,7  # last\n,,',
        "note,to,from\nthe first,1,0\n,2,1\n# 9,9,9\nlast,0,2",
        ",source,target,weight,time to live\n0,0,1,1.0,5\n1,1,2,1.0,5\n2,2,0,,5",
        "to from note\n1 0 rack 2\n2 1\n0 2 last",
        "0 1 the first\n1 2\n2 0 rack 2",
    ],
)
def test_a_directed_edge_list_is_read_by_its_header(tmp_path, content):
    (tmp_path / "edges.csv").write_text(content)
    expected = np.array([[1, 0, 1], [1, 1, 0], [0, 1, 1]]) / 2
    made = topology.create(tmp_path / "edges.csv", 3, directed=True)
    np.testing.assert_allclose(made.matrix(), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 2\n2 3", "line 2: there is no rank 3 among 3. Number the ranks from 0"),
        ("0 1\n1 x", "line 2: expected two ranks"),
        ("0 x\n1 2", "line 1: expected two ranks"),
        ("0 1 0.5", "for weights, pass a mixing matrix"),
        ("0,1\n1,2\n#REF!,2", "line 3: expected two ranks"),
        ("from,to,weight\n0,1,1\n1,2,0.5", "line 3.*for weights, pass a mixing matrix"),
        ("0 1 {'weight': 2}", "for weights, pass a mixing matrix"),
        ("from to\n0 0 1\n1 1 2", "line 2: expected two ranks"),
        ("from,to,note\n0,1,a\n,2,b", "line 3: expected two ranks"),
        ("from,to,note\n0,x,a\n1,2,b", "line 2: expected two ranks"),
        ('from,to,note\n0,1,"a\n1,2,b', "check its quotes"),
        ("from,to,target\n0,1,2", "line 1: more than two columns could be the ends"),
        ("0 -1", "expected two ranks"),
        ("# nothing", "has no edges"),
        ("0 1", "disconnected: no path leads from rank 0 to rank 2"),
    ],
)
def test_bad_edge_lists(tmp_path, content, message):
    (tmp_path / "edges.txt").write_text(content)
    with pytest.raises(ValueError, match=message):
        topology.create(tmp_path / "edges.txt", 3)


@pytest.mark.parametrize(
    ("own", "directed", "message"),
    [
        ([[0.5, 0.25], [0.5, 0.75]], False, "not doubly stochastic.*row 0 sums to 0.75.*pushsum"),
        ([[0.5, 0.5], [0.25, 0.75]], True, "not column-stochastic.*column 0"),
        ([[1.5, -0.5], [-0.5, 1.5]], False, "negative"),
        (np.eye(2), False, "disconnected"),
        ([[1, 0], [0, 1]], False, "disconnected"),
        (Topology(2, lambda step: np.eye(2), 2), False, "disconnected"),
        (Topology(2, lambda step: np.ones((2, 2)) * step, 2), False, "not doubly"),
        (np.eye(2)[::-1], False, "without ever averaging"),
        (PATH, False, "2 ranks need 2 × 2"),
        ([[1], []], False, "not symmetric"),
        ([[1], []], True, "no path leads to rank 0 from rank 1"),
        ([[1]], False, "one for each of 2 ranks"),
        (7, False, "cannot make a topology"),
        ([[0.5], [0.5, 0.5]], False, "cannot make a topology"),
    ],
)
def test_bad_graphs(own, directed, message):
    with pytest.raises(ValueError, match=message):
        topology.create(own, 2, directed=directed)


@given(st.lists(st.integers(0, 99), max_size=9))
def test_any_tree_keeps_the_mean_and_converges(choices):
    neighbors = [[] for _ in range(len(choices) + 1)]
    for child, choice in enumerate(choices, start=1):
        neighbors[child].append(choice % child)
        neighbors[choice % child].append(child)
    matrix = topology.create(neighbors, len(neighbors)).matrix()
    np.testing.assert_allclose(np.linalg.matrix_power(matrix, 4096), 1 / len(neighbors))
