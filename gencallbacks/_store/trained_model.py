"""Finds the folder for a trained model. Stored runs serve it only if its fit repeats the one that began them."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from gencallbacks._course import Course
from gencallbacks._errors import SetupError, warn
from gencallbacks._store.files import write_atomically
from gencallbacks._store.store import OWNER_FILE, STUDY_FILES, WEIGHTS_FILE, Store

_EARLIER = "earlier-"


def store_for_model(store: Store, model: str, course: Course, may_move: bool) -> Store:
    """The folder in which to report on the model with this digest, whose fit took this course.

    If the study's folder has another model, that is a folder beside it. A folder that the user has chosen may not move,
    so there the other model's weights are renamed, or its whole study is set aside.
    """

    def serves(folder: Path) -> bool:
        with suppress(SetupError):
            return model in _owners(folder) or course.repeats(Course.of(Store(folder).manifest.course))
        return False

    with store.claim("model"):
        owners, is_stale = _owners(store.path), store.exists() and not serves(store.path)
        if model in owners:
            return store
        if may_move and (owners or is_stale):
            return _beside(store, model, serves)
        weights = store.path / WEIGHTS_FILE
        if is_stale:
            store = set_aside(store, "Your fit took another course than the one that began the study")
        elif owners and weights.exists():
            weights.replace(weights.with_stem(f"{weights.stem}-{owners[0]}"))
        write_atomically(store.path / OWNER_FILE, model.encode())
    return store


def add_owner(store: Store, model: str) -> None:
    """Note another digest of the folder's model, whose weights the user's last hooks have changed."""
    owners = _owners(store.path)
    if model not in owners:
        write_atomically(store.path / OWNER_FILE, " ".join([*owners, model]).encode())


def set_aside(store: Store, why: str) -> Store:
    """Move a study into a folder inside its own, and return the store of the emptied one."""
    names = ("manifest.json", *STUDY_FILES, WEIGHTS_FILE, f"trained_model-{8 * '[0-9a-f]'}.pt", OWNER_FILE)
    files = [file for name in names for file in store.path.glob(name)]
    with ExitStack() as held:
        for lock in store.path.glob(".locks/*-*"):
            if not held.enter_context(store.claim(lock.name, 0)):
                raise SetupError(f"{why} in {store.path}, on which another process is at work. Choose another `out`.")
        folders = (store.path / f"{_EARLIER}{number}" for number in count(1))
        earlier = next(folder for folder in folders if not folder.exists())
        earlier.mkdir()
        # Without its manifest, what is left after a kill is refused and not mixed with new runs.
        for file in files:
            file.rename(earlier / file.name)
    warn(f"{why} in {store.path}, so a new one starts there. The earlier study is now in {earlier}.")
    return Store(store.path)


def _owners(folder: Path) -> list[str]:
    file = folder / OWNER_FILE
    return file.read_text(encoding="utf-8").split() if file.exists() else []


def _beside(store: Store, model: str, serves: Callable[[Path], bool]) -> Store:
    """The model's own folder, which begins with the stored runs that serve it."""
    folders = sorted(store.path.parent.glob(f"{store.path.name}*"))
    own = next((each for each in folders if model in _owners(each)), store.path.with_name(f"{store.path.name}-{model}"))
    for folder in filter(serves, folders):
        _take_runs(folder, own)
    beside = Store(own)
    add_owner(beside, model)
    return beside


def _take_runs(source: Path, target: Path) -> None:
    """Copy what the target lacks, unless the two were begun with different plans."""
    ours, theirs = (folder / "manifest.json" for folder in (target, source))
    if not theirs.exists() or (ours.exists() and ours.read_bytes() != theirs.read_bytes()):
        return
    for pattern in ("manifest.json", "request.json", "pool.safetensors", "runs/*.safetensors"):
        for file in source.glob(pattern):
            copy = target / file.relative_to(source)
            if not copy.exists():
                write_atomically(copy, file.read_bytes())
