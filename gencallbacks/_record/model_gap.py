"""The losses of one model on its own training data and on data that it has not seen."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from pytorch_lightning import Trainer
from pytorch_lightning.utilities.data import extract_batch_size

from gencallbacks._compat.private import validation_loaders
from gencallbacks._errors import SetupError, describe, log
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.evaluated import load_evaluated
from gencallbacks._record.examples import Batch, Examples
from gencallbacks._record.loader_examples import examples_of
from gencallbacks._record.scorers import Scorer
from gencallbacks._store.records import ModelRecord
from gencallbacks._train.learner import local_loaders
from gencallbacks._train.loaders import read_loader

NO_HELDOUT = "there is no validation loader. Give the Trainer one, or pass `test_loader`."


class Heldout:
    """The data that the user's model has not trained on: the test loader, or else the first validation loader.

    Attributes:
        against: Which it is, "test" or "validation".
        loader: The loader, or None if there is none or it is empty.
        examples: At most `limit` of its examples, or None if it can only be iterated.
        note: What the report must say about the choice.
    """

    def __init__(self, trainer: Trainer, test_loader: Any, limit: int | None = None) -> None:
        self.against = "validation" if test_loader is None else "test"
        loaders = validation_loaders(trainer) if test_loader is None else test_loader
        loaders = list(loaders.values()) if isinstance(loaders, dict) else loaders
        several = isinstance(loaders, list | tuple) and all(hasattr(loader, "dataset") for loader in loaders)
        self.note = f"It uses the first of {len(loaders)} loaders." if several and len(loaders) > 1 else ""
        self.loader: Any = next(iter(loaders), None) if several else loaders
        self.examples: Examples | None = None
        # A stream may be endless, in which case the Trainer has a limit for it.
        most = trainer.limit_val_batches
        self._batches = (most or None) if test_loader is None and isinstance(most, int) else None
        try:
            spec = read_loader(self.loader)
        except SetupError:
            return
        if len(spec.indices):
            self.examples = some_of(examples_of(spec)[0], limit)
        else:
            self.loader = None

    def data(self) -> Examples | Iterator[Batch]:
        """The held-out data, for a scorer."""
        if self.examples is not None:
            return self.examples
        return (Batch(data, extract_batch_size(data)) for data in islice(local_loaders(self.loader), self._batches))


def some_of(examples: Examples, limit: int | None) -> Examples:
    """At most `limit` examples, drawn at random since datasets are often sorted by class."""
    if limit is None or len(examples) <= limit:
        return examples.take(slice(None))
    return examples.take(np.sort(np.random.default_rng(0).permutation(len(examples))[:limit]))


def labelled_losses(scores: dict[str, np.ndarray]) -> np.ndarray:
    """The losses of the examples that the loss does not ignore."""
    return scores["loss"][scores["labelled"]]


def record_model(host: EvalModule, scorer: Scorer, train: Examples, heldout: Heldout) -> ModelRecord:
    """A model's losses on its training data and on held-out data, or a note that says why there are none."""
    if heldout.loader is None:
        return ModelRecord(n=len(train), note=NO_HELDOUT)
    record = ModelRecord(n=len(train), against=heldout.against, note=heldout.note)
    load_evaluated(host, scorer, train)
    scorer = scorer.fitted(host, train)
    try:
        heldout_loss = labelled_losses(scorer.score(host, heldout.data()))
    except Exception as error:
        log.warning("The %s data cannot be scored.", heldout.against, exc_info=True)
        note = f"the {heldout.against} data cannot be scored like the training data ({describe(error)})."
        return replace(record, note=note)
    train_loss = labelled_losses(scorer.score(host, train))
    if not len(train_loss) or not len(heldout_loss):
        return replace(
            record, note=f"no example of the {heldout.against if len(train_loss) else 'training'} data has a label."
        )
    if not (np.isfinite(train_loss).all() and np.isfinite(heldout_loss).all()):
        return replace(record, note="your model gives NaN or infinite losses.")
    return replace(record, train_loss=train_loss, heldout_loss=heldout_loss)
