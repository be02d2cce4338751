"""`gencallbacks demo`: an ordinary training with the callback added."""

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split

from gencallbacks._callbacks.generalization import GeneralizationCallback
from gencallbacks._compat.namespaces import lightning_silenced, local_environment
from gencallbacks._show.progress import say
from gencallbacks._validation import local_path
from gencallbacks.models import MLP


def demo(out: str | None) -> None:
    folder = None if out is None else local_path("--out", out)
    say("Training a small network on 1000 of scikit-learn's 8x8 digits.")
    with lightning_silenced():
        pl.seed_everything(0)
        images, labels = load_digits(return_X_y=True)
        digits = TensorDataset(torch.tensor(images / 8 - 1, dtype=torch.float32), torch.tensor(labels))
        train, test = random_split(digits, [1000, len(digits) - 1000])
        callback = GeneralizationCallback(out=folder, test_loader=DataLoader(test, batch_size=256), strict=True)
        trainer = pl.Trainer(
            max_epochs=20,
            accelerator="cpu",
            callbacks=[callback],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            plugins=[local_environment(pl)],
        )
        trainer.fit(MLP(inputs=64, widths=(64, 64), lr=5e-3), DataLoader(train, batch_size=64, shuffle=True))
