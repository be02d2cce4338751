"""Hands a forward pass over from one model to another, at the input of a layer.

A *place* is the index of a layer, and stands for the first tensor that the layer takes in. Everything runs through the
user's own step, so whatever that does between and after the layers stays as it is.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gencallbacks._compat.private import version_of
from gencallbacks._isolation.switches import replaced
from gencallbacks._record.activations import first_tensor
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Batch, bytes_in
from gencallbacks._record.layers import LayerSpec
from gencallbacks._record.scorers import Scorer, Scores
from gencallbacks._train.weights import tensors, uncompiled_name


@dataclass(frozen=True)
class Arrival:
    """A forward pass at a place.

    Attributes:
        tensor: What the layer takes in.
        real: [examples, tokens], False for padding. None if the batch and the layer's arguments do not say.
        calls: How many of the pass's `outputs` came before.
    """

    tensor: Tensor
    real: Tensor | None
    calls: int


@dataclass
class Pass:
    """One forward pass on a batch.

    Attributes:
        score: Each example's score.
        labelled: False for an example that the loss ignores.
        arrivals: By place.
        outputs: What the layers, and the weightless modules between them, returned, in the order of their calls.
        size: The bytes that those two hold.
        overwritten: The calls whose output the pass has gone on to change in place.
    """

    batch: Batch
    score: Any = None
    labelled: Any = None
    arrivals: dict[int, Arrival] = field(default_factory=dict)
    outputs: list[Any] = field(default_factory=list)
    size: int = 0
    overwritten: set[int] = field(default_factory=set)

    def kept(self, thing: Any) -> Any:
        """A copy of the tensors in a module's input or output, which the next operation may change in place."""

        def copy(tensor: Tensor) -> Tensor:
            self.size += tensor.numel() * tensor.element_size()
            return tensor.detach().clone()

        return _for_tensors(thing, copy)


class Relay:
    """Records forward passes and resumes them, with whatever weights the host holds. It works inside `installed`."""

    def __init__(self, host: EvalModule, scorer: Scorer, layers: Sequence[LayerSpec]) -> None:
        self._host, self._scorer = host, scorer
        modules = {uncompiled_name(name): part for name, part in host.module.named_modules()}
        # A container such as a ModuleList is never called, so whichever of a layer's parts runs first counts.
        self.parts = [[part for path in layer.modules for part in modules[path].modules()] for layer in layers]
        self._stores = {tensor.untyped_storage().data_ptr() for tensor in tensors(host.module).values()}
        self._entry: tuple[int, Tensor] | None
        self._returned: list[list[tuple[Tensor, int]]]
        self._intact: Container[int]
        self._start(None)

    @contextmanager
    def installed(self) -> Iterator["Relay"]:
        places: dict[nn.Module, int | None] = {part: None for part in self._host.module.modules() if _is_plain(part)}
        places.update({part: place for place, parts in reversed(list(enumerate(self.parts))) for part in parts})
        with ExitStack() as stack, torch.no_grad():
            for part, place in places.items():
                stack.enter_context(replaced(part, "forward", partial(self._call, part.forward, place)))
            yield self

    def record(self, batch: Batch, outputs: bool = False) -> Pass:
        """A pass with its arrivals at all places, and with its `outputs` if `resume` is to skip them."""
        self._start(found := Pass(batch), keeps_outputs=outputs)
        scores = self._scorer.read(self._host, batch)
        found.score, found.labelled = scores.score, scores.labelled
        changed = (any(version_of(tensor) != version for tensor, version in each) for each in self._returned)
        found.overwritten = {call for call, was in enumerate(changed) if was}
        self._start(None)
        return found

    def replay(self, recorded: Pass, place: int | None) -> Scores:
        """The same batch's scores, for which the modules before the place return what they did then."""
        self._start(None)
        if place in recorded.arrivals:
            self._skipped = recorded.outputs[: recorded.arrivals[place].calls]
            self._intact = set(range(len(self._skipped))) - recorded.overwritten
        return self._scorer.read(self._host, recorded.batch)

    def resume(self, recorded: Pass, place: int, tensor: Tensor, skip: bool = False) -> Tensor:
        """The scores of the same batch when `tensor` enters at the place.

        With `skip`, the modules before the place are not run, and return what they did in the recorded pass.
        """
        self._start(None)
        self._entry = place, tensor
        self._skipped = recorded.outputs[: recorded.arrivals[place].calls] if skip else []
        return self._scorer.read(self._host, recorded.batch).score

    def _start(self, recording: Pass | None, keeps_outputs: bool = False) -> None:
        self._recording, self._keeps_outputs = recording, keeps_outputs
        self._entry, self._skipped, self._returned, self._intact = None, [], [], ()
        self._entered: set[int | None] = {None, 0}
        self._depth = self._calls = 0

    def _call(self, forward: Callable[..., Any], place: int | None, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a module's `forward`. Calls that are nested in another's count as part of that one."""
        if place is not None and place not in self._entered:
            self._entered.add(place)
            self._arrive(place, args, kwargs)
        if self._depth:
            return forward(*args, **kwargs)
        if self._calls < len(self._skipped):
            handed = Tensor.detach if self._calls in self._intact else torch.clone
            output = _for_tensors(self._skipped[self._calls], handed)
        else:
            self._depth += 1
            output = forward(*args, **kwargs)
            self._depth -= 1
        self._calls += 1
        if self._recording is not None and self._keeps_outputs:
            self._recording.outputs.append(self._recording.kept(output))
            self._returned.append(_with_versions(output))
        return output

    def _arrive(self, place: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensor = first_tensor([x.data if isinstance(x, PackedSequence) else x for x in (*args, *kwargs.values())])
        if tensor is None or not self._is_activation(tensor):
            return
        if self._recording is not None:
            real = _real_tokens(self._recording.batch.data, kwargs)
            self._recording.arrivals[place] = Arrival(self._recording.kept(tensor), real, self._calls)
        elif self._entry is not None and self._entry[0] == place:
            # In place, since a residual connection outside of the layer reads the same tensor.
            tensor.detach().copy_(self._entry[1])

    def _is_activation(self, tensor: Tensor) -> bool:
        """Whether it is a dense tensor of real numbers that can be overwritten without touching the model's own."""
        dense = tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0
        return dense and tensor.is_floating_point() and tensor.untyped_storage().data_ptr() not in self._stores


def in_lists(passes: Iterable[Pass], most_bytes: int) -> Iterator[list[Pass]]:
    """Passes in lists that fit in memory, since changing the weights after each small batch would be slow.

    A pass is made only when it is asked for, so the host may hold other weights while a list is worked on.
    """
    found: list[Pass] = []
    size = 0
    for each in passes:
        found.append(each)
        if (size := size + each.size + bytes_in(each.batch.data)) > most_bytes:
            yield found
            found, size = [], 0
    if found:
        yield found


def _is_plain(module: nn.Module) -> bool:
    """Whether it has neither parts nor weights, as an activation or a pooling."""
    return next(module.children(), None) is None and next(module.parameters(), None) is None


def _for_tensors(thing: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(thing, Tensor):
        return function(thing)
    return apply_to_collection(thing, Tensor, function, allow_frozen=True)


def _with_versions(thing: Any) -> list[tuple[Tensor, int]]:
    found = []

    def note(tensor: Tensor) -> Tensor:
        found.append((tensor, version_of(tensor)))
        return tensor

    _for_tensors(thing, note)
    return found


def _real_tokens(data: Any, arguments: Mapping[str, Any]) -> Tensor | None:
    """The mask of real tokens, as Hugging Face's batches or the arguments of torch's attention layers give it."""
    if isinstance(data, Mapping) and isinstance(mask := data.get("attention_mask"), Tensor):
        return mask != 0
    masks = (mask for name, mask in arguments.items() if name.endswith("key_padding_mask"))
    return next((mask == 0 for mask in masks if isinstance(mask, Tensor)), None)
