"""A run's batches replayed in a plain loop, with the algorithms written out."""

import torch
import torch.distributed as dist

from tests.slow.integrations.runs import ACCUMULATED, CLIP, adam, snapshot


def mean(tensor, group=None):
    dist.all_reduce(total := tensor.detach().clone(), group=group)
    return total / dist.get_world_size(group)


def replay(run, before_clipping=None, after_step=None):
    """The ranks' mean weights after each step, from 0. Both functions take the trained ones."""
    model = run.make_model()
    optimizer, trained = adam(model), [p for p in model.parameters() if p.requires_grad]
    means = [snapshot(model)]
    for count, batch in enumerate(run.batches, 1):
        (model(input_ids=batch, labels=batch).loss / ACCUMULATED).backward()
        if count % ACCUMULATED == 0:
            if before_clipping:
                before_clipping(trained)
            assert torch.nn.utils.clip_grad_norm_(trained, CLIP) > CLIP or run.lora
            optimizer.step()
            optimizer.zero_grad()
            if after_step:
                after_step(trained)
            means.append({name: mean(p) for name, p in model.named_parameters()})
    return means


def topk(ratio):
    residual = 0

    def compress(trained):
        nonlocal residual
        residual = residual + torch.cat([p.grad.flatten() for p in trained])
        largest = residual.abs().topk(round(ratio * len(residual))).indices
        sent = torch.zeros_like(residual).index_copy(0, largest, residual[largest])
        residual = residual - sent
        for p, part in zip(trained, mean(sent).split([p.numel() for p in trained]), strict=True):
            p.grad.copy_(part.view_as(p))

    return compress


def diloco(period, outer_lr=0.7, momentum=0.9):
    calls, anchor, velocity = 0, None, 0

    def exchange(trained):
        nonlocal calls, anchor, velocity
        if calls % period == 0:
            weights = mean(torch.nn.utils.parameters_to_vector(trained))
            if anchor is None:
                anchor = weights
            else:
                velocity = momentum * velocity + (change := anchor - weights)
                anchor = anchor - outer_lr * (change + momentum * velocity)
            torch.nn.utils.vector_to_parameters(anchor.clone(), trained)
        calls += 1

    return exchange
