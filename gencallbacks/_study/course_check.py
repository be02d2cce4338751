"""Decides whether what sets the copies apart from the user's fit is harmless. What is not keeps their figures back."""

import math
from collections.abc import Callable, Collection

from gencallbacks._analyse.faithfulness import LEFT_OUT, differences_in
from gencallbacks._course import Course
from gencallbacks._errors import warn
from gencallbacks._store.store import Store
from gencallbacks._study.replay import ReplayResult

# Repeats the user's fit for at most so many steps.
Replaying = Callable[[int | None], ReplayResult]
_SAME_LOSS = 0.01


def check_course(store: Store, replay: Replaying | None, by_data: Collection[str]) -> None:
    """Store which differences are excused.

    Args:
        replay: None if the fit cannot be repeated.
        by_data: The kinds of difference that half of the data may rightly make, as it does to the "epochs" of a fit
            that stops early.
    """
    found, users = differences_in(store), Course.of(store.manifest.course)
    if not found:
        return
    by_size = found.keys() & by_data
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


def report_replay(store: Store, replayed: ReplayResult | None) -> None:
    """Store the outcome of the replay that the user has asked for. None if none could be made."""
    if replayed is None:
        store.add_note("No replay was made: it needs one device and a fit that was not resumed.")
        return
    store.update_request(replay=not replayed.differing)
    if not replayed.differing:
        store.add_note("The replay matched your training bit for bit.")
        return
    verdict = (
        f"The replay differs from your training, first in {replayed.differing[0]}. Look for operations that are not "
        "deterministic, or a library that your script has changed."
    )
    store.add_note(verdict)
    warn(verdict)
