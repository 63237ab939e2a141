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
    works += [dist.irecv(buffer, peer, group) for peer, buffer in received.items()]
    for work in works:
        work.wait()
    _split(torch.stack([flat, *received.values()]).mean(0), weights)


def threshold(model, residual, magnitude):
    grads = [parameter.grad for parameter in model.parameters()]
    total = torch.cat([grad.flatten() for grad in grads]) + residual
    chosen = total.abs() > magnitude
    mine = chosen.nonzero().flatten().int(), total[chosen]
    residual.copy_(total.masked_fill(chosen, 0))
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    result = torch.zeros_like(total)
    for indices, values in everyone:
        result.index_add_(0, indices, values, alpha=1 / len(everyone))
    _split(result, grads)


def _mean_of_each(tensors, group):
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat, group=group)
    _split(flat.div_(group.size()), tensors)


def powersgd(model, state, group):
    """`state` has each matrix's residual and query, by name."""
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    matrices = {name: grads[name].flatten(1) + state[name]["residual"] for name in state}
    lefts = {name: matrix @ state[name]["query"] for name, matrix in matrices.items()}
    _mean_of_each([*lefts.values(), *(grads[name] for name in grads if name not in state)], group)
    for name, matrix in matrices.items():
        lefts[name] = torch.linalg.qr(lefts[name]).Q
        state[name]["query"] = matrix.T @ lefts[name]
    _mean_of_each([kept["query"] for kept in state.values()], group)
    for name, matrix in matrices.items():
        approximation = lefts[name] @ state[name]["query"].T
        state[name]["residual"] = matrix - approximation
        grads[name].copy_(approximation.view_as(grads[name]))
