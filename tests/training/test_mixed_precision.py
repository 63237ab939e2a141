import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import torch

from aggbench.training import autocast_forward


def test_it_holds_in_another_thread_and_for_replicas_and_copies():
    model, inputs = torch.nn.Linear(2, 2, bias=False), torch.ones(1, 2)
    assert autocast_forward(autocast_forward(model), torch.float16) is model
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.eye(2), None
    with ThreadPoolExecutor() as threads:
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), replica):
            output = threads.submit(each, inputs).result()
            assert output.dtype == torch.float16
    assert output.tolist() == [[1, 1]]
    assert list(model.state_dict()) == ["weight"]
    assert torch.nn.Linear(2, 2)(inputs).dtype == torch.float32


def test_slices_and_lazy_layers():
    sliced = autocast_forward(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()))[:1]
    lazy = autocast_forward(torch.nn.LazyLinear(2))
    assert {each(torch.ones(1, 2)).dtype for each in (sliced, lazy, lazy)} == {torch.bfloat16}
