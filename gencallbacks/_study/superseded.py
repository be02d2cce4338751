"""Keeps runs whose losses an earlier version read wrongly out of a study that is resumed."""

from collections.abc import Callable

from gencallbacks._errors import warn
from gencallbacks._store.records import SCORING, Reference
from gencallbacks._store.store import Store


def set_aside_if_superseded(store: Store, scores_alike: Callable[[Reference], bool]) -> None:
    """Set a study's runs aside if an earlier version scored them, and today's gives its reference other scores."""
    with store.claim("superseded"):
        reference = store.read_reference()
        if reference is None or reference.scoring >= SCORING or reference.diverged or scores_alike(reference):
            return
        warn(
            "An earlier version read this study's losses in another way, so all its runs must be trained again. "
            f"The old ones are kept in {store.set_runs_aside()}."
        )
