"""Decides whether what sets the copies apart from the user's fit is harmless. What is not keeps their figures back."""

import math
from collections.abc import Callable

from gencallbacks._analyse.faithfulness import LEFT_OUT, differences_in
from gencallbacks._course import Course
from gencallbacks._store.store import Store
from gencallbacks._study.replay import Replayed

# Repeats the user's fit for at most so many steps.
Replaying = Callable[[int | None], Replayed]
_SAME_LOSS = 0.01


def check_course(store: Store, replay: Replaying | None, *, depends_on_data: bool, asked_for_epochs: bool) -> None:
    """Store which differences are excused.

    Args:
        replay: None if the fit cannot be repeated.
        depends_on_data: Whether the fit reacts to what it sees, as early stopping does, or copies take as many steps.
            Half of the data may then rightly give another course.
        asked_for_epochs: Whether the user has chosen that copies take fewer steps.
    """
    found, users = differences_in(store), Course.of(store.manifest.course)
    if not found:
        return
    by_size = found.keys() - {LEFT_OUT, "loss"} if depends_on_data or asked_for_epochs else set()
    excused = {"loss", *by_size}
    if replay is not None:
        replayed = replay(None if by_size or LEFT_OUT in found else 1)
        if not math.isclose(replayed.course.first_loss, users.first_loss, rel_tol=_SAME_LOSS):
            excused.remove("loss")
        if users.epochs:
            excused -= replayed.course.differences(users).keys()
        if not replayed.differing:
            excused.add(LEFT_OUT)
    store.update_request(excused=sorted({*store.read_request().excused, *(excused & found.keys())}))
