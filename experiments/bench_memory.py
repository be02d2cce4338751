"""The peak memory of a fit with the callback, beside that of the same fit alone."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from experiments.timing import Rows, fresh, seconds_to_fit
from gencallbacks import GeneralizationCallback
from gencallbacks.models import MLP, Pretrained, _Classifier

_BATCH, _WORDS = 32, 5000


class Encoder(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        name = "sentence-transformers/all-MiniLM-L6-v2"
        self.model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=10).train()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens).logits


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(_WORDS, 128), nn.Linear(256, 10)
        self.lstm = nn.LSTM(128, 256, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.words(tokens))[0].mean(dim=1))


def _tokens(size: int) -> torch.Tensor:
    return torch.randint(1, _WORDS, (size, 32))


# Each network, and its inputs. Memory does not depend on their values, so they are random.
NETWORKS: dict[str, tuple[Callable[[], Any], Callable[[int], torch.Tensor]]] = {
    "ResNet-18": (Pretrained, lambda size: torch.randn(size, 3, 32, 32)),
    "MiniLM": (lambda: _Classifier(Encoder(), 1e-4), _tokens),
    "LSTM": (lambda: _Classifier(Recurrent(), 1e-3), _tokens),
    "MLP of 50M weights": (lambda: MLP(2048, [2048] * 12), lambda size: torch.randn(size, 2048)),
}


def megabytes_in_use() -> float:
    """Of this process and its children. A page that several share counts once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


def peak(network: str, out: Path, runs: int | None) -> float:
    """The most megabytes during a short fit, with no callback if `runs` is None."""
    build, inputs = NETWORKS[network]
    train, heldout = (DataLoader(TensorDataset(inputs(128), torch.randint(10, (128,))), _BATCH, True) for _ in range(2))
    options = {"out": out, "test_loader": heldout, "strict": True, "twins": 0}
    callbacks = [] if runs is None else [GeneralizationCallback(runs, **options)]
    samples, ended = [], threading.Event()

    def watch() -> None:
        while not ended.wait(0.2):
            samples.append(megabytes_in_use())

    threading.Thread(target=watch, daemon=True).start()
    seconds_to_fit(build, train, callbacks=callbacks, max_epochs=2)
    ended.set()
    assert not (out / "errors.log").exists(), (out / "errors.log").read_text()
    return max(samples)


def memory(data: Path, scratch: Path) -> Rows:
    for network in NETWORKS:
        alone, own, study = (fresh(peak, network, scratch / f"{network}-{runs}", runs) for runs in (None, 0, 4))
        added = f"{own / alone:.2f} times that with `runs=0`, and {study / alone:.2f} times with a study"
        yield f"{network}: peak memory", f"{alone:.0f} MB for the fit alone; {added}"
