"""The user's held-out data: for the gap of their own model, and as the outside against which a study is checked."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from pytorch_lightning import Trainer
from pytorch_lightning.utilities.data import extract_batch_size

from gencallbacks._compat.namespaces import is_a
from gencallbacks._compat.private import validation_loaders
from gencallbacks._errors import SetupError, log
from gencallbacks._examples.examples import Batch, Examples
from gencallbacks._examples.from_loader import examples_of
from gencallbacks._loaders.spec import Indexed, is_indexed, read_any_loader
from gencallbacks._loaders.stand_ins import local_loaders
from gencallbacks._state.randomness import Randomness
from gencallbacks._state.values import digest

NO_HELDOUT = "there is no validation loader. Give the Trainer one, or pass `test_loader`."
TRAINED_ON = "some of your held-out examples are training examples. Pass a `test_loader` without them."
_IDENTIFYING = 128


@dataclass(frozen=True)
class HeldoutSource:
    """Where the data comes from that the user's model has not trained on. Making one reads no example.

    Attributes:
        against: Which data it is, "test" or "validation".
        loader: The test loader, or else the first validation loader. None if there is neither.
        validation: All validation loaders.
        batches: The Trainer's limit on validation batches. A stream may be endless.
        note: What the report must say about the choice.
    """

    against: str
    loader: object
    validation: object
    batches: int | None
    note: str

    @classmethod
    def of(cls, trainer: Trainer | None, test_loader: object) -> "HeldoutSource":
        with Randomness().preserved():
            validation = None if trainer is None else validation_loaders(trainer)
        most = trainer.limit_val_batches if trainer is not None and test_loader is None else None
        return cls._first_of(test_loader, validation, (most or None) if isinstance(most, int) else None)

    def of_validation(self) -> "HeldoutSource":
        """The same without the test loader."""
        return self._first_of(None, self.validation, self.batches)

    @classmethod
    def _first_of(cls, test_loader: Any, validation: Any, batches: int | None) -> "HeldoutSource":
        loaders = validation if test_loader is None else test_loader
        loaders = loaders.iterables if is_a(loaders, "utilities.CombinedLoader") else loaders
        loaders = list(loaders.values()) if isinstance(loaders, dict) else loaders
        several = isinstance(loaders, list | tuple) and all(hasattr(loader, "dataset") for loader in loaders)
        return cls(
            against="validation" if test_loader is None else "test",
            loader=next(iter(loaders), None) if several else loaders,
            validation=validation,
            batches=batches,
            note=f"It uses the first of {len(loaders)} loaders." if several and len(loaders) > 1 else "",
        )

    @property
    def dataset(self) -> Indexed | None:
        """The loader's dataset, if it can be indexed."""
        dataset = getattr(self.loader, "dataset", None)
        return dataset if is_indexed(dataset) else None

    @property
    def loaders(self) -> tuple[object, object]:
        """The user's objects in it."""
        return self.loader, self.validation


class Heldout:
    """The held-out data, ready to be scored. Making one runs the user's code.

    Attributes:
        against: See `HeldoutSource`, as for `note`.
        loader: The loader, or None if there is none or it is empty.
        examples: At most `limit` of its examples, or None if it can only be iterated.
    """

    def __init__(self, source: HeldoutSource, limit: int | None = None) -> None:
        self.against, self.loader, self.note, self._batches = source.against, source.loader, source.note, source.batches
        self.examples: Examples | None = None
        self._sample: Examples | None = None
        try:
            spec = read_any_loader(self.loader)
            if len(spec.indices):
                every = examples_of(spec)[0]
                self.examples, self._sample = some_of(every, limit), some_of(every, _IDENTIFYING)
            else:
                self.loader = None
        except SetupError:
            log.debug("The held-out data cannot be indexed.", exc_info=True)

    def digest(self) -> str:
        """Identifies the data by a sample, whatever the limit and the batch size. Empty if it can only be iterated."""
        return "" if self._sample is None else digest(map(self._sample.item, range(len(self._sample))))

    def data(self) -> Examples | Iterator[Batch]:
        """The held-out data, for a scorer."""
        if self.examples is not None:
            return self.examples
        # A stream is read whole, since its start need not be like the rest.
        return (Batch(data, extract_batch_size(data)) for data in islice(local_loaders(self.loader), self._batches))


def some_of(examples: Examples, limit: int | None) -> Examples:
    """At most `limit` examples, drawn at random since datasets are often sorted by class."""
    if limit is None or len(examples) <= limit:
        return examples.take(slice(None))
    return examples.take(np.sort(np.random.default_rng(0).permutation(len(examples))[:limit]))
