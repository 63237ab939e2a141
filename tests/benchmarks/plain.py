"""The baselines, as one would write them with stock gloo."""

import torch
import torch.distributed as dist


def _split(flat, tensors):
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view_as(tensor))


def packed_all_reduce(model, group):
    grads = [parameter.grad for parameter in model.parameters()]
    flat = torch.cat([grad.flatten() for grad in grads])
    dist.all_reduce(flat, group=group)
    _split(flat.div_(group.size()), grads)


def all_reduce_by_layer(model, group):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, group=group)
        parameter.grad.div_(group.size())


def ring_gossip(model, group):
    weights = [parameter.data for parameter in model.parameters()]
    flat = torch.cat([weight.flatten() for weight in weights])
    neighbours = {(group.rank() + hop) % group.size() for hop in (-1, 1)}
    received = {peer: torch.empty_like(flat) for peer in neighbours}
    works = [dist.isend(flat, peer, group) for peer in neighbours]
    works += [dist.irecv(room, peer, group) for peer, room in received.items()]
    for work in works:
        work.wait()
    _split(torch.stack([flat, *received.values()]).mean(0), weights)
