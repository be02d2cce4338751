"""A frozen trunk computes the same from an example in every step of every run, so it is computed once.

The trunk's submodules get a `forward` that only notes the call, and returns a `_Deferred` tensor. Calls that follow one
another form a *chain*. When anything else touches the result, the chain's output is looked up or computed. So only what
leaves the trunk is kept, however the user's code calls its parts.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from gencallbacks._compat.private import COMPILED, flatten, has_forward_hook, unflatten, version_of
from gencallbacks._errors import EngineNotSupported
from gencallbacks._replaced import replaced
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.trunk_outputs import Outputs, Tensors
from gencallbacks._train.weights import changed, tensors

# With fewer weights, computing is as fast as looking up.
FEWEST_WEIGHTS = 50_000
_CALLS_BETWEEN_CHECKS = 32
_PLAIN = (bool, int, float, str, type(None))
_WITHOUT_WEIGHTS = tuple(f"torch.nn.modules.{kind}" for kind in ("activation", "pooling", "flatten", "linear"))
_is_paused = ContextVar("is_paused", default=False)


@contextmanager
def paused() -> Iterator[None]:
    """Within the block every trunk is really computed."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


def multiplied_weights(module: nn.Module) -> int:
    """The number of weights that a forward pass multiplies by. It only looks those of an embedding up."""
    parts = [part for part in module.modules() if not isinstance(part, nn.Embedding | nn.EmbeddingBag)]
    return sum(weight.numel() for part in parts for weight in part.parameters(recurse=False))


@dataclass
class FrozenTrunk:
    """The tensors that a forward pass uses before any trained one, and what this process has computed with them.

    Attributes:
        names: Those tensors. Without any, nothing is done.
        outputs: By a description of the chain. None for one that is no function of each example alone.
        has_effects: Whether a part was seen to change its input or an attribute. The trunk is then always computed.
    """

    names: frozenset[str] = frozenset()
    outputs: dict[str, Outputs | None] = field(default_factory=dict)
    has_effects: bool = False

    def __bool__(self) -> bool:
        return bool(self.names)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "outputs": {}}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.outputs.values() if each is not None)

    @contextmanager
    def reused(self, module: nn.Module, start: Mapping[str, np.ndarray], *, training: bool) -> Iterator[None]:
        """Within the block, the module's trunk is looked up for as long as its weights are those in `start`.

        Raises:
            EngineNotSupported: In a step of a `training`, if the trunk turns out to have changed in some other way.
        """
        lookup = _Lookup(self, training)
        with ExitStack() as undo:
            for name, part in module.named_modules() if self.names else ():
                own = {key: f"{name}.{key}" for key in tensors(part)}
                is_frozen = self.names.issuperset(own.values()) if own else type(part).__module__ in _WITHOUT_WEIGHTS
                is_compiled = COMPILED in name or isinstance(part, torch.jit.ScriptModule)
                if is_frozen and not is_compiled and "forward" not in vars(part):
                    initial = {key: start[whole] for key, whole in own.items()}
                    undo.enter_context(replaced(part, "forward", _Part(name, part, initial, lookup)))
            yield


class _Part:
    """The `forward` of one frozen submodule."""

    def __init__(self, name: str, module: nn.Module, start: Mapping[str, np.ndarray], lookup: "_Lookup") -> None:
        self.name, self.module, self.forward = name, module, module.forward
        self.weights, self._start, self._lookup = multiplied_weights(module), start, lookup
        self._versions: list[tuple[int, int]] | None = None
        self._is_at_start = False
        # For `inspect.signature`, by which libraries choose the arguments that they pass.
        self.__wrapped__ = self.forward

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module, such as an average of its weights, computes for itself."""
        return partial, (type(self.module).forward, self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_paused.get() or self._lookup.trunk.has_effects or not self._is_frozen():
            return self.forward(*_resolved(args), **_resolved(kwargs))
        given = args[0] if len(args) == 1 and not kwargs else None
        if isinstance(given, _Deferred) and given.value is None and given.chain.autocast == _autocast(given.chain):
            chain = replace(
                given.chain, parts=(*given.chain.parts, self), settings=given.chain.settings + self.settings()
            )
            if getattr(self.module, "inplace", False):
                given.chain = chain
                return given
            return self._lookup.result(chain)
        leaves, structure = flatten(_resolved((args, kwargs)))
        if not self._start or not _are_rows(leaves):
            return self.forward(*_resolved(args), **_resolved(kwargs))
        leaves = [leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]
        chain = _Chain((self,), leaves, structure, self.settings())
        return self._lookup.result(replace(chain, autocast=_autocast(chain)))

    def settings(self) -> str:
        """Its modes and other plain attributes, and those of its submodules."""
        values = [value for part in self.module.modules() for value in vars(part).values() if type(value) in _PLAIN]
        return repr([self.name, *values, *(weight.dtype for weight in self.module.parameters())])

    def _is_frozen(self) -> bool:
        live = [*self.module.parameters(), *self.module.buffers()]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in live):
            return False
        if any(has_forward_hook(part) for part in self.module.modules() if part is not self.module):
            return False
        versions = [(id(tensor), version_of(tensor)) for tensor in live]
        if versions != self._versions:
            self._versions = versions
            self._is_at_start = len(live) == len(self._start) and not changed(self._start, self.module)
        return self._is_at_start


@dataclass(frozen=True)
class _Chain:
    """Calls of frozen parts, each on the result of the one before. The first one's arguments are `leaves`."""

    parts: tuple[_Part, ...]
    leaves: list[Any]
    structure: Any
    settings: str
    autocast: torch.dtype | None = None

    @property
    def inputs(self) -> list[torch.Tensor]:
        return _tensors(self.leaves)

    def run(self, inputs: Tensors) -> Any:
        """What the parts really give for these tensors."""
        args, kwargs = unflatten(_with_tensors(self.leaves, inputs), self.structure)
        casting = torch.autocast(inputs[0].device.type, self.autocast, enabled=self.autocast is not None)
        with paused(), torch.no_grad(), casting:
            result = self.parts[0].forward(*args, **kwargs)
            for part in self.parts[1:]:
                result = part.forward(result)
        return result

    def attributes(self) -> list[Any]:
        """What the parts hold. It differs after a call that has left something behind."""
        values = [value for part in self.parts for each in part.module.modules() for value in vars(each).values()]
        return [v if type(v) in _PLAIN else (id(v), len(v) if type(v) in (list, dict) else 0) for v in values]


class _Deferred(torch.Tensor):
    """The result of a chain, which is not computed until a torch function gets it."""

    chain: _Chain
    value: torch.Tensor | None
    compute: Callable[[_Chain], torch.Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_resolved(args), **_resolved(kwargs or {}))


@dataclass
class _Checked:
    """A chain's result as one module gives it: its leaves and structure, and how often it was looked up."""

    leaves: list[Any]
    structure: Any
    calls: int = 0


class _Lookup:
    """Gives the results of one module's chains."""

    def __init__(self, trunk: FrozenTrunk, training: bool) -> None:
        self.trunk, self._training = trunk, training
        self._checked: dict[str, _Checked] = {}
        self._can_wait: dict[str, bool] = {}

    def result(self, chain: _Chain) -> Any:
        """Its result, which is deferred unless it is no single tensor, or is known to leave the trunk."""
        key = self._key(chain)
        if key not in self.trunk.outputs and key not in self._can_wait:
            self._can_wait[key] = self._tried(key, chain)
        if key in self.trunk.outputs or not self._can_wait[key]:
            return self._computed(chain)
        deferred = torch.empty(0, device="meta").as_subclass(_Deferred)
        deferred.chain, deferred.value, deferred.compute = chain, None, self._computed
        return deferred

    def _tried(self, key: str, chain: _Chain) -> bool:
        """Whether it gives one tensor, and may do so later. One that draws or leaves something behind is never kept."""
        before, randomness = chain.attributes(), Randomness(*(part.module for part in chain.parts))
        with torch.inference_mode(False):
            inputs = [each[[0, -1]] for each in chain.inputs]
            with randomness.preserved(), randomness.watched() as drew:
                result = chain.run(inputs)
        if chain.attributes() != before or any(map(version_of, inputs)):
            self.trunk.has_effects = True
        if drew() or self.trunk.has_effects:
            self.trunk.outputs[key] = None
        return type(result) is torch.Tensor

    def _key(self, chain: _Chain) -> str:
        arguments = [(leaf.dtype, leaf.ndim) if torch.is_tensor(leaf) else leaf for leaf in chain.leaves]
        device = chain.inputs[0].device
        # A GPU trains in TF32 and scores without.
        rounding = chain.autocast, device, self._training and device.type == "cuda"
        return f"{chain.settings} {arguments} {chain.structure} {rounding}"

    def _computed(self, chain: _Chain) -> Any:
        key, known = self._key(chain), self.trunk.outputs
        # Tensors from inference mode, in which Lightning validates, could not be trained on.
        with torch.inference_mode(False), torch.no_grad():
            if key not in known:
                known[key] = _outputs_if_by_row(chain)
            outputs = known[key]
            if outputs is None or not self._is_unchanged(key, chain, outputs):
                return chain.run([each.clone() for each in chain.inputs])
            checked = self._checked[key]
            found = outputs.of(chain.inputs, partial(_flat_result, chain), self.trunk.nbytes - outputs.nbytes)
        return unflatten(_with_tensors(checked.leaves, found), checked.structure)

    def _is_unchanged(self, key: str, chain: _Chain, outputs: Outputs) -> bool:
        """Whether the chain still gives what it did. That is tried at its first call, and then now and again."""
        checked = self._checked.get(key)
        if checked is None or checked.calls % _CALLS_BETWEEN_CHECKS == 0:
            inputs, expected = outputs.sample
            leaves, structure = flatten(chain.run([each.clone() for each in inputs]))
            if not _agree(_tensors(leaves), expected, chain):
                self.trunk.outputs[key] = None
                if self._training and checked is not None:
                    raise EngineNotSupported(f"the frozen `{chain.parts[0].name}` changed what it computes")
                return False
            checked = self._checked.setdefault(key, _Checked(leaves, structure))
        checked.calls += 1
        return True


def _outputs_if_by_row(chain: _Chain) -> Outputs | None:
    """A place for the chain's outputs. None if it is small, or mixes the rows of a batch."""
    if sum(part.weights for part in chain.parts) < FEWEST_WEIGHTS:
        return None
    two, three = ([each[rows] for each in chain.inputs] for rows in ([0, -1], [-1, -1, 0]))
    first, second = (flatten(chain.run(inputs))[0] for inputs in (two, three))
    if not (_are_rows(first, 2) and _are_rows(second, 3)):
        return None
    found = _tensors(first)
    return Outputs((two, found)) if _agree([each[[2, 0]] for each in _tensors(second)], found, chain) else None


def _agree(found: Tensors, expected: Tensors, chain: _Chain) -> bool:
    """Whether two results are equal up to rounding."""
    if [each.shape for each in found] != [each.shape for each in expected]:
        return False
    is_half = chain.autocast is not None or any(each.dtype in (torch.float16, torch.bfloat16) for each in expected)
    tolerance = 5e-2 if is_half else 1e-4 if expected[0].device.type == "cpu" else 5e-3
    pairs = [(first.float(), second.float()) for first, second in zip(found, expected, strict=True)]
    return all(bool((first - second).norm() <= tolerance * second.norm()) for first, second in pairs)


def _are_rows(leaves: Sequence[Any], count: int | None = None) -> bool:
    """Whether these are plain values, and dense tensors without a graph that all have one row for each example."""
    found = _tensors(leaves)
    if not found or not all(torch.is_tensor(leaf) or type(leaf) in _PLAIN for leaf in leaves):
        return False
    return all(
        type(each) is torch.Tensor
        and (each.layout, each.is_nested, each.requires_grad, each.device)
        == (torch.strided, False, False, found[0].device)
        and each.ndim > 0
        and each.numel() > 0
        and len(each) == (count or len(found[0]))
        for each in found
    )


def _autocast(chain: _Chain) -> torch.dtype | None:
    kind = chain.inputs[0].device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _flat_result(chain: _Chain, inputs: Tensors) -> list[torch.Tensor]:
    return _tensors(flatten(chain.run(inputs))[0])


def _tensors(leaves: Sequence[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in leaves if torch.is_tensor(leaf)]


def _with_tensors(leaves: Sequence[Any], others: Tensors) -> list[Any]:
    """The leaves, with the others in the places of their tensors."""
    left = iter(others)
    return [next(left) if torch.is_tensor(leaf) else leaf for leaf in leaves]


def _resolved(arguments: Any) -> Any:
    """Nested arguments, with the value of each deferred tensor in its place."""
    leaves, structure = flatten(arguments)
    deferred = [leaf for leaf in leaves if isinstance(leaf, _Deferred)]
    for leaf in deferred:
        if leaf.value is None:
            leaf.value = leaf.compute(leaf.chain)
    if not deferred:
        return arguments
    return unflatten([leaf.value if isinstance(leaf, _Deferred) else leaf for leaf in leaves], structure)
