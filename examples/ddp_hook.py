"""A strategy inside DistributedDataParallel, where it overlaps with the backward pass.

torchrun --standalone --nproc-per-node 2 examples/ddp_hook.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import aggbench
from aggbench.training import attach

aggbench.init()
torch.manual_seed(dist.get_rank())
model = DistributedDataParallel(torch.nn.Linear(20, 8))
attach(model, aggbench.create("powersgd:rank=2"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

for _ in range(300):
    inputs = torch.randn(32, 20)
    loss = (model(inputs) - inputs[:, :8]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    print(f"final loss {loss.item():.6f}")
