"""A strategy in a loop that is written with Accelerate. It needs pip install ".[accelerate]".

torchrun --standalone --nproc-per-node 2 examples/accelerate_loop.py diloco:period=4
"""

import sys

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from aggbench.integrations.accelerate import averaged_weights, prepare

torch.manual_seed(0)
accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
data, model = torch.randn(12800, 20), torch.nn.Linear(20, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

spec = sys.argv[1] if len(sys.argv) > 1 else "powersgd:rank=4"
model, optimizer = prepare(accelerator, model, optimizer, spec)

for inputs in accelerator.prepare(DataLoader(data, batch_size=16)):
    with accelerator.accumulate(model):
        accelerator.backward((model(inputs) - inputs[:, :8]).square().mean())
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
accelerator.save_state("checkpoints")

with averaged_weights(model), torch.no_grad():
    inputs = torch.randn(256, 20, device=accelerator.device)
    accelerator.print(f"final loss {(model(inputs) - inputs[:, :8]).square().mean():.6f}")
accelerator.end_training()
