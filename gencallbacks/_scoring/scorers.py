"""The ways to get one score and one loss per example out of a module.

A *score* says how well a model fits an example; higher is better. It is the margin for a classifier, and else minus the
loss.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import torch
from pytorch_lightning import LightningModule

from gencallbacks._errors import SetupError, log
from gencallbacks._examples.alignment import aligned
from gencallbacks._examples.examples import Batch, Examples, in_order
from gencallbacks._scoring.capture import LossCapture
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.predictions import PredictionSource
from gencallbacks._scoring.steps import LOSS_FN, Step
from gencallbacks._state.memory import failure_ignored, free_device_memory, is_out_of_memory
from gencallbacks._state.weights import as_array
from gencallbacks._store.pool_arrays import MOST_PREDICTED

# A class that is masked out has a logit of minus infinity, which is no divergence.
_MOST_MARGIN = 1e30
SUMMED = "Your step sums its loss over the batch. The figures are per example: that sum, divided by the batch's size."
_POOLED = (
    "Your step's loss is pooled over the batch, as Dice or a mean over all tokens is, so it is no mean over examples. "
    "Each example is scored by the loss that it has in a batch of its own, and their mean differs from what you log."
)
_ADJUSTED = (
    "The logits in your training loss predict other classes than `forward` does, as with a margin or a prior, and the "
    "errors are theirs. For those of `forward`, compute a plain loss in `validation_step`, or pass `loss_fn`."
)
_PADDED = (
    "An example's loss changes with the padding of its batch. All runs are scored on the same batches, no larger than "
    "yours, so your own logged losses may differ a little. Masking the padding removes this."
)
_RANDOM = "Your loss draws random numbers, so each example is scored on one fixed draw, the same in every run."


@dataclass(frozen=True)
class Scores:
    """A batch's scores and losses, one per example.

    `labelled` is False for an example that the loss ignores, whose score and loss are then 0. Only a classifier has
    `predicted`, `label` and `logits`. Any other model has the `capture` of its step.
    """

    score: torch.Tensor
    loss: torch.Tensor
    labelled: torch.Tensor
    predicted: torch.Tensor | None = None
    label: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    capture: LossCapture | None = None

    @classmethod
    def of_loss(cls, loss: torch.Tensor, capture: LossCapture | None = None) -> "Scores":
        return cls(-loss, loss, torch.ones_like(loss, dtype=torch.bool), capture=capture)

    @property
    def log_odds(self) -> torch.Tensor:
        """A smooth score: for a classifier the true logit minus the logsumexp of the others, and else the score."""
        if self.logits is None or self.label is None:
            return self.score
        logits, true = self.logits.clamp(-_MOST_MARGIN, _MOST_MARGIN), self.label.clamp(min=0)[:, None]
        return (logits.gather(1, true)[:, 0] - logits.scatter(1, true, -torch.inf).logsumexp(dim=1)) * self.labelled

    @property
    def probabilities(self) -> torch.Tensor:
        assert self.logits is not None
        return self.logits.float().softmax(dim=1)

    @property
    def lead(self) -> torch.Tensor:
        """A classifier's highest logit minus its second: how sure it is, whatever the label."""
        assert self.logits is not None
        top = self.logits.topk(min(2, self.logits.shape[1]), dim=1).values
        return (top[:, 0] - top[:, -1]).clamp(max=_MOST_MARGIN)


@dataclass(frozen=True)
class Scorer(ABC):
    """A way to read a score and a loss per example from a module. `choose.choose_scorer` picks one.

    Attributes:
        padded: Whether scores depend on how their batch is padded, so that batches must be no larger than in training.
        random: Whether the loss draws random numbers. Each batch then has one fixed draw.
        compared: Where a model that is no classifier has its predictions, if it has any that can be read.
        classes: A classifier's number of classes.
        loss_name: What the report calls the loss.
        classification: Whether the loss is the 0-1 error, and predictions and labels are read too.
    """

    padded: bool = field(default=False, kw_only=True)
    random: bool = field(default=False, kw_only=True)
    compared: PredictionSource | None = field(default=None, kw_only=True)
    classes: int = field(default=0, kw_only=True)
    loss_name: ClassVar[str] = "training loss"
    classification: ClassVar[bool] = False

    @abstractmethod
    def read(self, evaluator: EvalModule, batch: Batch) -> Scores:
        """The scores of one batch."""

    @property
    def numbers(self) -> list[str]:
        """The attributes of its `Scores` that are one number for each example."""
        of_classes = ["predicted", "label", "lead", "log_odds"] if self.classification else []
        return ["score", "loss", "labelled", *of_classes]

    def with_predictions(self, rows: int) -> list[str]:
        """Its `numbers`, and the names of its predictions unless those of so many rows are too many to store."""
        width = self.classes if self.compared is None else self.compared.width
        if not 0 < rows * width <= MOST_PREDICTED:
            return self.numbers
        return [*self.numbers, *(["probabilities"] if self.classification else ["predictions", "targets"])]

    def step_size(self, batch: Batch) -> int:
        """The number of examples that the step gets for this batch."""
        return batch.size

    def fitted(self, evaluator: EvalModule, examples: Examples) -> "Scorer":
        """The scorer for the model that the evaluator holds now, whose step may weigh its terms in another way."""
        return self

    def notes(self, evaluator: EvalModule, examples: Examples) -> list[str]:
        """What the report must say about how this model's loss is read."""
        return [note for note, applies in ((_PADDED, self.padded), (_RANDOM, self.random)) if applies]

    def batches(self, evaluator: EvalModule, examples: Examples) -> Iterator[Batch]:
        """The examples, in batches for which `read` gives each score in its example's place."""
        size = examples.step_size if self.padded else examples.batch_size
        layout = aligned(examples, size, lambda batch: self.scores_of(evaluator, batch), evaluator.tolerance)
        return examples.batches(layout, evaluator.keeps_batches_on)

    def alone(self, examples: Examples, row: int) -> Batch:
        """A batch whose first score is this example's. It holds it twice, since `.squeeze()` breaks a batch of 1."""
        return examples.batch([row, row])

    def scores_of(self, evaluator: EvalModule, batch: Batch) -> np.ndarray:
        with torch.no_grad():
            return as_array(self.read(evaluator, batch).score)

    def score(
        self, evaluator: EvalModule, examples: Examples | Iterable[Batch], names: Sequence[str] = ()
    ) -> dict[str, np.ndarray]:
        """These attributes of each example's `Scores`. By default its `numbers`."""
        try:
            return self._score(evaluator, examples, names)
        except Exception as error:
            if not (is_out_of_memory(error) and isinstance(examples, Examples)):
                raise
            if examples.batch_size <= examples.step_size:
                raise
        log.warning("Scoring ran out of memory, so it takes batches as small as the training's.")
        examples.forget_batches()
        free_device_memory(evaluator.device)
        return self._score(evaluator, replace(examples, batch_size=examples.step_size), names)

    def _score(
        self, evaluator: EvalModule, examples: Examples | Iterable[Batch], names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        names = names or self.numbers
        parts: dict[str, list[torch.Tensor]] = {name: [] for name in names}
        rows = []
        with torch.no_grad():
            for batch in self.batches(evaluator, examples) if isinstance(examples, Examples) else examples:
                scores = self.read(evaluator, batch)
                rows.append(batch.rows)
                compared = self._compared(scores, batch) if "predictions" in names else {}
                for name in names:
                    parts[name].append((compared[name] if name in compared else getattr(scores, name)).detach().clone())
        return {name: in_order([as_array(torch.cat(each))], rows) for name, each in parts.items()}

    def _compared(self, scores: Scores, batch: Batch) -> dict[str, torch.Tensor]:
        assert self.compared is not None
        assert scores.capture is not None
        predictions, targets = self.compared.read(scores.capture, self.step_size(batch))
        return {"predictions": predictions[: batch.size], "targets": targets[: batch.size]}


@dataclass(frozen=True)
class GivenLoss(Scorer):
    """Scores with the user's `loss_fn`, which gets a graph if it `differentiates`, and a seed if it `draws`."""

    loss_fn: Callable[[LightningModule, object], object]
    differentiates: bool = False
    draws: bool = False
    loss_name = "loss_fn"

    def read(self, evaluator: EvalModule, batch: Batch) -> Scores:
        data = evaluator.feed(batch.data)
        evaluator.seed(batch.seed if self.draws else None)
        with torch.enable_grad() if self.differentiates else nullcontext(), LossCapture() as capture:
            loss = torch.as_tensor(self.loss_fn(evaluator.module, data))
        if loss.numel() != batch.size:
            raise SetupError(
                f"`loss_fn` returned the shape {tuple(loss.shape)} for {batch.size} examples. It must return one "
                'loss per example: use `reduction="none"`, and average over any other dimension.'
            )
        return Scores.of_loss(loss.reshape(-1) if loss.is_floating_point() else loss.reshape(-1).float(), capture)


@dataclass(frozen=True)
class Classifier(Scorer):
    """Scores by margin and 0-1 error, from the logits and labels that the step gives to its loss function.

    The margin is the true class's logit minus the highest other one. `index` is the loss's place among the captured
    calls, and `heads` the number of classification losses in the step.
    """

    step: Step
    index: int
    heads: int = 1
    loss_name = "0-1 error"
    classification = True

    def notes(self, evaluator: EvalModule, examples: Examples) -> list[str]:
        note = f"{self.step} classifies {self.heads} times. The error is that of the last loss of the largest weight."
        notes = [*super().notes(evaluator, examples), *([note] if self.heads > 1 else [])]
        return [*notes, _ADJUSTED] if self._differs_from_forward(evaluator, examples) else notes

    def _differs_from_forward(self, evaluator: EvalModule, examples: Examples) -> bool:
        """Whether `forward` gives logits of the same shape as the training step's, but other predictions."""
        batch = examples.sample.batch(range(min(examples.batch_size, 64)))
        data = evaluator.feed(batch.data) if self.step.name == "training_step" else None
        if not isinstance(data, list | tuple):
            return False
        with failure_ignored(), torch.no_grad():
            with LossCapture():
                theirs = evaluator.module(data[0])
            ours = self.read(evaluator, batch)
            same_shape = ours.logits is not None and theirs.shape == ours.logits.shape
            return same_shape and float((theirs.argmax(dim=1) != ours.predicted).float().mean()) > 0.05
        return False

    def read(self, evaluator: EvalModule, batch: Batch) -> Scores:
        found = self.step.captured(evaluator, batch, self.index + 1).calls[self.index].logits_and_labels(batch.size)
        if found is None:
            raise SetupError(f"Some examples have no class label, or {self.step} varies by batch. Pass {LOSS_FN}.")
        logits, label = found
        true, labelled = label.clamp(min=0)[:, None], label >= 0
        score = logits.gather(1, true)[:, 0] - logits.scatter(1, true, -torch.inf).amax(dim=1)
        predicted = logits.argmax(dim=1)
        score = score.clamp(-_MOST_MARGIN, _MOST_MARGIN) * labelled
        error = torch.where(score.isnan(), score, ((predicted != label) & labelled).to(score))
        return Scores(score, error, labelled, predicted, label, logits)


@dataclass(frozen=True)
class OneByOne(Scorer):
    """Scores by running the step once per example, on a batch that holds it twice. It is the slow last resort.

    `summed` says that the step sums over its batch, so that this gives twice the example's loss.
    """

    step: Step
    summed: bool = False

    def read(self, evaluator: EvalModule, batch: Batch) -> Scores:
        if batch.size != 1:
            raise SetupError(
                f"This module's loss must be read example by example, which needs an indexed dataset. Pass {LOSS_FN}."
            )
        capture = LossCapture()
        return Scores.of_loss(
            self.step.value(evaluator, batch, capture).reshape(1) / (2 if self.summed else 1), capture
        )

    def step_size(self, batch: Batch) -> int:
        return 2

    def notes(self, evaluator: EvalModule, examples: Examples) -> list[str]:
        compared = [_RANDOM] if self.random else against_the_step(self, self.step, evaluator, examples, self.summed)
        return [*([SUMMED] if self.summed else []), *compared]

    def batches(self, evaluator: EvalModule, examples: Examples) -> Iterator[Batch]:
        return (self.alone(examples, row) for row in range(len(examples)))

    def alone(self, examples: Examples, row: int) -> Batch:
        return Batch(super().alone(examples, row).data, 1, [row])


def against_the_step(
    scorer: Scorer, step: Step, evaluator: EvalModule, examples: Examples, summed: bool, penalty: float = 0
) -> list[str]:
    """A note, unless the losses of one training batch have the step's loss, less the penalty, as their mean or sum."""
    sample, rows = examples.sample, range(max(examples.step_size, 2))
    batch = sample.batch(rows)
    with torch.no_grad():
        parts = [scorer.alone(sample, row) for row in rows] if isinstance(scorer, OneByOne) else [batch]
        scores, theirs = scorer.score(evaluator, parts), float(step.value(evaluator, batch))
    losses = scores["loss"] * batch.size if summed else scores["loss"]
    # Whether an example without a label counts in the step's mean depends on how that is written.
    means = np.array([losses.sum() / count for count in (batch.size, max(scores["labelled"].sum(), 1))])
    allowed = evaluator.tolerance * float(np.abs(losses).mean()) + 1e-5 * abs(theirs)
    return [_POOLED] if (np.abs(means + penalty - theirs) > allowed).all() else []
