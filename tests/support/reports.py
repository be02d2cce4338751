"""Small studies for the tests of the displays and the commands."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from gencallbacks.data import ThresholdData
from tests.support.training import around, measure

HOSTILE = ["<script>document.title='x'</script>", "=1+1", "<a href='x'>$\\y$"]
# Overrides for configs/toy.yaml. Trying the other engines, and scoring the whole test set, would take most of the time.
QUICK_TOY = ["--generalization.engine=lightning", "--data.class_path=tests.support.reports.FewTestExamples"]


class FewTestExamples(ThresholdData):
    def test_dataloader(self):
        return DataLoader(Subset(super().test_dataloader().dataset, range(50)), 50)


def pictured(**options):
    """A study on noisy images, whose classes and first layer have hostile names."""
    y = torch.arange(160) % 3
    noise = torch.randn(160, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(noise + 0.3 * y[:, None, None, None], y)
    data.classes = HOSTILE
    module = around(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 3)))
    options = {
        "runs": 8,
        "checkpoints": 4,
        "twins": 2,
        "layers": {"</script><b>": ["net.1"], "=1+1": ["net.3"]},
        **options,
    }
    trainer = {"max_epochs": 8, **options.pop("trainer", {})}
    return measure(module, DataLoader(data, 16, shuffle=True), trainer=trainer, **options)
