"""The replay: a copy that is given the user's own data and random state must end with the user's own weights."""

from functools import partial
from typing import Any

import torch
from pytorch_lightning import Trainer

from gencallbacks._train.copies import Copies
from gencallbacks._train.learner import StopAfter, local_loaders
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.weights import State, changed


class Replay:
    """Repeats the user's own training in a copy. Make it in `on_fit_start`, before any weight has changed."""

    def __init__(self, trainer: Trainer, start: State) -> None:
        self._possible = trainer.world_size == 1 and trainer.ckpt_path is None
        self._random = Randomness().state()
        # Lazy layers are left out: the random state makes them again.
        self._start = dict(start)
        self._loader: Any = None
        self._loaders_random: list[Any] = []

    def watch_data(self, trainer: Trainer) -> None:
        """Keep the state of the loader's own generators. `on_train_start` is the first hook that can see them."""
        self._loader = trainer.train_dataloader
        self._loaders_random = Randomness(self._loader, include_global=False).state()

    def check(self, copies: Copies, final: State, stop_after: int | None) -> tuple[bool | None, str]:
        """Whether the replay ends with these weights, or None if none can be made; and a note that says so."""
        if not self._possible or self._loader is None:
            return None, "No replay was made: it needs one device and a fit that was not resumed."

        def prepare(module: Any) -> None:
            Randomness().restore(self._random)
            Randomness(self._loader, include_global=False).restore(self._loaders_random)
            # Lightning has already drawn from the loader's generator by `on_train_start`.
            if isinstance(generator := getattr(self._loader, "generator", None), torch.Generator):
                generator.manual_seed(generator.initial_seed())

        learner, loader = copies.learner, partial(local_loaders, self._loader)
        fit = learner.fit(loader, learner.unscaled(), prepare, StopAfter(stop_after), start=self._start, validate=True)
        if differing := changed(final, fit.module):
            return False, (
                f"The replay differs from your training, first in {differing[0]}, so copies may be another learner. "
                "Look for a callback that is not in `copy_callbacks`, or operations that are not deterministic."
            )
        return True, "The replay matched your training bit for bit."
