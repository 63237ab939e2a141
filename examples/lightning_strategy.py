"""A strategy under Lightning, which starts the ranks itself. It needs pip install ".[lightning]".

python examples/lightning_strategy.py diloco:period=4
"""

import sys

import lightning
import torch
from torch.utils.data import DataLoader

from aggbench.integrations.lightning import AggregationStrategy


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(20, 8)

    def training_step(self, inputs):
        return (self.layer(inputs) - inputs[:, :8]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)


lightning.seed_everything(0)
strategy = AggregationStrategy(sys.argv[1] if len(sys.argv) > 1 else "powersgd:rank=4")
trainer = lightning.Trainer(
    strategy=strategy, devices=2, max_epochs=1, logger=False, enable_progress_bar=False
)
module = Regression()
trainer.fit(module, DataLoader(torch.randn(12800, 20), batch_size=32))

if trainer.is_global_zero:
    print(f"final loss {module.training_step(torch.randn(256, 20)):.6f}")
