"""What the bare loop can train. A trial covers only the first steps, so whatever could act later is ruled out here."""

import inspect
from typing import Any

from torch.nn.parameter import is_lazy

from gencallbacks._compat.namespaces import overrides
from gencallbacks._errors import EngineNotSupported
from gencallbacks._train.copies import Copies
from gencallbacks._train.learner import Learner
from gencallbacks._train.logging_hooks import notes_of, notes_of_validation, read_note

_NOT_IN_A_COPY = ("on_test", "on_predict", "on_save_checkpoint", "on_load_checkpoint", "on_gpu")
# The loop calls it as the first part of the step.
IN_THE_STEP = "on_after_batch_transfer"
_SHAPING = (
    *("backward", "configure_gradient_clipping", "log", "log_dict", "lr_scheduler_step", "optimizer_step"),
    *("optimizer_zero_grad", "transfer_batch_to_device", "on_before_batch_transfer"),
    *("on_validation_model_eval", "on_validation_model_train", "on_validation_model_zero_grad"),
)
_PRECISIONS = ("32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true")


def check_loop_can_train(copies: Copies) -> None:
    """Raise `EngineNotSupported` if anything but the step and the optimiser shapes the training."""
    learner = copies.learner
    settings, module = learner.settings, learner.template
    obstacles = {
        f"copies need the callback {type(next(iter(learner.callbacks), None)).__name__}": learner.callbacks,
        "you have asked for validation": learner.forced_validate,
        "the optimisation is manual": not module.automatic_optimization,
        "the step takes its own batches": "dataloader_iter" in inspect.signature(module.training_step).parameters,
        f"the precision is {settings.precision}": settings.precision not in _PRECISIONS,
        "the module has lazy layers": any(map(is_lazy, module.parameters())),
        "the loader comes from `loader_factory`": copies.data.factory,
    }
    for reason, applies in obstacles.items():
        if applies:
            raise EngineNotSupported(reason)
    skipped_notes(learner)


def skipped_hooks(learner: Learner) -> list[tuple[Any, str]]:
    """The hooks that a plain fit calls and the bare loop does not, each after the module or datamodule that has it."""
    bases = (learner.namespace.LightningModule, learner.namespace.LightningDataModule)
    return [
        (owner, name)
        for owner, base in zip((learner.template, learner.datamodule), bases, strict=True)
        for name in dir(base)
        if name in _SHAPING or (name.startswith("on_") and not name.startswith((*_NOT_IN_A_COPY, IN_THE_STEP)))
        if owner is not None and (name in vars(owner) or overrides(owner, name))
    ]


def skipped_notes(learner: Learner) -> set[str]:
    """The module's attributes that those hooks and validation would change. Raises if they may do more than log."""
    found = notes_of_validation(learner.template) if learner.validate else set()
    if found is None:
        raise EngineNotSupported("validation may shape the training")
    for owner, name in skipped_hooks(learner):
        if name in _SHAPING or (notes := notes_of(owner, name)) is None:
            raise EngineNotSupported(f"the training has its own `{name}`")
        found |= notes
    if name := read_note(learner.template, found):
        raise EngineNotSupported(f"the step acts on `{name}`, which a hook or validation changes")
    return found
