"""A frozen trunk computes the same from an example in every step of every run, so it is computed once.

The trunk's submodules get a `forward` that only notes the call, and returns a `_Deferred` tensor. Calls that follow one
another form a `Chain`. When anything else touches the result, the chain's output is looked up or computed. So only what
leaves the trunk is kept, however the user's code calls its parts.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import nn

from gencallbacks._compat.private import COMPILED, TreeSpec, flatten, has_forward_hook, unflatten, version_of
from gencallbacks._errors import EngineNotSupported
from gencallbacks._replaced import replaced
from gencallbacks._state.memory import failure_ignored
from gencallbacks._state.weights import changed, tensors
from gencallbacks._trunk.chain import PLAIN, Chain, Link, are_rows, is_paused, tensors_among, with_tensors
from gencallbacks._trunk.outputs import Outputs, distinct_rows

# With fewer weights, computing is as fast as looking up.
_FEWEST_WEIGHTS = 50_000
# Fewer different examples do not show whether a chain mixes them.
_FEWEST_TESTED = 3
_CALLS_BETWEEN_CHECKS = 32
_WITHOUT_WEIGHTS = tuple(f"torch.nn.modules.{kind}" for kind in ("activation", "pooling", "flatten", "linear"))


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

    def __getstate__(self) -> dict[str, object]:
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
            if self.names:
                for name, part in module.named_modules():
                    own = {key: f"{name}.{key}" for key in tensors(part)}
                    is_frozen = (
                        self.names.issuperset(own.values()) if own else type(part).__module__ in _WITHOUT_WEIGHTS
                    )
                    is_compiled = COMPILED in name or isinstance(part, torch.jit.ScriptModule)
                    if is_frozen and not is_compiled and "forward" not in vars(part):
                        initial = {key: start[whole] for key, whole in own.items()}
                        undo.enter_context(replaced(part, "forward", _Part(name, part, initial, lookup)))
            yield


class _Part:
    """The `forward` of one frozen submodule."""

    def __init__(self, name: str, module: nn.Module, start: Mapping[str, np.ndarray], lookup: "_Lookup") -> None:
        self._link, self._module = Link(name, module, module.forward, _multiplied_weights(module)), module
        self._start, self._lookup = start, lookup
        self._versions: list[tuple[int, int]] | None = None
        self._is_at_start = False
        # For `inspect.signature`, by which libraries choose the arguments that they pass.
        self.__wrapped__ = module.forward

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the module, such as an average of its weights, computes for itself."""
        return partial, (type(self._module).forward, self._module)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if is_paused.get() or self._lookup.trunk.has_effects or not self._is_frozen():
            return self._link.forward(*_resolved(args), **_resolved(kwargs))
        if len(args) == 1 and not kwargs and _is_waiting(args[0]):
            return self._continued(args[0])
        leaves, structure = flatten(_resolved((args, kwargs)))
        if not self._start or not are_rows(leaves):
            return self._link.forward(*_resolved(args), **_resolved(kwargs))
        # The caller may change its tensors before the result is needed.
        leaves = with_tensors(leaves, [each.clone() for each in tensors_among(leaves)])
        return self._lookup.result(Chain((self._link,), leaves, structure, self._settings(), _autocast(leaves)))

    def _continued(self, given: "_Deferred") -> object:
        before = given.chain
        chain = replace(before, links=(*before.links, self._link), settings=before.settings + self._settings())
        result = self._lookup.result(chain)
        if not getattr(self._module, "inplace", False):
            return result
        given.chain, given.value = chain, None if isinstance(result, _Deferred) else result
        return given

    def _settings(self) -> str:
        """Its modes and other plain attributes, and those of its submodules."""
        values = [value for part in self._module.modules() for value in vars(part).values() if type(value) in PLAIN]
        return repr([self._link.name, *values, *(weight.dtype for weight in self._module.parameters())])

    def _is_frozen(self) -> bool:
        module = self._module
        live = [*module.parameters(), *module.buffers()]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in live):
            return False
        if any(has_forward_hook(part) for part in module.modules() if part is not module):
            return False
        versions = [(id(tensor), version_of(tensor)) for tensor in live]
        if versions != self._versions:
            self._versions = versions
            self._is_at_start = len(live) == len(self._start) and not changed(self._start, module)
        return self._is_at_start


class _Deferred(torch.Tensor):
    """The result of a chain, which is not computed until a torch function gets it."""

    chain: Chain
    value: torch.Tensor | None
    compute: Callable[[Chain], torch.Tensor]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        return func(*_resolved(args), **_resolved(kwargs or {}))


@dataclass
class _Checked:
    """A chain's result as one module gives it: its leaves and structure, and how often it was looked up."""

    leaves: list[object]
    structure: TreeSpec
    calls: int = 0


class _Lookup:
    """Gives the results of one module's chains. Whatever fails on some rows of a batch is computed as it comes."""

    def __init__(self, trunk: FrozenTrunk, training: bool) -> None:
        self.trunk, self._training = trunk, training
        self._checked: dict[str, _Checked] = {}
        self._can_wait: dict[str, bool] = {}

    def result(self, chain: Chain) -> Any:
        """Its result, which is deferred unless it is no single tensor, or is known to leave the trunk."""
        key = self._key(chain)
        if key not in self.trunk.outputs and key not in self._can_wait:
            self._try(key, chain)
        if key in self.trunk.outputs or not self._can_wait[key]:
            return self._computed(chain)
        deferred = torch.empty(0, device="meta").as_subclass(_Deferred)
        deferred.chain, deferred.value, deferred.compute = chain, None, self._computed
        return deferred

    def _try(self, key: str, chain: Chain) -> None:
        """Note whether it can wait. One that draws or leaves something behind must run when it is called."""
        with failure_ignored(), torch.inference_mode(False):
            seen = chain.behaviour()
            self.trunk.has_effects |= seen.has_effects
            if not (seen.draws or seen.has_effects):
                self._can_wait[key] = seen.gives_a_tensor
                return
        self.trunk.outputs[key] = None

    def _key(self, chain: Chain) -> str:
        arguments = [(leaf.dtype, leaf.ndim) if torch.is_tensor(leaf) else leaf for leaf in chain.leaves]
        device = chain.inputs[0].device
        # A GPU trains in TF32 and scores without.
        rounding = chain.autocast, device, self._training and device.type == "cuda"
        return f"{chain.settings} {arguments} {chain.structure} {rounding}"

    def _computed(self, chain: Chain) -> Any:
        key, known = self._key(chain), self.trunk.outputs
        # Tensors from inference mode, in which Lightning validates, could not be trained on.
        with torch.inference_mode(False), torch.no_grad():
            if key not in known:
                self._admit(key, chain)
            outputs = known.get(key)
            if outputs is not None:
                with failure_ignored():
                    if self._is_unchanged(key, chain, outputs):
                        found = outputs.of(chain.inputs, chain.outputs, self.trunk.nbytes - outputs.nbytes)
                        return unflatten(with_tensors(self._checked[key].leaves, found), self._checked[key].structure)
                known[key] = None
                if self._training and key in self._checked:
                    raise EngineNotSupported(f"the frozen `{chain.links[0].name}` changed what it computes")
            return chain.run([each.clone() for each in chain.inputs])

    def _admit(self, key: str, chain: Chain) -> None:
        """Decide whether its outputs are kept, if this batch can show that."""
        rows = distinct_rows(chain.inputs)
        if len(rows) < _FEWEST_TESTED:
            return
        self.trunk.outputs[key] = None
        with failure_ignored():
            if sum(link.weights for link in chain.links) >= _FEWEST_WEIGHTS and chain.treats_rows_alone(rows):
                self.trunk.outputs[key] = Outputs((chain.rows(rows[:2]), chain.outputs(chain.rows(rows[:2]))))

    def _is_unchanged(self, key: str, chain: Chain, outputs: Outputs) -> bool:
        """Whether the chain still gives what it did. That is tried at its first call, and then now and again."""
        checked = self._checked.get(key)
        if checked is None or checked.calls % _CALLS_BETWEEN_CHECKS == 0:
            inputs, expected = outputs.sample
            leaves, structure = flatten(chain.run([each.clone() for each in inputs]))
            if not chain.agree(tensors_among(leaves), expected):
                return False
            checked = self._checked.setdefault(key, _Checked(leaves, structure))
        checked.calls += 1
        return True


def _multiplied_weights(module: nn.Module) -> int:
    """The number of weights that a forward pass multiplies by. It only looks those of an embedding up."""
    parts = [part for part in module.modules() if not isinstance(part, nn.Embedding | nn.EmbeddingBag)]
    return sum(weight.numel() for part in parts for weight in part.parameters(recurse=False))


def _autocast(leaves: list[object]) -> torch.dtype | None:
    kind = tensors_among(leaves)[0].device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _is_waiting(thing: object) -> TypeGuard[_Deferred]:
    """Whether it is a result that nothing has needed yet, from calls in the same autocast as now."""
    return (
        isinstance(thing, _Deferred) and thing.value is None and thing.chain.autocast == _autocast(thing.chain.leaves)
    )


def _resolved(arguments: object) -> Any:
    """Nested arguments, with the value of each deferred tensor in its place."""
    leaves, structure = flatten(arguments)
    deferred = [leaf for leaf in leaves if isinstance(leaf, _Deferred)]
    for leaf in deferred:
        if leaf.value is None:
            leaf.value = leaf.compute(leaf.chain)
    if not deferred:
        return arguments
    return unflatten([leaf.value if isinstance(leaf, _Deferred) else leaf for leaf in leaves], structure)
