"""A strategy under Transformers' Trainer. It needs pip install ".[transformers]".

torchrun --standalone --nproc-per-node 2 examples/hf_trainer.py diloco:period=4
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from aggbench.integrations.transformers import attach

set_seed(0)
rows = (torch.arange(8) + torch.randint(32, (640, 1))) % 32  # The model learns to count.
data = [{"input_ids": row, "labels": row} for row in rows]
config = GPT2Config(vocab_size=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
arguments = TrainingArguments(
    "checkpoints", learning_rate=0.01, use_cpu=not torch.cuda.is_available(), disable_tqdm=True
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data[:32])

attach(trainer, sys.argv[1] if len(sys.argv) > 1 else "powersgd:rank=4")
trainer.train()

loss = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"final loss {loss:.6f}")
