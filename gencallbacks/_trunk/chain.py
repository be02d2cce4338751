"""Calls of frozen submodules that follow one another, and the tests that their result is a function of each example."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import nn

from gencallbacks._compat.private import TreeSpec, flatten, unflatten, version_of
from gencallbacks._state.randomness import Randomness

Tensors = Sequence[torch.Tensor]
PLAIN = (bool, int, float, str, type(None))
_TESTED_ROWS = 8
is_paused = ContextVar("is_paused", default=False)


@contextmanager
def paused() -> Iterator[None]:
    """Within the block every trunk is really computed."""
    token = is_paused.set(True)
    try:
        yield
    finally:
        is_paused.reset(token)


@dataclass(frozen=True)
class Link:
    """A frozen submodule, with its own `forward` and the number of weights that this multiplies by."""

    name: str
    module: nn.Module
    forward: Callable[..., object]
    weights: int


@dataclass(frozen=True)
class Behaviour:
    """What one call of a chain has shown. It `has_effects` if it changed its input or an attribute."""

    gives_a_tensor: bool
    draws: bool
    has_effects: bool


@dataclass(frozen=True)
class Chain:
    """Calls, each on the result of the one before.

    Attributes:
        leaves: The first call's arguments, in their `structure`. Each tensor has a row for each example.
        settings: The links' modes and other plain attributes, as text.
        autocast: The precision of the autocast in which they were called, if any.
    """

    links: tuple[Link, ...]
    leaves: list[object]
    structure: TreeSpec
    settings: str
    autocast: torch.dtype | None

    @property
    def inputs(self) -> list[torch.Tensor]:
        return tensors_among(self.leaves)

    def rows(self, rows: Sequence[int]) -> list[torch.Tensor]:
        """Copies of these rows of the inputs."""
        return [each[list(rows)] for each in self.inputs]

    def run(self, inputs: Tensors) -> object:
        """What the links really give for these tensors."""
        args, kwargs = unflatten(with_tensors(self.leaves, inputs), self.structure)
        casting = torch.autocast(inputs[0].device.type, self.autocast, enabled=self.autocast is not None)
        with paused(), torch.no_grad(), casting:
            result = self.links[0].forward(*args, **kwargs)
            for link in self.links[1:]:
                result = link.forward(result)
        return result

    def outputs(self, inputs: Tensors) -> list[torch.Tensor]:
        """The tensors in that result."""
        return tensors_among(flatten(self.run(inputs))[0])

    def behaviour(self) -> Behaviour:
        """Try it on two rows. The random state stays as it is."""
        inputs, before = self.rows([0, -1]), self._attributes()
        randomness = Randomness(*(link.module for link in self.links))
        with randomness.preserved(), randomness.watched() as drew:
            result = self.run(inputs)
        has_effects = self._attributes() != before or any(map(version_of, inputs))
        return Behaviour(type(result) is torch.Tensor, drew(), has_effects)

    def treats_rows_alone(self, rows: Sequence[int]) -> bool:
        """Whether the first of these rows, which differ from each other, give the same alone as together."""
        rows = rows[:_TESTED_ROWS]
        leaves = flatten(self.run(self.rows(rows)))[0]
        # A number among the results may depend on the input, as the size of an image does.
        if not are_rows([leaf for leaf in leaves if leaf is not None], len(rows), others=()):
            return False
        together = tensors_among(leaves)
        return all(
            self.agree(self.outputs(self.rows([row, row])), [each[[place, place]] for each in together])
            for place, row in enumerate(rows)
        )

    def agree(self, found: Tensors, expected: Tensors) -> bool:
        """Whether two of its results are equal up to rounding."""
        if [each.shape for each in found] != [each.shape for each in expected]:
            return False
        is_half = self.autocast is not None or any(each.dtype in (torch.float16, torch.bfloat16) for each in expected)
        tolerance = 5e-2 if is_half else 1e-4 if expected[0].device.type == "cpu" else 5e-3
        pairs = [(first.float(), second.float()) for first, second in zip(found, expected, strict=True)]
        return all(bool((first - second).norm() <= tolerance * second.norm()) for first, second in pairs)

    def _attributes(self) -> list[object]:
        """What the links hold. It differs after a call that has left something behind."""
        values = [value for link in self.links for part in link.module.modules() for value in vars(part).values()]
        for container in [value for value in values if type(value) in (list, dict)]:
            values += container.values() if isinstance(container, dict) else container
        return [value if type(value) in PLAIN else id(value) for value in values]


def are_rows(leaves: Sequence[object], count: int | None = None, others: tuple[type, ...] = PLAIN) -> bool:
    """Whether these are dense tensors without a graph, all with a row for each example, or else among the `others`."""
    found = tensors_among(leaves)
    if not found or not all(torch.is_tensor(leaf) or type(leaf) in others for leaf in leaves):
        return False
    if not all(map(_is_plain, found)):
        return False
    return all((len(each), each.device) == (count or len(found[0]), found[0].device) for each in found)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not tensor.requires_grad and tensor.ndim > 0 and tensor.numel() > 0


def tensors_among(leaves: Sequence[object]) -> list[torch.Tensor]:
    return [leaf for leaf in leaves if torch.is_tensor(leaf)]


def with_tensors(leaves: Sequence[object], others: Tensors) -> list[object]:
    """The leaves, with the others in the places of their tensors."""
    left = iter(others)
    return [next(left) if torch.is_tensor(leaf) else leaf for leaf in leaves]
