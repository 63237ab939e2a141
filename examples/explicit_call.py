"""A strategy that the loop calls after each backward pass.

torchrun --standalone --nproc-per-node 2 examples/explicit_call.py
"""

import torch
import torch.distributed as dist

import aggbench

aggbench.init()
torch.manual_seed(dist.get_rank())
model = torch.nn.Linear(20, 8)
aggbench.create("allreduce").agg_model()(model)  # All ranks start from the same weights.
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
aggregate = aggbench.create("topk:ratio=0.1").agg_grad()

for _ in range(300):
    inputs = torch.randn(32, 20)
    loss = (model(inputs) - inputs[:, :8]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    aggregate(model)
    optimizer.step()

if dist.get_rank() == 0:
    print(f"final loss {loss.item():.6f}")
