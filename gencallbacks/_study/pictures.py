"""Keeps the pictures or texts of the examples that a report will list, since the analysis never sees the data."""

from collections.abc import Callable

from gencallbacks._analyse.examples import rows_to_describe
from gencallbacks._analyse.runs import Runs
from gencallbacks._store.records import Pictures
from gencallbacks._store.store import Store


def store_pictures(store: Store, fetch: Callable[[list[int], list[int]], Pictures] | None) -> None:
    """Store them, once there are enough runs. `fetch` gets the rows that the page shows, and those of the suspects.

    Without it, those of an earlier `describe` are removed.
    """
    if fetch is None:
        stored = store.read_pictures()
        if stored.images or stored.described:
            store.write_pictures(Pictures())
        return
    shown, listed = rows_to_describe(Runs.read(store))
    if shown:
        store.write_pictures(fetch(shown, listed))
