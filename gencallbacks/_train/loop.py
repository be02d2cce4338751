"""A bare training loop. Lightning sets each copy up as usual, and then this runs in place of its own loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.namespaces import Callback
from gencallbacks._compat.private import replace_fit_loop
from gencallbacks._errors import EngineNotSupported
from gencallbacks._plan import Job
from gencallbacks._train.copies import Copies
from gencallbacks._train.feeds import Feed
from gencallbacks._train.graph import STREAMS, stream_of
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
        stacked: Whether they train in one `Stack`. Otherwise each has its own module, and on a GPU its own stream.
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
        self.feed, self._device = Feed(self.copies, self.jobs, self.together), self.copies.learner.device
        self._seats: list[_Seat] = []
        self._pools = [torch.cuda.graph_pool_handle() if self.style.graphs else None for _ in range(STREAMS)]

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
        trainee = Trainee(trainer, module, self.feed.batches, self.style, seeds, self._pools[place % STREAMS])
        if self.stacked:
            self.copies.randomness(module).seed(self.copies.plan.shared_seed)
        streamed = self._device.type == "cuda" and (self.style.graphs or (self.together and not self.stacked))
        stream = stream_of(self._device, place % STREAMS) if streamed else None
        shares = not self.stacked and len(self.jobs) > 1
        return _Seat(trainee, None if self.stacked else place, stream, Randomness(module, devices=False), shares)

    def _run(self, trainer: Trainer) -> None:
        counters, batches = self._seats[0].trainee.counters, self.feed.batches
        epochs = None if trainer.max_epochs in (None, -1) else trainer.max_epochs
        most_steps = math.inf if trainer.max_steps == -1 else trainer.max_steps
        by_steps = most_steps / math.ceil(batches / trainer.accumulate_grad_batches) * batches
        total, done = min(self.steps or math.inf, by_steps, math.inf if epochs is None else epochs * batches), 0
        with ExitStack() as stack:
            for seat in self._seats:
                stack.enter_context(seat.trainee.running(skipped_notes(self.copies.learner)))
            # Nothing may be freed while a stream still works on it.
            stack.callback(self._wait)
            drew = self._seats[0].watch(stack)
            self._end_epoch(0)
            needed = epochs if math.isinf(total) else math.ceil(total / batches)
            for epoch, steps in enumerate(stack.enter_context(closing(self.feed.epochs(needed))), 1):  # type: ignore[type-var]
                self._wait()
                for batch_idx, take in enumerate(steps):
                    for seat in self._seats:
                        with seat.taken():
                            seat.trainee.step(take(seat.member), batch_idx)
                    done += 1
                    self.on_step(min(done / total, 1))
                    if ended := done == self.steps or counters.steps == most_steps:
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
        self._wait()
        self.weights = [seat.trainee.weights() for seat in self._seats]
        self.on_epoch(epoch, self.weights)

    def _wait(self) -> None:
        """Let the streams and the default one, on which data arrives and weights are read, catch up with each other."""
        if self._seats and self._seats[0].stream is not None:
            torch.cuda.synchronize(self._device)


class _Seat:
    """A trainee's place in the loop, with the stream and the random state that are its own.

    It is made when the global generators have just been seeded for its job. `shares` says that others use them too.
    """

    def __init__(
        self, trainee: Trainee, member: int | None, stream: torch.cuda.Stream | None, host: Randomness, shares: bool
    ) -> None:
        self.trainee, self.member, self.stream, self._host = trainee, member, stream, host
        self._state = host.state() if shares else None
        if stream is not None:
            self._default = torch.cuda.default_generators[stream.device.index]
            self._own = self._default.clone_state()

    def watch(self, stack: ExitStack) -> Callable[[], bool]:
        """A function that tells, once the stack is closed, whether it has drawn from the global generators."""
        drew = stack.enter_context(Randomness().watched())
        offset = None if self.stream is None else self._own.get_offset()
        return lambda: drew() or (offset is not None and self._own.get_offset() != offset)

    def taken(self) -> Any:
        return nullcontext() if self.stream is None and self._state is None else self._switched()

    @contextmanager
    def _switched(self) -> Iterator[None]:
        with ExitStack() as undo:
            if self._state is not None and not self.trainee.replays:
                self._host.restore(self._state)
                undo.callback(lambda: setattr(self, "_state", self._host.state()))
            if self.stream is not None:
                undo.callback(self._default.graphsafe_set_state, self._default.graphsafe_get_state())
                self._default.graphsafe_set_state(self._own)
                undo.enter_context(torch.cuda.stream(self.stream))
            yield


class _Replace(Callback):
    def __init__(self, run: Callable[[Trainer, LightningModule], None]) -> None:
        self._run = run

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        replace_fit_loop(trainer, lambda: self._run(trainer, pl_module))
