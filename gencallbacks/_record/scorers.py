"""The ways to get one score and one loss per example out of a module.

A *score* says how well a model fits an example; higher is better. It is the margin for a classifier, and else minus the
loss.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule

from gencallbacks._errors import SetupError
from gencallbacks._record.capture import Call, LossCapture, run_step
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Batch, Examples
from gencallbacks._train.weights import as_array

LOSS_FN = "`loss_fn(module, batch)`, a function that returns one loss per example"


@dataclass(frozen=True)
class Scores:
    """A batch's scores and losses, one per example. Only a classifier has the last three fields."""

    score: torch.Tensor
    loss: torch.Tensor
    predicted: torch.Tensor | None = None
    label: torch.Tensor | None = None
    logits: torch.Tensor | None = None


class Scorer(ABC):
    """A way to read a score and a loss per example from a module. `selftest.choose_scorer` picks one.

    Attributes:
        loss_name: What the report calls the loss.
        classification: Whether the loss is the 0-1 error, and predictions and labels are read too.
    """

    loss_name: ClassVar[str] = "training loss"
    classification: ClassVar[bool] = False

    @property
    def notes(self) -> list[str]:
        """What the report must say about how the loss was read."""
        return []

    @abstractmethod
    def read(self, host: EvalModule, batch: Batch) -> Scores:
        """The scores of one batch."""

    def batches(self, examples: Examples) -> Iterator[Batch]:
        """The examples, in the batches that `read` needs."""
        return examples.batches()

    def alone(self, examples: Examples, row: int) -> Batch:
        """A batch whose first score is this example's. It holds it twice, since `.squeeze()` breaks a batch of 1."""
        return examples.batch([row, row])

    def score(self, host: EvalModule, batches: Iterable[Batch]) -> dict[str, np.ndarray]:
        """`score` and `loss`, and for classification `predicted` and `label`, over all batches."""
        names = ("score", "loss", "predicted", "label") if self.classification else ("score", "loss")
        parts: dict[str, list[np.ndarray]] = {name: [] for name in names}
        with torch.no_grad():
            for batch in batches:
                scores = self.read(host, batch)
                for name in names:
                    parts[name].append(as_array(getattr(scores, name)))
        return {name: np.concatenate(arrays) for name, arrays in parts.items()}


@dataclass(frozen=True)
class GivenLoss(Scorer):
    """Scores with the user's `loss_fn`."""

    loss_fn: Callable[[LightningModule, Any], Any]
    loss_name = "loss_fn"

    def read(self, host: EvalModule, batch: Batch) -> Scores:
        data = host.feed(batch.data)
        with LossCapture():
            loss = torch.as_tensor(self.loss_fn(host.module, data))
        if loss.numel() != batch.size:
            raise SetupError(
                f"`loss_fn` returned the shape {tuple(loss.shape)} for {batch.size} examples. It must return one "
                'loss per example: use `reduction="none"`, and average over any other dimension.'
            )
        return _from_loss(loss.reshape(-1) if loss.is_floating_point() else loss.reshape(-1).float())


@dataclass(frozen=True)
class Classifier(Scorer):
    """Scores by margin and 0-1 error, from the logits and labels that the step gives to its loss function.

    The margin is the true class's logit minus the highest other one. `index` is the loss's place among the captured
    calls, and `heads` the number of classification losses in the step.
    """

    step: str
    index: int
    heads: int = 1
    loss_name = "0-1 error"
    classification = True

    @property
    def notes(self) -> list[str]:
        note = f"`{self.step}` classifies {self.heads} times. The error is that of the last loss of the largest weight."
        return [note] if self.heads > 1 else []

    def read(self, host: EvalModule, batch: Batch) -> Scores:
        found = _calls(host, self.step, batch, self.index + 1)[self.index].logits_and_labels(batch.size)
        if found is None:
            raise SetupError(f"Some examples have no class label, or `{self.step}` varies by batch. Pass {LOSS_FN}.")
        logits, label = found
        true = F.one_hot(label, logits.shape[1]).bool()
        score = logits[true] - logits.masked_fill(true, -torch.inf).amax(dim=1)
        predicted = logits.argmax(dim=1)
        # A class that is masked out has a logit of minus infinity, which is no divergence.
        score = score.clamp(-1e30, 1e30)
        error = torch.where(score.isnan(), score, (predicted != label).to(score))
        return Scores(score, error, predicted, label, logits)


@dataclass(frozen=True)
class Reductions(Scorer):
    """Scores a step whose loss is a weighted sum of means or sums over examples, by what those reduce.

    `terms` holds each one's place among the captured calls, and its weight.
    """

    step: str
    terms: tuple[tuple[int, float], ...]

    def read(self, host: EvalModule, batch: Batch) -> Scores:
        calls = _calls(host, self.step, batch, self.terms[-1][0] + 1)
        parts = []
        for index, coefficient in self.terms:
            if (values := calls[index].per_example(batch.size)) is None:
                raise SetupError(f"`{self.step}` computes its loss in another way for some batches. Pass {LOSS_FN}.")
            parts.append(coefficient * values)
        return _from_loss(torch.stack(parts).sum(dim=0))


@dataclass(frozen=True)
class OneByOne(Scorer):
    """Scores by running the step once per example, on a batch that holds it twice. It is the slow last resort.

    `share` turns that batch's loss into the example's: 1/2 if the step sums, and else 1.
    """

    step: str
    share: float

    def read(self, host: EvalModule, batch: Batch) -> Scores:
        if batch.size != 1:
            raise SetupError(
                f"This module's loss must be read example by example, which needs an indexed dataset. Pass {LOSS_FN}."
            )
        return _from_loss(self.share * step_loss(host, self.step, batch).reshape(1))

    def batches(self, examples: Examples) -> Iterator[Batch]:
        return (self.alone(examples, row) for row in range(len(examples)))

    def alone(self, examples: Examples, row: int) -> Batch:
        return Batch(super().alone(examples, row).data, 1)


def step_loss(host: EvalModule, step: str, batch: Batch) -> torch.Tensor:
    """The loss that a step returns for a batch. Raises `SetupError` if it returns none."""
    if (loss := run_step(host, step, batch.data, LossCapture())) is None:
        raise SetupError("it returns no loss")
    return loss


def _calls(host: EvalModule, step: str, batch: Batch, count: int) -> list[Call]:
    """The first `count` calls that are captured from a step, which is not run beyond them."""
    capture = LossCapture(stop_after=count)
    run_step(host, step, batch.data, capture)
    if len(capture.calls) < count:
        raise SetupError(f"`{step}` computes its loss in another way for some batches. Pass {LOSS_FN}.")
    return capture.calls


def _from_loss(loss: torch.Tensor) -> Scores:
    return Scores(-loss, loss)
