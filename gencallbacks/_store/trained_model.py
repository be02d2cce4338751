"""Keeps each trained model's files its own. Fits that differ only in their seed have one study, but two models."""

from pathlib import Path

from gencallbacks._store.files import write_atomically
from gencallbacks._store.store import Store

WEIGHTS_FILE = "trained_model.pt"
_OWNER_FILE = ".model"


def store_for_model(store: Store, model: str, may_move: bool) -> Store:
    """The folder in which to report on the model with this digest.

    If the study's folder has another model, that is a folder beside it, which begins with the runs that are stored.
    A folder that the user has chosen may not move, so there the other model's weights are renamed.
    """
    with store.claim("model"):
        owner = store.path / _OWNER_FILE
        other = owner.read_text(encoding="utf-8") if owner.exists() else model
        if other != model and may_move:
            beside = Store(store.path.with_name(f"{store.path.name}-{model}"))
            for manifest in sorted(store.path.parent.glob(f"{store.path.name}*/manifest.json")):
                _take_runs(manifest.parent, beside.path)
            return beside
        if other != model and (weights := store.path / WEIGHTS_FILE).exists():
            weights.replace(weights.with_stem(f"{weights.stem}-{other}"))
        write_atomically(owner, model.encode())
    return store


def _take_runs(source: Path, target: Path) -> None:
    """Copy what the target lacks, unless the two were begun with different plans."""
    ours, theirs = (folder / "manifest.json" for folder in (target, source))
    if ours.exists() and ours.read_bytes() != theirs.read_bytes():
        return
    for pattern in ("manifest.json", "request.json", "pool.safetensors", "runs/*.safetensors"):
        for file in source.glob(pattern):
            if not (copy := target / file.relative_to(source)).exists():
                write_atomically(copy, file.read_bytes())
