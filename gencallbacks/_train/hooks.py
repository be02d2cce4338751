"""The user's hooks and callbacks. A copy gets them all, but for those that are known only to log, show or save."""

from collections.abc import Sequence

from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.namespaces import Callback, classes, is_a, overrides
from gencallbacks._compat.private import callbacks_of, datamodule_of
from gencallbacks._errors import SetupError

# The bare loop calls it as the first part of the step.
IN_THE_STEP = "on_after_batch_transfer"
_NOT_IN_A_COPY = ("on_test", "on_predict", "on_save_checkpoint", "on_load_checkpoint", "on_gpu")
_SHAPING = (
    *("backward", "configure_gradient_clipping", "log", "log_dict", "lr_scheduler_step", "optimizer_step"),
    *("optimizer_zero_grad", "transfer_batch_to_device"),
)
# These and their subclasses only show or save. A copy takes the batch size that was found, and the steps that fitted
# into the time.
_LEFT_OUT = (
    *("callbacks.ProgressBar", "callbacks.ModelSummary", "callbacks.BasePredictionWriter", "cli.SaveConfigCallback"),
    *("callbacks.OnExceptionCheckpoint", "callbacks.BatchSizeFinder", "callbacks.Timer"),
)
# These only log, but a class that is derived from one may do more.
_MONITORS = ("callbacks.LearningRateMonitor", "callbacks.DeviceStatsMonitor", "callbacks.ThroughputMonitor")
_REPORTING_PACKAGES = {
    *("gencallbacks", "wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "dvclive"),
    *("optuna", "optuna_integration", "ray"),
}


def own_hooks(module: LightningModule, datamodule: object) -> list[str]:
    """The hooks that the two override, and that a fit calls beside the steps."""
    return [
        name
        for owner, base in ((module, "LightningModule"), (datamodule, "LightningDataModule"))
        for name in dir(classes(base)[0])
        if name in _SHAPING or (name.startswith("on_") and not name.startswith((*_NOT_IN_A_COPY, IN_THE_STEP)))
        if owner is not None and (name in vars(owner) or overrides(owner, name))
    ]


def runs_users_code(module: LightningModule, datamodule: object, callbacks: Sequence[Callback]) -> bool:
    """Whether a fit with these runs code of the user's beside the steps: a hook, or a callback."""
    return bool(own_hooks(module, datamodule)) or not all(map(is_lightnings, callbacks))


def callbacks_for_copies(trainer: Trainer, module: LightningModule, wanted: Sequence[str]) -> list[Callback]:
    """The Trainer's callbacks that copies get. `wanted` names some that they get in any case.

    They get a checkpointer only if there is a hook or callback that could read what it has saved.
    """
    everything = callbacks_of(trainer)
    names = [type(callback).__name__ for callback in everything]
    unknown = [name for name in wanted if name not in names]
    if unknown:
        raise SetupError(f"`copy_callbacks` names {unknown[0]}, but the Trainer's callbacks are {', '.join(names)}.")
    ours = [type(each).__name__ for each in everything if is_ours(each) and type(each).__name__ in wanted]
    if ours:
        raise SetupError(f"{ours[0]} measures your own fit, and has no use in a copy. Take it out of `copy_callbacks`.")
    copied = [each for each in everything if type(each).__name__ in wanted or not _only_reports(each)]
    if wanted or overrides(module, "teardown") or runs_users_code(module, datamodule_of(trainer), copied):
        return copied
    return [each for each in copied if not is_a(each, "callbacks.Checkpoint")]


def is_lightnings(callback: object) -> bool:
    """Whether a callback runs only Lightning's code."""
    package = type(callback).__module__.partition(".")[0]
    return package in ("lightning", "pytorch_lightning") and not is_a(callback, "callbacks.LambdaCallback")


def is_ours(callback: object) -> bool:
    return any(base.__module__.startswith("gencallbacks._callbacks") for base in type(callback).__mro__)


def _only_reports(callback: object) -> bool:
    is_monitor = is_a(callback, *_MONITORS) and is_lightnings(callback)
    package = type(callback).__module__.partition(".")[0]
    return is_monitor or package in _REPORTING_PACKAGES or is_ours(callback) or is_a(callback, *_LEFT_OUT)
