"""One small training run, written for each framework as its users write it.

It has two epochs of four steps, each of two clipped batches, and evaluates and saves after each.
"""

import os
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import accelerate
import lightning
import peft
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from aggbench import comm, integrations
from aggbench.backend import meter

EPOCHS, STEPS, ACCUMULATED, BATCH, CLIP = 2, 4, 2, 2, 0.5


def data(count, seed=0):
    rows = torch.randint(64, (count, 8), generator=torch.Generator().manual_seed(seed))
    # No loss takes the first label, but with LoRA, Trainer would count it.
    labels = rows.index_fill(1, torch.tensor(0), -100)
    return [{"input_ids": row, "labels": own} for row, own in zip(rows, labels, strict=True)]


def training_data():
    return data(STEPS * ACCUMULATED * BATCH * comm.world_size())


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


def snapshot(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


@dataclass
class Run:
    """The settings of a run, and then what this rank saw in it. No spec is the stock framework."""

    folder: Path
    spec: object = None
    options: dict = field(default_factory=dict)
    resume: Path | None = None
    dropout: float = 0.0
    bf16: bool = False
    lora: bool = False
    validates: bool = True

    def make_model(self):
        torch.manual_seed(0)
        dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], self.dropout)
        sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 32, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, **dropout, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config)
        if self.lora:
            lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
            return peft.get_peft_model(model, lora)
        model.register_buffer("tokens_seen", torch.zeros(()))  # Like batch norm's statistics.
        return model

    def __call__(self, framework):
        self.model = self.make_model()
        self.batches, self.evaluated, self.dtypes, self.sent = [], [], set(), []
        inner = self.model.get_base_model() if self.lora else self.model
        inner.transformer.wte.register_forward_pre_hook(self._note_batch)
        inner.lm_head.register_forward_hook(lambda _, __, out: self.dtypes.add(out.dtype))
        torch.manual_seed(1 + comm.rank())
        with meter.recording() as self._meter:
            FRAMEWORKS[framework](self)
        comm.barrier()
        self.weights = snapshot(self.model)
        return self

    def _note_batch(self, embedding, inputs):
        if not embedding.training:
            self.evaluated.append(snapshot(self.model))
            return
        self.batches.append(inputs[0].clone())
        self.sent.append(self._meter.payload_bytes)
        if not self.lora:
            self.model.tokens_seen += inputs[0].sum()

    def bytes_in_step(self, step):
        """From the start of a step, counted from 1, to that of the next."""
        return self.sent[step * ACCUMULATED] - self.sent[(step - 1) * ACCUMULATED]

    def checkpoint(self, step):
        return next(path for path in self.folder.glob(f"*{step}*") if path.suffix != ".pt")

    def saved_weights(self, step):
        path = self.checkpoint(step)
        if path.is_file():
            return {k.removeprefix("model."): v for k, v in torch.load(path)["state_dict"].items()}
        return load_file(path / "model.safetensors")


def make_trainer(run, **more):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    settings = {
        "num_train_epochs": EPOCHS,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATED,
        "max_grad_norm": CLIP,
        "lr_scheduler_type": "constant",
        "eval_strategy": "epoch" if run.validates else "no",
        "save_strategy": "epoch",
        "label_names": ["labels"],
        "bf16": run.bf16,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return transformers.Trainer(
        run.model,
        transformers.TrainingArguments(str(run.folder), **settings | more),
        train_dataset=training_data(),
        eval_dataset=data(comm.world_size(), seed=1),
        optimizers=(adam(run.model), None),
    )


def under_trainer(run):
    trainer = make_trainer(run)
    if run.spec is not None:
        integrations.transformers.attach(trainer, run.spec, **run.options)
    trainer.train(resume_from_checkpoint=run.resume and str(run.resume))


def make_accelerator(**options):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return accelerate.Accelerator(**{"cpu": True} | options)


def under_accelerate(run):
    precision = "bf16" if run.bf16 else "no"
    accelerator = make_accelerator(
        gradient_accumulation_steps=ACCUMULATED, mixed_precision=precision
    )
    if run.spec is None:
        model, optimizer = accelerator.prepare(run.model, adam(run.model))
        averaged = nullcontext
    else:
        model, optimizer = integrations.accelerate.prepare(
            accelerator, run.model, adam(run.model), run.spec, **run.options
        )
        averaged = integrations.accelerate.averaged_weights
    loader = accelerator.prepare(DataLoader(training_data(), BATCH))
    if run.resume:
        accelerator.load_state(run.resume)
    for epoch in range(bool(run.resume), EPOCHS):
        model.train()
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
        with averaged(model), torch.no_grad():
            if run.validates:
                model.eval()(input_ids=data(1)[0]["input_ids"][None])
            accelerator.save_state(run.folder / f"step-{(epoch + 1) * STEPS}")
            final = snapshot(run.model)
    run.model.load_state_dict(final)


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("loss", self.model(**batch).loss, sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        return adam(self.model)


def make_lightning(run, **more):
    strategy = "ddp"
    if run.spec is not None:
        strategy = integrations.lightning.AggregationStrategy(run.spec, **run.options)
    settings = {
        "max_epochs": EPOCHS,
        "accumulate_grad_batches": ACCUMULATED,
        "gradient_clip_val": CLIP,
        "precision": "bf16-mixed" if run.bf16 else 32,
        "callbacks": ModelCheckpoint(run.folder, "{step}", save_top_k=-1),
        "limit_val_batches": int(run.validates),
        "num_sanity_val_steps": 0,
        "default_root_dir": run.folder,
        **dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False),
    }
    devices = comm.world_size()
    return lightning.Trainer(
        accelerator="cpu", devices=devices, strategy=strategy, **settings | more
    )


def fit(trainer, module, resume=None):
    loaders = DataLoader(training_data(), BATCH, shuffle=True), DataLoader(data(6, seed=1))
    with mock.patch.dict(os.environ):  # Lightning ends by deleting WORLD_SIZE.
        trainer.fit(module, *loaders, ckpt_path=resume)


def under_lightning(run):
    fit(make_lightning(run), Module(run.model), run.resume)


FRAMEWORKS = {
    "transformers": under_trainer,
    "accelerate": under_accelerate,
    "lightning": under_lightning,
}
