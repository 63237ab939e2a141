"""Record a training loop under DDP, with a strategy or without one.

torchrun --standalone --nproc-per-node 2 examples/recording.py stock.json
torchrun --standalone --nproc-per-node 2 examples/recording.py powersgd.json powersgd:rank=4
aggbench compare stock.json powersgd.json
"""

import sys

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import aggbench
from aggbench.training import attach, record

path, *spec = sys.argv[1:] or ["recording.json"]
aggbench.init(link="1gbit")  # Emulated, since the ranks of this example share a machine.
torch.manual_seed(aggbench.comm.rank())
model = DistributedDataParallel(nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 8)))
if spec:
    attach(model, *spec)
optimizer = torch.optim.AdamW(model.parameters())
recorder = record(path, model, optimizer, log=print)

for _ in range(100):
    inputs = torch.randn(128, 256)
    loss = (model(inputs) - inputs[:, :8]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    recorder.add_loss(loss)
