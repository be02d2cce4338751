"""Finds the plugins of the user's Trainer that copies do not get. A copy's Trainer has only the `precision` string."""

from importlib import import_module
from typing import Any

from gencallbacks._compat.namespaces import classes
from gencallbacks._compat.private import communication_hook
from gencallbacks._study.fingerprint import digest
from gencallbacks._train.learner import Learner

_STRATEGIES = (*classes("strategies.SingleDeviceStrategy"), *classes("strategies.DDPStrategy"))
_ACCELERATORS = tuple(kind for name in ("CPU", "CUDA", "MPS") for kind in classes(f"accelerators.{name}Accelerator"))


def plugin_notes(learner: Learner) -> list[str]:
    """A note for the report that names them, if there are any."""
    strategy, lacking = learner.parent.strategy, []
    plugin, standard = strategy.precision_plugin, _standard_precision(learner)
    if type(plugin) is not type(standard):
        lacking.append(f"your precision plugin {type(plugin).__name__}")
    elif digest(_settings(plugin)) != digest(_settings(standard)):
        lacking.append(f"the settings of your precision plugin {type(plugin).__name__}")
    if type(strategy) not in _STRATEGIES:
        lacking.append(f"your strategy {type(strategy).__name__}")
    if communication_hook(strategy) is not None:
        lacking.append("your strategy's `ddp_comm_hook`")
    if type(strategy.accelerator) not in _ACCELERATORS:
        lacking.append(f"your accelerator {type(strategy.accelerator).__name__}")
    note = (
        f"Copies train without {' and '.join(lacking)}. If that shapes training, their figures describe another "
        "learner than yours. `Study` trains with your own Trainer."
    )
    return [note] if lacking else []


def _settings(plugin: Any) -> dict[str, Any]:
    """A precision plugin's attributes. Its loss scale is left out, since a checkpoint restores that."""
    scaler = getattr(plugin, "scaler", None)
    scaling = {} if scaler is None else scaler.state_dict()
    return {
        **vars(plugin),
        "scaler": [value for name, value in scaling.items() if "factor" in name or "interval" in name],
    }


def _standard_precision(learner: Learner) -> Any:
    """The plugin that Lightning makes of the learner's `precision` string."""
    plugins = import_module(f"{learner.namespace.__name__}.plugins.precision")
    precision, on_cpu = learner.settings.precision, learner.device.type == "cpu"
    if precision in ("16-mixed", "bf16-mixed"):
        # The device of an accelerator's plugin is only what `torch.autocast` calls it.
        device = "cpu" if on_cpu else getattr(learner.parent.strategy.precision_plugin, "device", learner.device.type)
        return plugins.MixedPrecision("bf16-mixed" if on_cpu else precision, device)
    if precision in ("16-true", "bf16-true"):
        return plugins.HalfPrecision(precision)
    return plugins.DoublePrecision() if precision == "64-true" else plugins.Precision()
