"""Comparisons of weights."""

from torch.testing import assert_close

from aggbench import comm

DILOCO = "diloco:period=5"  # It exchanges in steps 1 and 6, so the ranks differ in 4 and 8.


def assert_same(weights, expected):
    assert_close(weights, expected, rtol=0, atol=0)


def assert_near(weights, expected):
    names = [name for name in expected if name in weights]
    assert len(names) >= len(expected) - 1  # A file has a tied weight under one name.
    assert_close({n: weights[n] for n in names}, {n: expected[n] for n in names}, rtol=0, atol=2e-5)


def assert_alike_on_all_ranks(weights):
    assert_same(weights, {name: comm.broadcast(value) for name, value in weights.items()})
