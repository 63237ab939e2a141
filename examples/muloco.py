"""MuLoCo: Muon for the hidden matrices and AdamW for the rest, under one DiLoCo in two bits.

torchrun --standalone --nproc-per-node 2 examples/muloco.py
"""

import torch
import torch.distributed as dist
from torch import nn

import aggbench

STEPS = 301  # One more than a multiple of the period, so that the ranks end with an exchange.

aggbench.init()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(20, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))
others = [parameter for parameter in model.parameters() if parameter is not model[2].weight]
optimizers = [torch.optim.Muon([model[2].weight], lr=0.02), torch.optim.AdamW(others, lr=0.01)]
schedules = [torch.optim.lr_scheduler.LinearLR(each, 1, 0, STEPS) for each in optimizers]
strategy = aggbench.create("diloco:period=10,outer_momentum=0.5,inner=(codebook:decay=0.9)")
aggregate = strategy.agg_model()

torch.manual_seed(dist.get_rank())
for _ in range(STEPS):
    inputs = torch.randn(64, 20)
    loss = (model(inputs) - inputs[:, :8]).square().mean()
    model.zero_grad()
    loss.backward()
    for optimizer, schedule in zip(optimizers, schedules, strict=True):
        optimizer.step()
        schedule.step()
    aggregate(model)  # Once a step, after both optimizers.

if dist.get_rank() == 0:
    print(f"final loss {loss.item():.6f}")
