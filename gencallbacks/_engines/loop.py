"""A bare training loop. Lightning sets a copy up as usual, and then this runs in place of its own loop."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Protocol

from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.namespaces import Callback
from gencallbacks._compat.private import replace_fit_loop
from gencallbacks._engines.bare_trainer import BareTrainer, LoopOptions
from gencallbacks._errors import EngineNotSupported
from gencallbacks._state.randomness import Randomness
from gencallbacks._state.stubs import do_nothing
from gencallbacks._state.weights import Weights
from gencallbacks._train.course import CourseLog, mean_rate


class Batches(Protocol):
    """Where the loop's batches come from. An epoch has `batches` of them."""

    batches: int

    def epochs(self, epochs: int | None) -> Generator[Iterator[object], None, None]: ...


@dataclass(kw_only=True, eq=False)
class Loop(Callback):
    """A callback that trains its Trainer's module, or a stack of copies of it.

    Attributes:
        feed: The batches.
        stack_seeds: The seeds of the members, if it trains a `Stack`.
        steps: The most batches to take, or None for the whole training.
        on_step: Gets the share of the training that is done, after each step.
        on_epoch: Gets the number of finished epochs, and the weights, [members, ...]. It is called before the training
            and after each epoch.
        weights: After the fit, the weights.
        course_log: The course of the training. That of a stack has no losses.
    """

    feed: Batches
    style: LoopOptions
    stack_seeds: Sequence[int] | None = None
    steps: int | None = None
    on_step: Callable[[float], None] = do_nothing
    on_epoch: Callable[[int, Weights], None] = do_nothing
    weights: Weights = field(default_factory=dict)
    course_log: CourseLog = field(default_factory=CourseLog)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        replace_fit_loop(trainer, lambda: self._run(trainer, pl_module))

    def _run(self, trainer: Trainer, module: LightningModule) -> None:
        batches, is_stack = self.feed.batches, self.stack_seeds is not None
        bare_trainer = BareTrainer(trainer, module, batches, self.style, self.stack_seeds)
        epochs = None if trainer.max_epochs in (None, -1) else trainer.max_epochs
        most_steps = math.inf if trainer.max_steps == -1 else trainer.max_steps
        by_steps = most_steps / math.ceil(batches / trainer.accumulate_grad_batches) * batches
        total, done = min(self.steps or math.inf, by_steps, math.inf if epochs is None else epochs * batches), 0
        feed = self.feed.epochs(epochs if math.isinf(total) else math.ceil(total / batches))
        with bare_trainer.running(), Randomness(module).watched() as drew, closing(feed):
            self._end_epoch(0, bare_trainer)
            for epoch, steps in enumerate(feed, 1):
                for batch_idx, batch in enumerate(steps):
                    rate = mean_rate(trainer.optimizers)
                    loss = bare_trainer.step(batch, batch_idx)
                    self.course_log.step(rate, None if is_stack else loss)
                    done += 1
                    self.on_step(min(done / total, 1))
                    ended = done == self.steps or bare_trainer.counters.global_step == most_steps
                    if ended:
                        break
                bare_trainer.end_epoch()
                self.course_log.end_epoch(module)
                self._end_epoch(epoch, bare_trainer)
                if ended:
                    break
        if is_stack and drew():
            raise EngineNotSupported("the step draws random numbers, which all copies of a stack would share")

    def _end_epoch(self, epoch: int, bare_trainer: BareTrainer) -> None:
        self.weights = bare_trainer.weights()
        self.on_epoch(epoch, self.weights)
