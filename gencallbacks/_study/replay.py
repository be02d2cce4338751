"""The replay: a copy that is given the user's own data and random state must end with the user's own weights."""

from functools import partial
from typing import Any

import torch

from gencallbacks._train.learner import Learner, StopAfter, local_loaders
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.weights import State, changed


class Replay:
    """Repeats the user's own training in a copy. Make it in `on_fit_start`, before any weight has changed."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._random = Randomness().state()
        # Lazy layers are left out: the random state makes them again.
        self._start = dict(learner.start)
        self._own: tuple[Randomness, list[Any]] | None = None

    def watch_data(self) -> None:
        """Keep the state of the loader's own generators. `on_train_start` is the first hook that can see them."""
        own = Randomness(self._learner.parent.train_dataloader, self._learner.template, include_global=False)
        self._own = own, own.state()

    def check(self, final: State, stop_after: int | None) -> tuple[bool | None, str]:
        """Whether the replay ends with these weights, or None if none can be made; and a note that says so."""
        learner, parent = self._learner, self._learner.parent
        if parent.world_size > 1 or parent.ckpt_path is not None or self._own is None:
            return None, "No replay was made: it needs one device and a fit that was not resumed."
        own, own_state = self._own

        def prepare(module: Any) -> None:
            Randomness().restore(self._random)
            own.restore(own_state)
            # Lightning has already drawn from the loader's generator by `on_train_start`.
            if isinstance(generator := getattr(parent.train_dataloader, "generator", None), torch.Generator):
                generator.manual_seed(generator.initial_seed())

        loader = partial(local_loaders, parent.train_dataloader)
        fit = learner.fit(loader, learner.unscaled(), prepare, StopAfter(stop_after), start=self._start, validate=True)
        if differing := changed(final, fit.module):
            return False, (
                f"The replay differs from your training, first in {differing[0]}, so copies may be another learner. "
                "Look for a callback that is not in `copy_callbacks`, or operations that are not deterministic."
            )
        return True, "The replay matched your training bit for bit."
