"""What copies lack of the user's strategy. Each trains on one device, with Lightning's own strategy for that."""

from pytorch_lightning import Trainer

from gencallbacks._compat.namespaces import classes
from gencallbacks._compat.private import BatchNorm, communication_hook

_STRATEGIES = (*classes("strategies.SingleDeviceStrategy"), *classes("strategies.DDPStrategy"))
_ACCELERATORS = tuple(kind for name in ("CPU", "CUDA", "MPS") for kind in classes(f"accelerators.{name}Accelerator"))


def strategy_parts(trainer: Trainer) -> list[str]:
    """The user's own classes in it. They could make another learner of the copies, which only a replay can rule out."""
    strategy = trainer.strategy
    parts = {"strategy": (strategy, _STRATEGIES), "accelerator": (strategy.accelerator, _ACCELERATORS)}
    return [f"your {name} {type(part).__name__}" for name, (part, known) in parts.items() if type(part) not in known]


def strategy_notes(trainer: Trainer) -> list[str]:
    """How one device differs from the user's several."""
    has_batch_norm = any(isinstance(part, BatchNorm) for part in trainer.lightning_module.modules())
    notes = []
    if trainer.world_size > 1 and has_batch_norm:
        notes.append("Copies train on one device, so BatchNorm sees the batches of all ranks together.")
    if communication_hook(trainer.strategy) is not None:
        notes.append("Copies train on one device, so their gradients do not pass through your `ddp_comm_hook`.")
    return notes
