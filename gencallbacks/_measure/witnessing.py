"""Takes the witnesses of a scored module on some examples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import torch

from gencallbacks._compat.private import base_of
from gencallbacks._examples.examples import Batch, Examples, in_order
from gencallbacks._measure.layers import LayerSpec
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._state.weights import as_array
from gencallbacks._store.arrays import Arrays
from gencallbacks._witness.witnesses import Forward, witnesses

NO_GRADIENT = "an example's loss has no gradient by the weights."
# A batch may be larger than the training's only while its backward pass needs less than this.
_SMALL_BYTES = 2**25


def outputs_of(scores: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """From a scorer's results: "labelled", and "outputs", [examples, 2], each one's loss and smooth score."""
    smooth = scores.get("log_odds", scores["score"])
    return {"outputs": np.stack([scores["loss"], smooth], axis=1), "labelled": scores["labelled"]}


def with_batches_for_gradients(evaluator: EvalModule, scorer: Scorer, sets: Sequence[Examples]) -> list[Examples]:
    """The same sets, all in batches of one size. Scoring keeps no graph, so its own may be too large for that."""
    first, saved = sets[0], []

    def weigh(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(base_of(tensor), torch.nn.Parameter):
            saved.append(tensor.numel() * tensor.element_size())
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(weigh, lambda tensor: tensor):
        scorer.read(evaluator, scorer.alone(first, 0))
    size = min(max(2 * _SMALL_BYTES // max(sum(saved), 1), first.step_size, 2), first.batch_size)

    def resized(examples: Examples) -> Examples:
        if (examples.batch_size, examples.step_size) == (size, first.step_size):
            return examples
        return replace(examples, batch_size=size, step_size=first.step_size)

    return list(map(resized, sets))


def witness_arrays(
    evaluator: EvalModule,
    scorer: Scorer,
    layers: Sequence[LayerSpec],
    start: Arrays,
    sets: Sequence[Examples],
    *,
    write_only: bool = False,
) -> list[dict[str, np.ndarray]]:
    """For each set of examples, `outputs_of` it and "witnesses/<layer>", by row. They are whitened together.

    Raises `NoGradient` if the scores have none.
    """
    # By the number of each batch: its set, its rows, and its outputs under the weights as they are.
    seen: dict[int, tuple[int, Sequence[int] | None, dict[str, np.ndarray]]] = {}

    def forward(number: int, place: int, batch: Batch) -> torch.Tensor:
        scores = scorer.read(evaluator, batch)
        smooth = scores.log_odds
        if number not in seen:
            values = {"loss": scores.loss, "score": smooth, "labelled": scores.labelled}
            seen[number] = place, batch.rows, outputs_of({name: as_array(each) for name, each in values.items()})
        return smooth

    def batches() -> Iterator[Forward]:
        numbers = count()
        for place, examples in enumerate(sets):
            before = 0
            for batch in scorer.batches(evaluator, examples):
                # A batch may list its one example twice.
                after = before + len(set(range(batch.size) if batch.rows is None else batch.rows))
                span = before / len(examples), after / len(examples)
                yield Forward(batch.size, partial(forward, next(numbers), place, batch), span)
                before = after

    weights = {layer.name: layer.weights for layer in layers}
    by_layer = witnesses(evaluator.module, start, weights, batches, sum(map(len, sets)), write_only=write_only)
    places, rows, outputs = zip(*(seen[number] for number in sorted(seen)), strict=True)
    ends = np.cumsum([len(each["labelled"]) for each in outputs])[:-1]
    parts = {name: [each[name] for each in outputs] for name in ("outputs", "labelled")}
    parts.update({f"witnesses/{name}": np.split(values, ends) for name, values in by_layer.items()})
    found = []
    for place in range(len(sets)):
        own = np.flatnonzero(np.equal(places, place))
        found.append({name: in_order([each[i] for i in own], [rows[i] for i in own]) for name, each in parts.items()})
    return found
