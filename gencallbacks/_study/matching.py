"""Chooses whether copies take as many epochs as the user's fit, or as many steps. They have half of its data."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from pytorch_lightning import Trainer

from gencallbacks._course import Course
from gencallbacks._plan import FIRST_RUN
from gencallbacks._train.copies import Copies
from gencallbacks._train.course import FIRST_STEPS, CourseLog
from gencallbacks._train.stopping import StopAfter

_COMPARED_STEPS = 7
_FEWEST_STEPS = 4
# Of the whole fall of the training loss.
_STILL_TO_FALL = 0.1


class ObservedSteps(NamedTuple):
    """What a `CourseLog` has seen, as plain numbers. Under DDP every rank must decide by those of rank 0."""

    course: Course
    rates: list[float]
    losses: list[float]
    has_schedule_in_steps: bool

    @classmethod
    def of(cls, log: CourseLog, trainer: Trainer) -> "ObservedSteps":
        course = log.course()
        # Such a schedule may happen to change the rate only between epochs.
        declared = any(config.interval == "step" for config in trainer.lr_scheduler_configs) and len(set(log.rates)) > 1
        return cls(course, log.rates, log.losses(), declared or course.rate_changes_within_epochs)


def why_as_many_steps(
    fit: ObservedSteps, steps: int, is_whole: bool, rates_of_a_copy: Callable[[], list[float]]
) -> str:
    """The reason that half of the steps would make another learner. Empty if there is none.

    Args:
        fit: The user's, which took so many `steps`. It `is_whole` unless the fit was resumed.
        rates_of_a_copy: Gives the learning rates in the first steps of a copy that takes as many epochs.
    """
    if fit.has_schedule_in_steps and not (is_whole and _differ(fit.rates, rates_of_a_copy())):
        return "your learning rate follows a schedule in steps, which they could leave midway"
    if is_whole and _FEWEST_STEPS <= steps < FIRST_STEPS and _was_still_learning(fit.losses):
        return "your fit is short, and was still learning after half of its steps"
    return ""


def first_rates(copies: Copies) -> list[float]:
    log, batches = CourseLog(), _COMPARED_STEPS * copies.learner.settings.accumulate_grad_batches
    copies.fit(FIRST_RUN, StopAfter(batches), log=log)
    return log.rates


def _differ(users: Sequence[float], copys: Sequence[float]) -> bool:
    """Whether the schedule has adapted to the copy's fewer steps, as one from `estimated_stepping_batches` does."""
    return not all(math.isclose(ours, theirs, rel_tol=1e-9) for ours, theirs in zip(users, copys, strict=False))


def _was_still_learning(losses: Sequence[float]) -> bool:
    """
    >>> _was_still_learning([10, 9, 8, 7, 6, 5, 4, 3]), _was_still_learning([10, 3, 1, 1, 1, 1, 1, 1])
    (True, False)
    """
    width = math.ceil(len(losses) / 5)
    middle = (len(losses) - width) // 2
    first, halfway, last = fmean(losses[: math.ceil(width / 5)]), fmean(losses[middle:][:width]), fmean(losses[-width:])
    return first > last and halfway - last > _STILL_TO_FALL * (first - last)
