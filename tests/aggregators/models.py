"""Small models with seeded values that any rank can work out for any other."""

import torch
import torch.distributed as dist
from torch import nn

SHAPES = {"matrix": (30, 20), "bias": (30,), "filters": (8, 3, 3, 3), "gain": ()}
LAYOUTS = {"packed": {}, "layer": {"by_layer": True}, "bucketed": {"bucket_mb": 0.0025}}


def make(shapes=SHAPES, dtype=torch.float32):
    model = nn.Module()
    for name, shape in shapes.items():
        model.register_parameter(name, nn.Parameter(torch.zeros(shape, dtype=dtype)))
    return model


def noise(model, rank, step=0):
    """One flat float64 value for each element, which the model's dtypes hold exactly."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    drawn = [torch.randn(p.numel(), generator=generator).to(p.dtype) for p in model.parameters()]
    return torch.cat([part.double() for part in drawn])


def stacked(model, step=0):
    return torch.stack([noise(model, rank, step) for rank in range(dist.get_world_size())])


def put(model, flat, target="grads"):
    parameters = list(model.parameters())
    for p, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        if target == "grads":
            p.grad = torch.empty_like(p).copy_(part.view(p.shape))
        else:
            p.data.copy_(part.view(p.shape))


def get(model, target="grads"):
    tensors = [p.grad if target == "grads" else p.data for p in model.parameters()]
    return torch.cat([tensor.double().flatten() for tensor in tensors])


def step(strategy, model, flat, layout="packed", target="grads", op="avg", denom=None):
    """Put in values, aggregate once, and read the result."""
    put(model, flat, target)
    bind = strategy.agg_grad if target == "grads" else strategy.agg_model
    bind(**LAYOUTS[layout])(model, op, denom)
    return get(model, target)


def kept(strategy, model, key="residual"):
    """A piece of the strategy's state, flat, as its `state_dict` has it."""
    saved = strategy.state_dict()["grads"]["parameters"]
    return torch.cat([saved[name][key].double().flatten() for name, _ in model.named_parameters()])


def near(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours.double(), theirs.double(), atol=tolerance, rtol=tolerance)
