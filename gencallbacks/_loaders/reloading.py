"""Loaders that a fit builds anew. The pool is the last one's examples, and each earlier one is cut to match."""

import math
import zlib

import numpy as np

from gencallbacks._errors import SetupError
from gencallbacks._loaders.same_examples import ExampleFinder
from gencallbacks._loaders.spec import LoaderSpec, loader_on, read_any_loader


class ReloadedLoaders:
    """Finds the examples of the `last` loader in those of any epoch."""

    def __init__(self, last: LoaderSpec) -> None:
        self._finder = ExampleFinder(last)

    def loader(self, users: object, positions: np.ndarray, seed: int, equal_steps: bool) -> object:
        """A copy's loader in place of the user's. `positions` are its examples among the last loader's."""
        spec, share = read_any_loader(users), len(positions) / len(self._finder.known.indices)
        keys = self._finder.keys(spec, needs_labels=False)
        if keys is None:
            raise SetupError(
                "Your Trainer reloads its data, and the examples of an earlier epoch cannot be found among those of "
                "the last. Build each epoch's data as a `Subset` of one dataset. If each has new ones, use `runs=0`."
            )
        ours, theirs = keys
        # An example that the last epoch does not have is in no pool. A copy gets its share of those too.
        coins = np.array([zlib.crc32(f"{seed} {key}".encode()) for key in ours.tolist()]) < share * 2**32
        kept = np.flatnonzero(np.isin(ours, theirs[positions]) | (~np.isin(ours, theirs) & coins))
        draws = spec.draws if equal_steps else math.ceil(spec.draws * len(kept) / len(ours))
        return loader_on(spec, kept, max(draws, spec.batch_size * spec.drop_last), seed)
