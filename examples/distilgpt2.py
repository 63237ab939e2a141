"""Fine-tune distilgpt2 with Trainer on an emulated link, and print the time and the loss.

torchrun --standalone --nproc-per-node 2 examples/distilgpt2.py stock powersgd:rank=4

Each argument is a spec, or `stock` for Trainer as it is. The text is the source of Python's
standard library, and the model is downloaded. It needs pip install ".[transformers]".
"""

import argparse
import sysconfig
import tempfile
import time
from pathlib import Path

import torch
import transformers

import aggbench
from aggbench.integrations.transformers import attach

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("specs", nargs="+")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--link", default="1gbit")
parser.add_argument("--steps", type=int, default=17)
options = parser.parse_args()

aggbench.init(link=options.link)  # Trainer takes the process group that it finds.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
text = "".join(source.read_text("utf-8")[2000:4000] for source in sources)
tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(options.model)(text).input_ids)
rows = tokens.unfold(0, 64, 64)
rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
data = [{"input_ids": row, "labels": row} for row in rows]


class Stopwatch(transformers.TrainerCallback):
    """From the first step to the end, so without DDP's broadcast of the initial weights."""

    def on_epoch_begin(self, *_, **__):
        self.start = getattr(self, "start", time.perf_counter())


def make_trainer(folder):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=2e-4,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    trainer = transformers.Trainer(model, arguments, None, data[32:], data[:32])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def fine_tune(trainer, spec):
    trainer.add_callback(stopwatch := Stopwatch())
    if spec != "stock":
        attach(trainer, spec)
    trainer.train()
    return time.perf_counter() - stopwatch.start, trainer.evaluate()["eval_loss"]


with tempfile.TemporaryDirectory() as folder:
    # With a trainer of its own, since a stock one that has evaluated trains without DDP.
    before = make_trainer(folder).evaluate()["eval_loss"]
    for spec in options.specs:
        seconds, after = fine_tune(make_trainer(folder), spec)
        if aggbench.comm.rank() == 0:
            print(
                f"{spec}: {options.steps} steps in {seconds:.1f} s on an emulated {options.link} "
                f"link, held-out loss {before:.3f} to {after:.3f}",
                flush=True,
            )
