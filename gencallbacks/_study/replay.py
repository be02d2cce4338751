"""The replay: a copy that is given the user's own data and random state must end with the user's own weights."""

from collections.abc import Generator, Iterator
from dataclasses import asdict, dataclass
from itertools import count, islice

import torch
from lightning_fabric.utilities import move_data_to_device
from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.namespaces import Callback
from gencallbacks._compat.private import batches_done
from gencallbacks._course import Course
from gencallbacks._engines.bare_trainer import LoopOptions
from gencallbacks._engines.loop import Loop
from gencallbacks._loaders.stand_ins import local_loaders
from gencallbacks._state.randomness import Randomness, RandomState
from gencallbacks._state.weights import State, changed
from gencallbacks._train.course import CourseLog
from gencallbacks._train.learner import Learner
from gencallbacks._train.stopping import StopAfter


@dataclass(frozen=True)
class ReplayResult:
    """The course that a replay took, and the weights in which it differs from the user's fit."""

    course: Course
    differing: list[str]


class Replay(Callback):
    """Keeps the random states of the user's fit, and sets them in a copy. Its methods follow the hooks.

    Args:
        follows_validations: Whether to keep the state after each validation, which the bare loop leaves out.
    """

    def __init__(self, follows_validations: bool) -> None:
        self._follows_validations, self._at_setup = follows_validations, Randomness().state()
        self._at_fit_start: RandomState = {}
        self._start: State = {}
        # By the number of batches that were done.
        self._later: dict[int, RandomState] = {}
        self._of_data: RandomState = {}

    def fit_starts(self, module: LightningModule, start: State) -> None:
        # Lazy layers are left out: the random state makes them again.
        self._at_fit_start, self._start = Randomness(module).state(), dict(start)

    def training_starts(self, trainer: Trainer) -> None:
        """`on_train_start` is the first hook that can see the loader."""
        self._later[0] = Randomness().state()
        self._of_data = Randomness(trainer.train_dataloader, include_global=False).state()

    def validation_ends(self, trainer: Trainer) -> None:
        if self._follows_validations and not trainer.sanity_checking:
            self._later[batches_done(trainer)] = Randomness().state()

    def run(self, learner: Learner, final: State, steps: int | None, bare: bool) -> ReplayResult:
        """Repeat the fit in a worker, for at most so many steps: as a Lightning fit, or in the `bare` loop."""
        log = CourseLog()
        callbacks: list[Callback] = [StopAfter(steps)]
        if bare and self._follows_validations:
            feed = _AsInTheFit(learner, self._later)
            callbacks = [Loop(feed=feed, style=LoopOptions(fused=False), steps=steps, course_log=log)]

        def prepare(module: LightningModule | None) -> None:
            """For the callbacks that come before the study's, such as a learning-rate finder."""
            Randomness().restore(self._at_setup)

        def rewound(users: object) -> object:
            if users is learner.source.loader:
                Randomness(users, include_global=False).restore(self._of_data)
                # Lightning has already drawn from the loader's generator by `on_train_start`.
                generator = getattr(users, "generator", None)
                if isinstance(generator, torch.Generator):
                    generator.manual_seed(generator.initial_seed())
            return local_loaders(users)

        fit = learner.fit(
            rewound, asdict(learner.settings), prepare, *callbacks, start=self._start, in_our_place=[self, log]
        )
        return ReplayResult(log.course(), changed(final, fit.module))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        Randomness(pl_module).restore(self._at_fit_start)


class _AsInTheFit:
    """The user's own batches for the bare loop, with the random state that each validation left behind."""

    def __init__(self, learner: Learner, states: dict[int, RandomState]) -> None:
        self._loader, self._device, self._states = local_loaders(learner.source.loader), learner.device, states
        self.batches = int(learner.source.batches or 0)

    def epochs(self, epochs: int | None) -> Generator[Iterator[object], None, None]:
        return (self._epoch(epoch) for epoch in islice(count(), epochs))

    def _epoch(self, epoch: int) -> Iterator[object]:
        done, batches = epoch * self.batches, iter(self._loader)
        # Lightning opens the first epoch before the training starts.
        if not epoch:
            Randomness().restore(self._states[0])
        for batch in islice(batches, self.batches):
            yield move_data_to_device(batch, self._device)
            done += 1
            Randomness().restore(self._states.get(done, {}))
