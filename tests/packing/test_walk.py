import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from aggbench.packing import walk


def assert_as_torch(model):
    names, members = walk.parameters_of(model)
    expected = dict(model.named_parameters())
    assert (names, [*map(id, members)]) == (list(expected), [*map(id, expected.values())])


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans(), st.integers(0, 5)), max_size=20))
def test_any_graph_with_sharing_cycles_and_gaps(edges):
    modules = [*(nn.Module() for _ in range(5)), None]
    parameters = [*(nn.Parameter(torch.ones(1)) for _ in range(5)), None]
    for index, (owner, is_module, member) in enumerate(edges):
        if is_module:
            modules[owner].add_module(f"m{index}", modules[member])
        else:
            modules[owner].register_parameter(f"p{index}", parameters[member])
    assert_as_torch(modules[0])


@pytest.mark.parametrize("way", ["named_parameters", "named_modules"])
def test_a_model_that_lists_itself_in_its_own_way(way):
    shy = type("Shy", (nn.Linear,), {way: lambda *_, **__: iter([])})(2, 2)
    assert_as_torch(shy)
    assert_as_torch(nn.Sequential(nn.Linear(1, 1), shy))


def test_scripted_and_parametrized_models():
    model = nn.Sequential(nn.Linear(1, 1), nn.Sequential(nn.Linear(2, 2)))
    with warnings.catch_warnings(action="ignore"):
        assert_as_torch(torch.jit.script(model))
    nn.utils.parametrizations.weight_norm(model[0])
    assert_as_torch(model)
