"""What the bare loop can train. A trial covers only the first steps, so whatever could act later is ruled out here."""

import inspect

from torch.nn.parameter import is_lazy

from gencallbacks._errors import EngineNotSupported
from gencallbacks._train.copies import Copies
from gencallbacks._train.hooks import own_hooks

_PRECISIONS = ("32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true")
_PLUGINS = ("Precision", "DoublePrecision", "HalfPrecision", "MixedPrecision")


def check_loop_can_train(copies: Copies) -> None:
    """Raise `EngineNotSupported` if anything but the step and the optimiser could shape the training."""
    learner, plugin = copies.learner, copies.learner.precision_plugin
    module, callbacks = learner.template, [type(callback).__name__ for callback in learner.callbacks]
    hooks = own_hooks(module, learner.datamodule)
    is_lightnings = type(plugin).__module__.startswith(learner.namespace.__name__) and type(plugin).__name__ in _PLUGINS
    obstacles = {
        f"the training has its own `{', '.join(hooks[:1])}`": hooks,
        f"copies need the callback {', '.join(callbacks[:1])}": callbacks,
        "you have asked for validation": learner.validate,
        "validation changes more than metrics": learner.validation_acts and learner.validate is None,
        "the optimisation is manual": not module.automatic_optimization,
        "the step takes its own batches": "dataloader_iter" in inspect.signature(module.training_step).parameters,
        f"the precision is {learner.settings.precision}": learner.settings.precision not in _PRECISIONS,
        "the precision plugin is your own": not is_lightnings or any(map(callable, vars(plugin).values())),
        "the module has lazy layers": any(map(is_lazy, module.parameters())),
        "the loader comes from `loader_factory`": copies.data.factory,
        "the batches come from your own sampler, or from several or reloaded loaders": not copies.data.is_plain,
    }
    for reason, applies in obstacles.items():
        if applies:
            raise EngineNotSupported(reason)
