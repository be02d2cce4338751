"""Takes the notes on the user's fit that its study needs: its course, its pace, and what a replay starts from."""

import time
from contextlib import suppress

from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.private import batches_done
from gencallbacks._course import Course
from gencallbacks._state.weights import State, state_on_disk
from gencallbacks._study.forecast import Pace
from gencallbacks._study.matching import ObservedSteps
from gencallbacks._study.replay import Replay
from gencallbacks._train.course import CourseLog

# The latest share of the fit's epochs after which kept weights still show what more epochs bring.
_MIDWAY = 0.6


class FitObserver:
    """Its methods follow the hooks of the user's fit. It only reads.

    Attributes:
        replay: What repeats the fit. None under DDP, and for a fit that was resumed.
        steps: The fit's steps. They are known once it has ended, as its `pace` is.
        batches_seen: The batches that it has trained here, which leaves out those before a resumed checkpoint.
    """

    def __init__(self, trainer: Trainer, module: LightningModule, wants_replay: bool) -> None:
        self._trainer, self._module, self._log = trainer, module, CourseLog()
        self.replay = Replay(wants_replay) if trainer.world_size == 1 else None
        self.steps, self.pace, self.batches_seen = ObservedSteps.of(self._log, trainer), Pace(), 0
        self._resumed, self._batches_before = False, 0
        self._began: float | None = None
        self._validation_began = self._validation_seconds = 0.0
        self._earlier: list[tuple[int, State]] = []

    @property
    def course(self) -> Course:
        """That of the whole fit. It is empty if the fit was not seen from its start."""
        return Course() if self._resumed else self.steps.course

    def fit_starts(self, start: State, resumed: bool) -> None:
        self._resumed = resumed
        if resumed:
            self.replay = None
        if self.replay is not None:
            self.replay.fit_starts(self._module, start)

    def training_starts(self) -> None:
        if self.replay is not None:
            self.replay.training_starts(self._trainer)

    def start_the_clock(self) -> None:
        """Call it after the checks that precede the training, which are no part of its pace."""
        self._began, self._batches_before = time.perf_counter(), batches_done(self._trainer)

    def batch_starts(self) -> None:
        self._log.on_train_batch_start(self._trainer)

    def batch_ends(self, outputs: object) -> None:
        self._log.on_train_batch_end(self._trainer, self._module, outputs)

    def epoch_ends(self, keeps_weights: bool) -> None:
        """Keep the weights after the last two epochs whose number is a power of 2, to see what the later ones bring."""
        self._log.end_epoch(self._module)
        epoch, last = self._trainer.current_epoch + 1, self._trainer.max_epochs or -1
        is_of_use = last == -1 or last / 8 < epoch < last or self._trainer.early_stopping_callbacks
        if keeps_weights and is_of_use and epoch.bit_count() == 1:
            with suppress(OSError, MemoryError):
                self._earlier = [*self._earlier[-1:], (epoch, state_on_disk(self._module))]

    def validation_starts(self) -> None:
        self._validation_began = time.perf_counter()

    def validation_ends(self) -> None:
        if not self._trainer.sanity_checking:
            self._validation_seconds += time.perf_counter() - self._validation_began
        if self.replay is not None:
            self.replay.validation_ends(self._trainer)

    def fit_ends(self) -> None:
        self.steps = self._trainer.strategy.broadcast(ObservedSteps.of(self._log, self._trainer))
        batches = batches_done(self._trainer)
        self.pace, self.batches_seen = Pace(batches), batches - self._batches_before
        if self._began is not None:
            timed, validating = max(self.batches_seen, 1), self._validation_seconds
            stepping = time.perf_counter() - self._began - validating
            self.pace = Pace(batches, stepping / timed, validating * batches / timed)

    def midway(self) -> tuple[int, State] | None:
        """The number of an epoch about halfway through the fit, and the weights after it."""
        early_enough = [each for each in self._earlier if each[0] <= _MIDWAY * self._trainer.current_epoch]
        return early_enough[-1] if early_enough else None
