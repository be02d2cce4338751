"""The peak memory of a fit with the callback, beside that of the same fit alone."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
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


@dataclass
class Peak:
    """The most megabytes that this process and its children have had `together`, and that one `worker` has.

    In the first, a page that several share counts once. In the second it counts in full.
    """

    together: float = 0
    worker: float = 0

    def sample(self) -> None:
        sizes = []
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.Error):
                sizes.append(process.memory_full_info())
        self.together = max(self.together, sum(each.pss for each in sizes) / 1e6)
        self.worker = max([self.worker, *(each.rss / 1e6 for each in sizes[1:])])


@contextmanager
def watching_memory() -> Iterator[Peak]:
    found, ended = Peak(), threading.Event()

    def watch() -> None:
        while not ended.wait(0.3):
            found.sample()

    threading.Thread(target=watch, daemon=True).start()
    yield found
    ended.set()


def peak(network: str, out: Path, runs: int | None) -> tuple[Peak, float]:
    """The memory and the seconds of a short fit, with no callback if `runs` is None."""
    build, inputs = NETWORKS[network]
    train, heldout = (DataLoader(TensorDataset(inputs(128), torch.randint(10, (128,))), _BATCH, True) for _ in range(2))
    options = {"out": out, "test_loader": heldout, "strict": True}
    callbacks = [] if runs is None else [GeneralizationCallback(runs, **options)]
    with watching_memory() as found:
        seconds = seconds_to_fit(build, train, callbacks=callbacks, max_epochs=2)
    assert not (out / "errors.log").exists(), (out / "errors.log").read_text()
    return found, seconds


def memory(data: Path, scratch: Path, networks: Iterable[str] = NETWORKS) -> Rows:
    for network in networks:
        alone, own, study = (fresh(peak, network, scratch / f"{network}-{runs}", runs) for runs in (None, 0, 4))
        fit = alone[0].together
        yield (
            f"{network}: {fit:.0f} MB and {alone[1]:.0f} s for the fit alone",
            f"{own[0].together / fit:.1f} times that memory with `runs=0`; with 4 runs {study[0].together / fit:.1f} "
            f"times in all and {study[0].worker / fit:.1f} in the largest worker, in {study[1]:.0f} s",
        )
