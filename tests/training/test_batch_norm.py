import copy

import pytest
import torch
from torch import nn

from aggbench.training import precise_bn

SIZES = [[], [5, 1, 9], [2]]


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.BatchNorm3d(2, momentum=0.3), nn.Flatten(3), nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)),
        *(nn.Dropout(), nn.Flatten(2), nn.SyncBatchNorm(3), nn.ReLU(), nn.BatchNorm1d(3)),
    ).double()


def batches(rank):
    generator = torch.Generator().manual_seed(rank)
    return [
        (1e6 + 3 * size + torch.randn(size, 2, 2, 2, 2, generator=generator).double(), "label")
        for size in SIZES[rank]
    ]


@pytest.mark.parametrize("backend", ["shm", "stock"])
@pytest.mark.parametrize("budget", [None, 6])
def test_statistics_are_pooled_over_all_that_each_layer_saw(ranks, backend, budget):
    def work(rank):
        model = network()
        model[3].eval()
        precise_bn(model, iter(batches(rank)), budget)
        assert [m.training for m in model] == [i != 3 for i in range(9)]
        assert (model[0].momentum, model[0].num_batches_tracked) == (0.3, 0)
        return model.state_dict()

    model, seen = network(), {0: [], 3: [], 6: [], 8: []}
    model[4], model[6] = nn.Identity(), nn.BatchNorm1d(3).double()
    for index, inputs in seen.items():
        model[index].register_forward_pre_hook(
            lambda _, x, to=inputs: to.append(x[0].transpose(0, 1).flatten(1))
        )
    for rank in range(3):
        for inputs, _ in batches(rank)[: budget and 1]:
            model(inputs)
    for state in ranks(3, work, backend=backend):
        for index, inputs in seen.items():
            variance, mean = torch.var_mean(torch.cat(inputs, 1), 1)
            assert torch.allclose(state[f"{index}.running_mean"], mean, 1e-7, 1e-7)
            assert torch.allclose(state[f"{index}.running_var"], variance, 1e-7, 0)


def test_an_error_on_one_rank_ends_all_and_changes_nothing(ranks):
    def work(rank):
        model = network()
        before = copy.deepcopy(model.state_dict())
        with pytest.raises((ValueError, RuntimeError), match="5D input"):
            precise_bn(model, [*batches(1), *[torch.ones(3, 2)] * rank])
        return model.training and all(
            map(torch.equal, before.values(), model.state_dict().values())
        )

    assert all(ranks(2, work))


def test_batches_of_one_and_of_none_with_no_group():
    layer = nn.BatchNorm1d(1)
    precise_bn(layer, [{"input": torch.tensor([[value]])} for value in (1.0, 2.0, 6.0)])
    assert (layer.running_mean.item(), layer.running_var.item()) == (3, 7)
    with pytest.raises(ValueError, match="no batches"):
        precise_bn(layer, [])
