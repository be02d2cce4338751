"""Which weights the user ships, and how far their validation data had a say in them."""

from dataclasses import dataclass
from typing import TypeVar

import fsspec
import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint, Timer

from gencallbacks._compat.namespaces import callbacks_of_kind
from gencallbacks._compat.private import batches_done, callbacks_of
from gencallbacks._errors import describe, log
from gencallbacks._examples.heldout import HeldoutSource
from gencallbacks._loaders.spec import is_indexed, unwrap_subsets
from gencallbacks._state.weights import State, on_disk, tensors, uncompiled_name
from gencallbacks._train.settings import is_plateau
from gencallbacks._train.validation_watch import ValidationWatch

_Monitor = TypeVar("_Monitor", EarlyStopping, ModelCheckpoint)


@dataclass(frozen=True)
class SelectedWeights:
    """The weights that the user will go on with.

    Attributes:
        weights: "checkpoint" for one that a `ModelCheckpoint` kept, and else "last".
        state: Those of the checkpoint, unless they are the last ones anyway.
        note: What the report must say about it.
    """

    weights: str = "last"
    state: State | None = None
    note: str = ""


def selected_weights(trainer: Trainer, module: LightningModule, last: State) -> SelectedWeights:
    """The checkpoint that the first monitoring `ModelCheckpoint` has kept. `last` has the final weights."""
    keeper = next((each for each in _monitoring(trainer, ModelCheckpoint) if each.best_model_path), None)
    if keeper is None:
        return SelectedWeights()
    try:
        # The user's own training wrote it, and it holds their hyperparameters as objects.
        with fsspec.open(keeper.best_model_path) as file:
            saved = torch.load(file, map_location="cpu", weights_only=False)
    except Exception as error:
        log.warning("The kept checkpoint cannot be read.", exc_info=True)
        return SelectedWeights(
            note=f"Your kept checkpoint cannot be read ({describe(error)}), so the last weights are measured."
        )
    live = tensors(module)
    state = {uncompiled_name(name): value for name, value in saved["state_dict"].items()}
    known = {uncompiled_name(name) for name in module.state_dict()}
    # A checkpoint may leave out what is frozen, or hold more. If it does both, the module has been rebuilt since.
    renamed = state.keys() - known and known - state.keys()
    state = {name: value for name, value in state.items() if name in live}
    if renamed or not state:
        return SelectedWeights(
            note="Your kept checkpoint names its weights in another way, so the last ones are measured."
        )
    kept = on_disk({name: value.to(live[name].dtype) for name, value in state.items()})
    if all(np.array_equal(array, last.get(name)) for name, array in kept.items()):  # type: ignore[arg-type]
        return SelectedWeights("checkpoint")
    epoch = f"epoch {saved['epoch'] + 1} of {max(trainer.current_epoch, saved['epoch'] + 1)}"
    return SelectedWeights(
        "checkpoint", kept, f"Your model is the checkpoint that was kept for `{keeper.monitor}`, from {epoch}."
    )


def steering(trainer: Trainer, heldout: HeldoutSource, watch: ValidationWatch, resumed: bool) -> tuple[str, int]:
    """What the held-out data steered, if anything, and by what a certificate must divide its delta. 0 allows none."""
    if heldout.against == "test" and not _overlaps_validation(heldout):
        return "", 1
    if any(is_plateau(each) and _is_validation(each.monitor) for each in trainer.lr_scheduler_configs):
        return "a plateau schedule", 0
    if watch.acted:
        return "your own code, which changes a weight, a learning rate or an attribute after validating", 0
    if watch.validations and trainer.should_stop and not stopped_early(trainer) and not ran_out_of_time(trainer):
        return "your own code, which stopped the fit", 0
    stops = any(_is_validation(each.monitor) for each in _monitoring(trainer, EarlyStopping))
    keeps = any(_is_validation(each.monitor) for each in _monitoring(trainer, ModelCheckpoint))
    # Before a resumption, validation may have come after every batch.
    count = batches_done(trainer) if resumed else max(watch.validations, 1)
    # Early stopping has no fixed number of candidates. Giving the k-th the share 1 / (k (k + 1)) covers any number.
    return ("early stopping", count * (count + 1)) if stops else ("the checkpointing", count) if keeps else ("", 1)


def stopped_early(trainer: Trainer) -> bool:
    return any(each.stopped_epoch for each in callbacks_of_kind(callbacks_of(trainer), EarlyStopping))


def ran_out_of_time(trainer: Trainer) -> bool:
    timers = callbacks_of_kind(callbacks_of(trainer), Timer)
    return any(left is not None and left <= 0 for left in (timer.time_remaining() for timer in timers))


def _monitoring(trainer: Trainer, kind: type[_Monitor]) -> list[_Monitor]:
    return [each for each in callbacks_of_kind(callbacks_of(trainer), kind) if each.monitor is not None]


def _is_validation(metric: str | None) -> bool:
    """Whether a metric may come from the validation data. Lightning does not record where one was logged."""
    return metric not in ("step", "global_step", "epoch") and not (metric or "").lower().startswith("train")


def _overlaps_validation(heldout: HeldoutSource) -> bool:
    """Whether a test loader draws examples that the validation draws from the same dataset."""
    loaders = heldout.validation
    loaders = (
        loaders.values() if isinstance(loaders, dict) else loaders if isinstance(loaders, list | tuple) else [loaders]
    )
    ours = _source(heldout.loader)
    for theirs in map(_source, loaders):
        if ours[0] is theirs[0] and (ours[1] is None or theirs[1] is None or np.isin(ours[1], theirs[1]).any()):
            return True
    return False


def _source(loader: object) -> tuple[object, np.ndarray | None]:
    """What a loader's Subsets wrap, and its indices there if it has any."""
    dataset = getattr(loader, "dataset", loader)
    if not (is_indexed(dataset) and hasattr(dataset, "indices")):
        return dataset, None
    return unwrap_subsets(dataset, np.arange(len(dataset)))
