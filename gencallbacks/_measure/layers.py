"""Splits a module's weights into layers, the units for which a study reports its per-layer numbers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from gencallbacks._compat.private import COMPILED
from gencallbacks._errors import SetupError
from gencallbacks._state.weights import is_continuous, sizes_of, tensors, uncompiled_name
from gencallbacks._validation import plain

Patterns = Sequence[str] | Mapping[str, str | Sequence[str]] | None

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_LISTS = (nn.ParameterList, nn.ParameterDict)


@dataclass(frozen=True)
class LayerSpec:
    """One layer, by the names of its parts.

    Attributes:
        name: The layer's name in the report.
        weights: The tensors that training changes.
    """

    name: str
    weights: tuple[str, ...]


def checked_patterns(layers: object) -> Patterns:
    """The `layers` argument as None, a list of patterns, or a dict of such lists. Else raises `SetupError`."""
    if layers is None:
        return None
    given = plain([layers] if isinstance(layers, str) else layers)
    groups = list(given.values()) if isinstance(given, Mapping) else [given]
    listed = [[group] if isinstance(group, str) else group for group in groups]
    if not listed or not all(isinstance(g, Sequence) and g and all(isinstance(p, str) for p in g) for g in listed):
        raise SetupError(
            '`layers` must be a list of name patterns such as ["encoder.*", "head"], or a dict from a name to its '
            f"patterns, not {given!r}."
        )
    return dict(zip(given, map(list, listed), strict=True)) if isinstance(given, Mapping) else list(given)


def find_layers(
    module: nn.Module,
    patterns: Patterns,
    moved: Collection[str] = (),
    order: Sequence[str] = (),
    doubles: Collection[str] = (),
) -> list[LayerSpec]:
    """The layers that training can change, in the order of first use.

    Args:
        module: The model.
        patterns: The user's choice or grouping, or None for one layer per block.
        moved: Tensors that count even though they need no gradient, because training changed them.
        order: Tensor names in the order in which the forward pass uses them; by default, as they were defined.
        doubles: Tensors that are left out unless the patterns name them, since they only repeat others.
    """
    parameters = {uncompiled_name(name): parameter for name, parameter in module.named_parameters()}
    weights = [name for name, parameter in parameters.items() if parameter.requires_grad or name in moved]
    buffers = [uncompiled_name(name) for name, _ in module.named_buffers()]
    # A learner without gradients may keep what it learns in a buffer, outside of any layer with parameters.
    owners = {name.rpartition(".")[0] for name in weights} - {""}
    weights += [
        name
        for name, tensor in tensors(module).items()
        if name in buffers and name in moved and name in order and is_continuous(tensor)
        if "running_" not in name and not any(name.startswith(f"{owner}.") for owner in owners)
    ]
    weights = [name for name in weights if patterns is not None or name not in doubles]
    modules = {uncompiled_name(name): part for name, part in module.named_modules()}
    rank = {name: index for index, name in enumerate(dict.fromkeys([*order, *weights]))}

    def inside(names: Sequence[str], paths: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in names if any(name == path or name.startswith(f"{path}.") for path in paths))

    def first_use(paths: Sequence[str]) -> int:
        return min(rank[name] for name in inside(weights, paths))

    groups = _blocks(modules, weights) if patterns is None else _matches(patterns, [*modules, *weights], weights)
    groups = {name: [path for path in paths if inside(weights, [path])] for name, paths in groups.items()}
    ordered = sorted(((name, paths) for name, paths in groups.items() if paths), key=lambda group: first_use(group[1]))
    merged: list[tuple[str, list[str]]] = []
    for name, paths in ordered:
        if patterns is None and merged and _is_norm(modules.get(name)):
            merged[-1][1].extend(paths)
        else:
            merged.append((name, sorted(paths, key=lambda path: first_use([path]))))
    layers = [LayerSpec(name, inside(weights, paths)) for name, paths in merged]
    claimed = [name for layer in layers for name in layer.weights]
    twice = [name for name in set(claimed) if claimed.count(name) > 1]
    if twice:
        raise SetupError(f"`layers` puts {min(twice)} in two layers. Make the patterns exclude each other.")
    return layers


def sizes_of_layers(module: nn.Module, layers: Sequence[LayerSpec]) -> dict[str, int]:
    """The number of weights in each layer."""
    sizes = sizes_of(module)
    return {layer.name: sum(sizes[name] for name in layer.weights) for layer in layers}


def _blocks(modules: dict[str, nn.Module], weights: Sequence[str]) -> dict[str, list[str]]:
    """The default layers, by name: one for each of `_units`, and one for each weight outside of them."""
    units = list(_units("", modules[""], is_block=False))
    covered = tuple(f"{unit}." for unit in units)
    return {path: [path] for path in [*units, *(name for name in weights if not name.startswith(covered))]}


def _units(path: str, module: nn.Module, is_block: bool) -> Iterator[str]:
    """The paths of the modules that stay whole: those without weighted parts, and a deep model's repeated blocks."""
    module = getattr(module, COMPILED, module)
    children = _weighted_children(module)
    whole = not children or is_parametrized(module) or isinstance(module, nn.MultiheadAttention)
    if path and not isinstance(module, _CONTAINERS + _LISTS) and (whole or (is_block and not _holds_blocks(module))):
        yield path
        return
    for name, child in children.items():
        yield from _units(f"{path}.{name}".lstrip("."), child, isinstance(module, _CONTAINERS) and len(children) > 1)


def _holds_blocks(module: nn.Module) -> bool:
    """Whether a module has a container of several composite blocks inside, as a ResNet's stage does."""
    containers = [part for part in module.modules() if isinstance(part, _CONTAINERS)]
    lists = [[child for child in _weighted_children(part).values() if _is_composite(child)] for part in containers]
    return any(len(blocks) > 1 for blocks in lists)


def _is_composite(module: nn.Module) -> bool:
    """Whether a module is built from weighted submodules, and is more than a container of them."""
    return bool(_weighted_children(module)) and not isinstance(module, _CONTAINERS) and not is_parametrized(module)


def _weighted_children(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if any(True for _ in child.parameters())}


def _is_norm(module: nn.Module | None) -> bool:
    """Whether a module is a normalisation layer. It goes by name, since a custom RMSNorm has no telling base class."""
    return module is not None and "Norm" in type(module).__name__ and not _weighted_children(module)


def _matches(
    patterns: Sequence[str] | Mapping[str, Sequence[str]], paths: Sequence[str], weights: Sequence[str]
) -> dict[str, list[str]]:
    """The paths in each layer that the user's patterns choose.

    In a list, each outermost match of a pattern is a layer. In a dict, all matches of an entry form one.
    """

    def outermost(pattern: str) -> list[str]:
        found = [path for path in dict.fromkeys(paths) if path and fnmatchcase(path, pattern)]
        found = [path for path in found if not any(path.startswith(f"{other}.") for other in found)]
        if not any(name == path or name.startswith(f"{path}.") for path in found for name in weights):
            known = list(dict.fromkeys(name.rpartition(".")[0] or name for name in weights))
            raise SetupError(
                f"`layers` has the pattern {pattern!r}, which matches nothing that is trained. The model has: "
                f"{', '.join(known[:20])}{', ...' if len(known) > 20 else ''}."
            )
        return found

    if isinstance(patterns, Mapping):
        return {name: [path for pattern in group for path in outermost(pattern)] for name, group in patterns.items()}
    return {path: [path] for pattern in patterns for path in outermost(pattern)}
