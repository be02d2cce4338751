"""The loggers of a copy. They record nothing."""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from gencallbacks._workers import trackers


def silent_loggers(namespace: ModuleType, kinds: Sequence[type], folder: str) -> list[object]:
    """A `DummyLogger` for each of the user's, or one if they have none. `isinstance` takes each for the user's too."""
    # These are read-only properties of a logger, so it takes a subclass to set them.
    properties = {"save_dir": folder, "log_dir": folder, "root_dir": folder, "experiment": trackers.run}
    # For hooks that join a logger's `save_dir`, `name` and `version` themselves. A dummy's last two are empty.
    Path(folder, "version_").mkdir()
    dummy = namespace.loggers.logger.DummyLogger
    return [
        type("Silent", (dummy,), {**properties, "__class__": property(lambda _, kind=kind: kind)})()  # type: ignore[misc]
        for kind in kinds or [dummy]
    ]
