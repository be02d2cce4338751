"""MNIST with some of its labels flipped: is their count right, and does suspects.csv rank them as well as cleanlab?

cleanlab gets the 5-fold predictions of the same learner. It is no dependency: `pip install cleanlab` first. The last
cell is a null, a weak learner on CIFAR-10 whose labels are left as they are.
"""

import contextlib
import io
from functools import partial
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedKFold
from torch.utils.data import DataLoader, TensorDataset

from experiments.learners import QUIET
from experiments.tables import Row, markdown, read_csv
from gencallbacks import GeneralizationCallback
from gencallbacks.data import Images
from gencallbacks.models import CNN, MLP

CELLS = [
    *({"dataset": "mnist", "flipped": share} for share in (0.0, 0.05, 0.2)),
    {"dataset": "cifar10", "flipped": 0.0},
]
_SIZE, _EPOCHS, _BATCH, _CLASSES, _FOLDS = 4000, 20, 64, 10, 5


def measure(data: Path, folder: Path, dataset: str, flipped: float, runs: int = 8, seed: int = 0) -> list[Row]:
    images, labels, wrong = with_flips(data, dataset, flipped, seed)
    row = {"dataset": dataset, "flipped": flipped, "wrong": int(wrong.sum())}
    row.update(ours(dataset, images, labels, wrong, folder, runs, seed))
    return [{**row, **(_cleanlab(dataset, images, labels, wrong, seed) if dataset == "mnist" else {})}]


def ours(
    dataset: str, images: torch.Tensor, labels: torch.Tensor, wrong: np.ndarray, folder: Path, runs: int, seed: int
) -> Row:
    """A study's count, and the average precision of its suspects.csv. Examples that are not in it tie for last."""
    study = GeneralizationCallback(
        runs=runs, twins=0, checkpoints=0, probe_pairs=50, match="epochs", seed=seed, out=folder
    )
    with contextlib.redirect_stdout(io.StringIO()):
        _trained(dataset, images, labels, seed, study)
    count, listed = study.report.wrong_labels, [row["index"] for row in read_csv(folder / "suspects.csv")]
    suspicion = np.zeros(len(labels))
    suspicion[listed] = np.arange(len(listed), 0, -1)
    found = {"count": count.value, "low": count.low, "high": count.high, "status": count.status}
    return {"heldout_error": study.report.heldout_loss.value, **found, "precision": _precision(wrong, suspicion)}


def summarise(rows: list[Row]) -> None:
    markdown(list(rows[0]), (["" if value is None else value for value in row.values()] for row in rows))


def _cleanlab(dataset: str, images: torch.Tensor, labels: torch.Tensor, wrong: np.ndarray, seed: int) -> Row:
    """cleanlab's count, and the average precision of its default score and of its margin."""
    from cleanlab.count import num_label_issues
    from cleanlab.rank import get_label_quality_scores

    predicted = np.zeros((len(labels), _CLASSES))
    for seen, held in StratifiedKFold(_FOLDS, shuffle=True, random_state=seed).split(labels, labels):
        model = _trained(dataset, images[seen], labels[seen], seed)
        with torch.no_grad():
            predicted[held] = model.eval()(images[held]).double().softmax(dim=1).numpy()
    quality = partial(get_label_quality_scores, labels.numpy(), predicted)
    return {
        "cleanlab_count": int(num_label_issues(labels.numpy(), predicted)),
        "cleanlab_precision": _precision(wrong, -quality(method="self_confidence")),
        "cleanlab_margin_precision": _precision(wrong, -quality(method="normalized_margin")),
    }


def with_flips(data: Path, dataset: str, share: float, seed: int) -> tuple[torch.Tensor, torch.Tensor, np.ndarray]:
    """The images, their labels with exactly this share moved to another class at random, and which those are."""
    jpeg = dataset == "cifar10" and (data / "cifar10-jpeg").is_dir()
    source = Images(
        "folder" if jpeg else dataset, str(data / "cifar10-jpeg" if jpeg else data), _SIZE, test_size=2, seed=seed
    )
    source.setup("fit")
    images, labels = source.train_dataloader().dataset.tensors
    rng = np.random.default_rng(seed)
    wrong = rng.permutation(_SIZE) < round(share * _SIZE)
    return images, (labels + torch.from_numpy(wrong * rng.integers(1, _CLASSES, _SIZE))) % _CLASSES, wrong


def _trained(dataset: str, images: torch.Tensor, labels: torch.Tensor, seed: int, *callbacks: pl.Callback) -> MLP | CNN:
    torch.manual_seed(seed)
    model, loader = (
        MLP() if dataset == "mnist" else CNN(),
        DataLoader(TensorDataset(images, labels), _BATCH, shuffle=True),
    )
    pl.Trainer(max_epochs=_EPOCHS, callbacks=list(callbacks), **QUIET).fit(model, loader)
    return model


def _precision(wrong: np.ndarray, suspicion: np.ndarray) -> float | None:
    return float(average_precision_score(wrong, suspicion)) if wrong.any() else None
