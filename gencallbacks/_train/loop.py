"""A bare training loop. Lightning sets each copy up as usual, and then this runs in place of its own loop."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.namespaces import Callback
from gencallbacks._compat.private import replace_fit_loop
from gencallbacks._errors import EngineNotSupported
from gencallbacks._plan import Job
from gencallbacks._train.copies import Copies
from gencallbacks._train.feeds import Feed, Take
from gencallbacks._train.learner import Fit
from gencallbacks._train.loop_limits import skipped_notes
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.trainee import Style, Trainee
from gencallbacks._train.weights import Weights


@dataclass(kw_only=True)
class Loop:
    """Trains one copy for each job, all in step with each other.

    Attributes:
        together: Whether they are one of several such groups, as opposed to one copy after another.
        stacked: Whether they train in one `Stack`. Otherwise each has its own module.
        steps: The most batches to take, or None for the whole training.
        on_step: Gets the share of the training that is done, after each step.
        on_epoch: Gets the number of finished epochs, and each module's weights, [members, ...]. It is called before
            the training and after each epoch.
        weights: After `train`, each module's weights.
        feed: How the data came.
        shares_draws: After `train`, whether a stack's step has drawn random numbers that all members share.
    """

    copies: Copies
    jobs: Sequence[Job]
    together: bool
    stacked: bool
    style: Style
    steps: int | None
    on_step: Callable[[float], None]
    on_epoch: Callable[[int, Sequence[Weights]], None]
    weights: Sequence[Weights] = ()
    shares_draws: bool = False

    def __post_init__(self) -> None:
        self.copies.learner.data_attributes.restore()
        self.feed = Feed(self.copies, self.jobs, self.together)
        self._seats: list[_Seat] = []

    def train(self, place: int = 0) -> list[Fit]:
        """Train them, and return each module with its Trainer. Each Trainer's fit holds those of the later jobs."""
        later: list[Fit] = []

        def in_place_of_lightnings(trainer: Trainer, module: LightningModule) -> None:
            self._seats.append(self._seat(place, trainer, module))
            if self.stacked or place + 1 == len(self.jobs):
                self._run(trainer)
            else:
                later.extend(self.train(place + 1))

        return [self.copies.fit(self.jobs[place], _Replace(in_place_of_lightnings), idle_loader=True), *later]

    def _seat(self, place: int, trainer: Trainer, module: LightningModule) -> "_Seat":
        seeds = [self.copies.seed_of(job) for job in self.jobs] if self.stacked else None
        trainee = Trainee(trainer, module, self.feed.batches, self.style, seeds)
        if self.stacked:
            self.copies.randomness(module).seed(self.copies.plan.shared_seed)
        shared = Randomness(module) if not self.stacked and len(self.jobs) > 1 else None
        return _Seat(trainee, None if self.stacked else place, shared)

    def _run(self, trainer: Trainer) -> None:
        counters, batches = self._seats[0].trainee.counters, self.feed.batches
        epochs = None if trainer.max_epochs in (None, -1) else trainer.max_epochs
        most_steps = math.inf if trainer.max_steps == -1 else trainer.max_steps
        by_steps = most_steps / math.ceil(batches / trainer.accumulate_grad_batches) * batches
        total, done = min(self.steps or math.inf, by_steps, math.inf if epochs is None else epochs * batches), 0
        with ExitStack() as stack:
            for seat in self._seats:
                stack.enter_context(seat.trainee.running(skipped_notes(self.copies.learner)))
            drew = stack.enter_context(Randomness(self._seats[0].trainee.module).watched())
            self._end_epoch(0)
            needed = epochs if math.isinf(total) else math.ceil(total / batches)
            for epoch, steps in enumerate(stack.enter_context(closing(self.feed.epochs(needed))), 1):  # type: ignore[type-var]
                for batch_idx, take in enumerate(steps):
                    for seat in self._seats:
                        seat.step(take, batch_idx)
                    done += 1
                    self.on_step(min(done / total, 1))
                    if ended := done == self.steps or counters.global_step == most_steps:
                        break
                for seat in self._seats:
                    seat.trainee.end_epoch()
                self._end_epoch(epoch)
                if ended:
                    break
        self.shares_draws = self.stacked and drew()
        self._seats = []
        if self.copies.learner.data_attributes.changed():
            raise EngineNotSupported("the step changes the dataset")

    def _end_epoch(self, epoch: int) -> None:
        self.weights = [seat.trainee.weights() for seat in self._seats]
        self.on_epoch(epoch, self.weights)


class _Seat:
    """A trainee's place in the loop. It is made when the generators have just been seeded for its job.

    Args:
        member: Whose batches it takes. None for a stack, which takes all.
        shared: The generators that it uses in turn with others, each of which has a state of its own.
    """

    def __init__(self, trainee: Trainee, member: int | None, shared: Randomness | None) -> None:
        self.trainee, self._member, self._shared = trainee, member, shared
        self._state = [] if shared is None else shared.state()

    def step(self, take: Take, batch_idx: int) -> None:
        if self._shared is not None:
            self._shared.restore(self._state)
        self.trainee.step(take(self._member), batch_idx)
        if self._shared is not None:
            self._state = self._shared.state()


class _Replace(Callback):
    def __init__(self, run: Callable[[Trainer, LightningModule], None]) -> None:
        self._run = run

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        replace_fit_loop(trainer, lambda: self._run(trainer, pl_module))
