"""The settings of the networks, criteria and functions that a module holds, which its hyperparameters need not show.

Only attributes that are already there are read, so none of the user's code runs.
"""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from types import BuiltinFunctionType, FunctionType

from torch import nn
from torch.nn.parameter import is_lazy

# Each of the sizes follows from the layer before.
_SKIPPED = ("training", "inplace", "in_features", "in_channels", "num_features")
_CLASS_WEIGHTS = ("weight", "pos_weight")


def settings_of_parts(module: nn.Module) -> dict[str, object]:
    """The settings by the names that the module's code uses, as in "self.criterion.label_smoothing".

    Layers of one class share an entry, so a deep network has no more entries than a shallow one.

    >>> task = nn.ModuleDict({"net": nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.1), nn.Linear(8, 2))})
    >>> for name, value in settings_of_parts(task).items():
    ...     print(name, value)
    self.net Sequential
    self.net.parameters 66
    self.net.layers 2 Linear, 1 Dropout
    self.net.Linear.out_features 8, 2
    self.net.Dropout.p 0.1
    """
    found = dict(_functions(module))
    for name, part in module.named_children():
        # A compiled network is the one that it wraps.
        part = dict(part.named_children()).get("_orig_mod", part)
        if not _is_metric(part):
            found.update({name: type(part).__name__, **{f"{name}.{key}": value for key, value in _described(part)}})
    return {f"self.{name}": value for name, value in found.items()}


def _described(part: nn.Module) -> Iterator[tuple[str, object]]:
    yield from _attributes(part)
    weights = [weight for weight in part.parameters() if not is_lazy(weight)]
    if weights:
        yield "parameters", sum(weight.numel() for weight in weights)
    frozen = sum(weight.numel() for weight in weights if not weight.requires_grad)
    if frozen:
        yield "frozen", frozen
    kinds: dict[str, list[nn.Module]] = {}
    for layer in part.modules():
        if layer is not part and not _is_metric(layer) and type(layer) not in (nn.Sequential, nn.ModuleList):
            kinds.setdefault(type(layer).__name__, []).append(layer)
    if kinds:
        yield "layers", ", ".join(f"{len(layers)} {kind}" for kind, layers in kinds.items())
    for kind, layers in kinds.items():
        values: dict[str, list[object]] = {}
        for key, value in (item for layer in layers for item in _attributes(layer)):
            values.setdefault(key, []).append(value)
        yield from ((f"{kind}.{key}", _in_short(each)) for key, each in values.items())


def _attributes(layer: nn.Module) -> Iterator[tuple[str, object]]:
    """A layer's numbers and functions. Texts count only in torch's own classes, since yours may be private."""
    of_torch = type(layer).__module__.startswith("torch.nn.")
    for name, value in vars(layer).items():
        numbers = value if type(value) in (tuple, list) and value else [value]
        readable = all(isinstance(each, int | float) for each in numbers) or (of_torch and isinstance(value, str))
        if readable and name not in _SKIPPED and not name.startswith("_"):
            yield name, value
    yield from _functions(layer)
    if type(layer).__name__.endswith("Loss"):
        for name, tensor in layer.named_buffers(recurse=False):
            if name in _CLASS_WEIGHTS and not tensor.is_meta:
                yield name, [float(f"{value:.4g}") for value in tensor.flatten()[:20].tolist()]


def _functions(owner: nn.Module) -> Iterator[tuple[str, object]]:
    """The names of the functions among the attributes, with the numbers that a `partial` gives them."""
    for name, value in vars(owner).items():
        function, given = (value.func, value.keywords) if type(value) is partial else (value, {})
        # An attribute that replaces a method was put there by a tool, such as a compiler or a profiler.
        if type(function) in (FunctionType, BuiltinFunctionType) and name[:1] != "_" and not hasattr(type(owner), name):
            yield name, function.__name__
            yield from ((f"{name}.{key}", each) for key, each in given.items() if isinstance(each, int | float))


def _in_short(values: list[object]) -> object:
    """One value if all are equal, and else a text in which repeats are counted.

    >>> _in_short([0.1, 0.1]), _in_short([64, 64, 64, 10])
    (0.1, '64 (3 times), 10')
    """
    runs = [(value, len(list(same))) for value, same in groupby(values)]
    if len(runs) == 1:
        return values[0]
    return ", ".join(f"{value} ({count} times)" if count > 1 else str(value) for value, count in runs)


def _is_metric(part: nn.Module) -> bool:
    return any(base.__module__.startswith("torchmetrics") for base in type(part).__mro__)
