"""A model that FSDP2 shards across all ranks, whose gradients travel in 8 bits.

torchrun --standalone --nproc-per-node 2 examples/fsdp_reduce_scatter.py
"""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import aggbench
from aggbench.training import attach

aggbench.init()
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(20, 8, bias=False))
attach(model, "qsgd:bits=8")
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

torch.manual_seed(dist.get_rank())
for _ in range(30):
    inputs = torch.randn(32, 20, device=aggbench.comm.device())
    loss = (model(inputs) - inputs[:, :8]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    print(f"final loss {loss.item():.3g}")
