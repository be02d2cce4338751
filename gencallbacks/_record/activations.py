"""How much each layer's activations tell about the input, from which eta is computed.

T_0 is the input and T_l is what layer l hands on. C is the input's cell: its cluster under k-means. The measurement is
J_l = I(C; T_l), along the chain T_0 -> ... -> T_H.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.cluster import KMeans

from gencallbacks._estimators.knn import distances, ross_distance_terms
from gencallbacks._estimators.sketch import sketch
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Batch, Examples, in_order
from gencallbacks._record.layers import LayerSpec
from gencallbacks._record.scorers import Scorer
from gencallbacks._train.weights import as_array, as_real, is_continuous, uncompiled_name

_EXAMPLES = 2000
FEWER_EXAMPLES = 1024
_CELLS = 64
_PER_CELL = 8
_NEIGHBOURS = 3
WIDTH = 4096


class NoChain(Exception):
    """Why the layers do not form a chain from the input to the output."""


def examples_for(budgeted: bool) -> int:
    """The most examples on which activations are read, in a study whose probes are cut to their budget or not."""
    return FEWER_EXAMPLES if budgeted else _EXAMPLES


def examples_in(pool: Examples, budgeted: bool) -> Examples:
    """The examples on which activations are read. Rows of one group would be each other's neighbours."""
    return pool.one_per_group().first(examples_for(budgeted))


class Chain:
    """Reads T_0 .. T_H from a module. T_l, what layer l hands on, is what the next layer takes in."""

    def __init__(self, host: EvalModule, scorer: Scorer, layers: Sequence[LayerSpec], examples: Examples) -> None:
        if not layers or not layers[0].modules or not layers[-1].modules:
            raise NoChain("the layers are bare parameters, which have no activations")
        if len(examples) < 4 * _PER_CELL:
            raise NoChain(f"a pool of {len(examples)} examples is too small to be cut into cells")
        self._host, self._scorer, self._layers, self._examples = host, scorer, layers, examples
        self._modules = {uncompiled_name(name): part for name, part in host.module.named_modules()}
        self._cuts = self._find_cuts()

    def cells(self) -> np.ndarray:
        """The k-means cluster of each example's input."""
        ends = self._activations([0, len(self._layers)])
        if len(ends) < 2:
            raise NoChain("the input or the output does not have one row of a fixed size per example")
        inputs = ends[0]
        count = min(_CELLS, len(inputs) // _PER_CELL)
        return np.asarray(KMeans(count, n_init=3, random_state=0).fit_predict(inputs), dtype=np.int32)

    def terms(self, cells: np.ndarray, seed: int) -> np.ndarray:
        """Per example, the terms whose mean is J_l, [H + 1, examples]. A row is NaN where a path bypasses T_l."""
        terms = np.full((len(self._layers) + 1, len(cells)), np.nan, dtype=np.float32)
        for place, points in self._activations(self._cuts).items():
            if np.isfinite(points).all():
                rng = np.random.default_rng([seed, place])
                terms[place] = ross_distance_terms(cells, distances(points), k=_NEIGHBOURS, rng=rng)
        return terms

    def widths(self) -> list[int]:
        """How many numbers each place that is measured has per example."""
        with torch.no_grad():
            values = self._trace(self._scorer.alone(self._examples, 0), graph=False).values
        return [values[place].numel() // 2 for place in self._cuts if place in values]

    def _activations(self, places: Sequence[int]) -> dict[int, np.ndarray]:
        """Those of the places whose activations have one row per example, of the same size in every batch."""
        rows: dict[int, list[np.ndarray]] = {place: [] for place in places}
        order = []
        with torch.no_grad():
            for batch in self._scorer.batches(self._host, self._examples):
                order.append(batch.rows)
                trace = self._trace(batch, graph=False)
                for place, parts in list(rows.items()):
                    part = trace.flat(place, batch)
                    if part is None or (parts and part.shape[1] != parts[0].shape[1]):
                        del rows[place]
                    else:
                        parts.append(part)
        return {place: in_order(parts, order) for place, parts in rows.items()}

    def _find_cuts(self) -> list[int]:
        """The places that every path from the input to the output passes, read from the autograd graph."""
        with torch.enable_grad():
            nodes = self._trace(self._scorer.alone(self._examples, 0), graph=True).nodes
        first, last = nodes.get(0), nodes.get(len(self._layers))
        if first is None or last is None or not (first is last or _reaches(last, first, None)):
            raise NoChain("the output does not come from the first layer's input through the layers")
        inner = [
            p
            for p, node in nodes.items()
            if node is not None and (node in (first, last) or not _reaches(last, first, node))
        ]
        return sorted(inner)

    def _trace(self, batch: Batch, graph: bool) -> "_Trace":
        trace, H = _Trace(graph, batch.data), len(self._layers)
        with self._hooked(trace):
            logits = self._scorer.read(self._host, batch).logits
        if logits is not None:
            trace.keep(H, logits)
        return trace

    @contextmanager
    def _hooked(self, trace: "_Trace") -> Iterator[None]:
        with ExitStack() as stack:
            for place, layer in enumerate(self._layers):
                # A container such as a ModuleList is never called, so whichever of its parts runs first counts.
                for part in (part for path in layer.modules for part in self._modules[path].modules()):
                    stack.enter_context(part.register_forward_pre_hook(partial(trace.enter, place), with_kwargs=True))
                    if place == 0:
                        stack.enter_context(part.register_forward_hook(trace.embedded))
                    if place == len(self._layers) - 1:
                        stack.enter_context(part.register_forward_hook(partial(trace.leave, place + 1)))
            yield


class _Trace:
    """The activations of one forward pass, with their nodes in the autograd graph."""

    def __init__(self, graph: bool, data: Any) -> None:
        self.values: dict[int, torch.Tensor] = {}
        self.nodes: dict[int, Any] = {}
        self._graph = graph
        self._entered: set[int] = set()
        self._mask = data.get("attention_mask") if isinstance(data, Mapping) else None
        self._tokens = self._mask is not None

    def keep(self, place: int, tensor: torch.Tensor) -> None:
        # Cloned, because the next operation may be in place.
        self.values[place], self.nodes[place] = tensor.detach().clone(), tensor.grad_fn

    def enter(self, place: int, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A pre-hook that keeps a layer's first input. At the network's input, it makes autograd track it."""
        tensor = first_tensor([*args, *kwargs.values()])
        if place in self._entered or tensor is None:
            return None
        self._entered.add(place)
        if not is_continuous(tensor):
            self._tokens |= place == 0 and tensor.ndim == 2
            return None
        tracked = self._tracked(tensor) if place == 0 else tensor
        self.keep(place, tracked)
        return tuple(tracked if a is tensor else a for a in args), {
            k: tracked if v is tensor else v for k, v in kwargs.items()
        }

    def embedded(self, module: Any, args: Any, output: Any) -> Any:
        """Token ids have no distances, so for them T_0 is what the first layer makes of them."""
        if 0 not in self.values and isinstance(output, torch.Tensor) and is_continuous(output):
            output = self._tracked(output)
            self.keep(0, output)
        return output

    def leave(self, place: int, module: Any, args: Any, output: Any) -> None:
        if (tensor := first_tensor(output)) is not None:
            self.keep(place, tensor)

    def flat(self, place: int, batch: Batch) -> np.ndarray | None:
        """[examples, features], pooled over tokens and sketched if wide."""
        value = self.values.get(place)
        # A scorer that reads one example at a time feeds it twice.
        if value is None or not value.ndim or len(value) not in (batch.size, 2 if batch.size == 1 else 0):
            return None
        if self._tokens and value.ndim == 3:
            fits = isinstance(self._mask, torch.Tensor) and self._mask.shape == value.shape[:2]
            weight = self._mask.to(value)[..., None] if fits else torch.ones_like(value[..., :1])  # type: ignore[union-attr]
            value = (value * weight).sum(dim=1) / weight.sum(dim=1).clamp(min=1)
        points = as_array(as_real(value[: batch.size]).reshape(batch.size, -1).float())
        return sketch(points, WIDTH) if points.shape[1] > WIDTH else points

    def _tracked(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().requires_grad_().clone() if self._graph and tensor.grad_fn is None else tensor


def first_tensor(thing: Any) -> torch.Tensor | None:
    if isinstance(thing, torch.Tensor):
        return thing
    parts = thing.values() if isinstance(thing, Mapping) else thing if isinstance(thing, list | tuple) else ()
    return next((part for part in parts if isinstance(part, torch.Tensor)), None)


def _reaches(start: Any, goal: Any, blocked: Any) -> bool:
    """Whether the autograd graph leads from one node to another without passing a third."""
    seen, stack = {blocked, None}, [start]
    while stack:
        node = stack.pop()
        if node is goal:
            return True
        if node not in seen:
            seen.add(node)
            stack.extend(parent for parent, _ in node.next_functions)
    return False
