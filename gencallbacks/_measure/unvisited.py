"""Keeps the weights from halfway through the first epoch, and the batches that come next, for the shift check."""

import copy
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import Trainer
from pytorch_lightning.utilities import move_data_to_device
from torch.utils.data import BatchSampler, DataLoader

from gencallbacks._compat.namespaces import overrides
from gencallbacks._compat.private import datamodule_of
from gencallbacks._errors import SetupError, describe, log
from gencallbacks._examples.examples import Batch, Examples
from gencallbacks._examples.heldout import some_of
from gencallbacks._loaders.spec import read_loader
from gencallbacks._scoring.eval_module import BATCH_HOOKS, EvalModule
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._state.values import leaves
from gencallbacks._state.weights import State, load_state, state_on_disk

_EXAMPLES = 1000
_BYTES = 2**28


@dataclass
class UnvisitedBatches:
    """Watches the user's training. A shuffled epoch visits each example once, so what comes next is new to the model.

    Attributes:
        why_not: Why there is nothing to compare, if there is not.
    """

    why_not: str = "the training was not seen halfway through its first epoch."
    _batches_wanted: range = range(0)
    _batch_size: int = 0
    _bytes: int = 0
    _weights: State = field(default_factory=dict)
    _batches: list[Batch] = field(default_factory=list)

    @classmethod
    def of(cls, trainer: Trainer) -> "UnvisitedBatches":
        """For a training that is starting."""
        loader = trainer.train_dataloader
        try:
            spec = read_loader(loader)
        except SetupError:
            return cls("the order of your training examples cannot be known.")
        owners = (trainer.lightning_module, datamodule_of(trainer))
        obstacles = {
            "your training did not begin here.": trainer.global_step or trainer.current_epoch,
            "your loader does not shuffle.": not spec.shuffle,
            "your sampler does not visit each example once.": spec.replacement
            or spec.weights is not None
            or spec.draws > len(spec.indices),
            "your batch hooks change the data.": any(overrides(each, hook) for each in owners for hook in BATCH_HOOKS),
        }
        reason = next((reason for reason, applies in obstacles.items() if applies), "")
        if reason:
            return cls(reason)
        # The last batch may be smaller than the others, or be filled up with examples that were visited.
        whole = min(int(trainer.num_training_batches), spec.draws // spec.batch_size)
        steps = whole if trainer.max_steps < 0 else min(whole, trainer.max_steps * trainer.accumulate_grad_batches)
        size = cast(BatchSampler, cast(DataLoader, loader).batch_sampler).batch_size
        return cls(_batches_wanted=range(max(steps // 2, 1), steps)[: -(-_EXAMPLES // size)], _batch_size=size)

    def batch_starts(self, trainer: Trainer, batch: object, index: int) -> None:
        """Keep a copy of the batch if it is wanted, and with the first one the weights. Nothing is changed."""
        if index not in self._batches_wanted or trainer.current_epoch or self._bytes > _BYTES:
            return
        try:
            self._weights = self._weights or state_on_disk(trainer.lightning_module)
            # Copied before it is moved, since some kinds of batch move themselves in place.
            data = move_data_to_device(copy.deepcopy(batch), torch.device("cpu"))
            self._batches.append(
                Batch(apply_to_collection(data, torch.Tensor, _widened, allow_frozen=True), self._batch_size)
            )
            self._bytes += sum(leaf.nbytes for leaf in leaves(data))
            self.why_not = ""
        except Exception as error:
            log.debug("A training batch cannot be kept.", exc_info=True)
            self.why_not, self._batches_wanted = f"your batches cannot be copied ({describe(error)}).", range(0)

    def scores(self, evaluator: EvalModule, scorer: Scorer, heldout: Examples) -> dict[str, np.ndarray]:
        """The scores of the "unvisited" and of some "heldout" examples. This overwrites the evaluator's weights."""
        load_state(evaluator.module, self._weights)
        sides = {
            "unvisited": scorer.score(evaluator, self._batches),
            "heldout": scorer.score(evaluator, some_of(heldout, _EXAMPLES)),
        }
        return {name: scores["score"][scores["labelled"]] for name, scores in sides.items()}


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
