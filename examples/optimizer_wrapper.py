"""A strategy inside the optimizer, which suits those for weights as well as for gradients.

torchrun --standalone --nproc-per-node 2 examples/optimizer_wrapper.py
"""

import torch
import torch.distributed as dist

import aggbench
from aggbench.training import AggregatingOptimizer

aggbench.init()
torch.manual_seed(dist.get_rank())
model = torch.nn.Linear(20, 8)
sgd = torch.optim.SGD(model.parameters(), lr=0.2)
optimizer = AggregatingOptimizer(sgd, model, aggbench.create("localsgd:period=4,inner=qsgd"))

for _ in range(300):
    inputs = torch.randn(32, 20)
    loss = (model(inputs) - inputs[:, :8]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    print(f"final loss {loss.item():.6f}")
