"""Support for both of Lightning's packages.

Lightning is published twice, as `lightning.pytorch` and as `pytorch_lightning`. The classes of these two *namespaces*
are unrelated, so an `isinstance` test against one misses the other's objects.
"""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar, cast

from lightning_utilities.core.overrides import is_overridden
from pytorch_lightning.plugins.environments import ClusterEnvironment

from gencallbacks._errors import SetupError

T = TypeVar("T")

_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
INSTALLED = [
    import_module(name) for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.split(".")[0])
]

if TYPE_CHECKING:
    from pytorch_lightning import Callback
else:

    class Callback(*(namespace.Callback for namespace in INSTALLED)):
        """A callback for the Trainers of both namespaces."""


def namespace_of(kind: type) -> ModuleType:
    """The Lightning package that a LightningModule class derives from. Raises `SetupError` for any other class."""
    for namespace in INSTALLED:
        if issubclass(kind, namespace.LightningModule):
            return namespace
    raise SetupError(f"{kind.__name__} is not a LightningModule. Pass the module that you give to `Trainer.fit`.")


def adopt_datamodule(namespace: ModuleType, datamodule: object) -> None:
    """Make a datamodule of the other namespace fit for this one's Trainer. It keeps its own hooks."""
    ours = namespace.LightningDataModule
    if not isinstance(datamodule, ours):
        # Our base must come before the other, since the Trainer looks for hooks that differ from it.
        both = type("Both", (ours, *(base for base in classes("LightningDataModule") if base is not ours)), {})
        datamodule.__class__ = type(type(datamodule).__name__, (type(datamodule), both), {})


@cache
def classes(path: str) -> tuple[type, ...]:
    """The class at a dotted path such as "callbacks.EarlyStopping", in every namespace that has it."""
    package, _, name = path.rpartition(".")
    homes = [import_module(f"{namespace.__name__}.{package}".rstrip(".")) for namespace in INSTALLED]
    return tuple(getattr(home, name) for home in homes if hasattr(home, name))


def is_a(thing: object, *paths: str) -> bool:
    """Whether an object is an instance of one of these Lightning classes, from either namespace. See `classes`."""
    return any(isinstance(thing, classes(path)) for path in paths)


def overrides(owner: object, hook: str) -> bool:
    """Whether a LightningModule or datamodule of either namespace has its own version of a hook. None has none."""
    bases = [base for base in (*classes("LightningModule"), *classes("LightningDataModule")) if isinstance(owner, base)]
    try:
        return any(is_overridden(hook, owner, base) for base in bases)
    except (AttributeError, ValueError):
        # It is a callable object without code to compare, or Lightning has no method of this name.
        return True


@contextmanager
def lightning_silenced() -> Iterator[None]:
    """Hide Lightning's tips and announcements."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning")
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def plain_attributes(trainer: object) -> dict[str, object]:
    """A Trainer's public numbers, flags and texts."""
    found = {}
    for name in dir(trainer):
        # Under DDP the first asks the other ranks. The second would build the training loader if there were none.
        if not name.startswith("_") and name not in ("log_dir", "estimated_stepping_batches"):
            with suppress(Exception):
                found[name] = getattr(trainer, name)
    return {name: value for name, value in found.items() if isinstance(value, bool | int | float | str | None)}


def local_environment(namespace: ModuleType) -> ClusterEnvironment:
    """A Trainer plugin that runs it as one local process. Without it, SLURM's variables make such a Trainer raise."""
    return import_module(f"{namespace.__name__}.plugins.environments").LightningEnvironment()


def callbacks_of_kind(callbacks: Iterable[Callback], kind: type[T]) -> list[T]:
    """Those that are instances of one of Lightning's callbacks, from either of its packages."""
    return [cast(T, each) for each in callbacks if is_a(each, f"callbacks.{kind.__name__}")]
