"""The witnesses of the user's own model, for its information and for its audit.

They are `write` alone. The other two also tell apart examples that were merely resized or compressed in another way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gencallbacks._errors import describe, log
from gencallbacks._examples.examples import Examples
from gencallbacks._examples.heldout import some_of
from gencallbacks._measure.budget import operations_per_example, own_examples_in_budget
from gencallbacks._measure.layers import LayerSpec, Patterns, find_layers
from gencallbacks._measure.witnessing import NO_GRADIENT, with_batches_for_gradients, witness_arrays
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.evaluated_weights import EvaluatedWeights, doubles
from gencallbacks._scoring.first_use import order_of_use
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._state.memory import raise_if_out_of_memory
from gencallbacks._state.weights import changed, uncompiled_name
from gencallbacks._store.arrays import Arrays
from gencallbacks._store.records import ModelRecord
from gencallbacks._witness.autograd import NoGradient

_LIMITED = (
    "Your model's information and audit rest on {count} of its training examples, which keeps measuring short beside "
    "your training. A `probe_pairs` of your own lifts that limit."
)


@dataclass(frozen=True)
class WitnessSample:
    """Which examples get witnesses.

    Attributes:
        most: The most on each side.
        trained: The examples in all steps of the user's fit, if the witnesses must be cheap beside that.
        audited: The training and the held-out examples of the audit, if a study's runs get witnesses on them too.
    """

    most: int
    trained: float | None = None
    audited: tuple[Examples, Examples] | None = None


def with_witnesses(
    record: ModelRecord,
    evaluator: EvalModule,
    scorer: Scorer,
    sides: tuple[Examples, Examples | None],
    patterns: Patterns,
    evaluated: EvaluatedWeights,
    start: Arrays,
    sample: WitnessSample,
) -> ModelRecord:
    """The record with its layers and their witnesses on the training and held-out `sides`, or with why it has none."""
    train, heldout = sides
    try:
        layers = _layers(evaluator, scorer, train, patterns, evaluated, start)
        record = replace(record, layers=[layer.name for layer in layers])
        if not record.paired or record.dependent or record.incomparable:
            return record
        if heldout is None:
            return replace(record, why_no_witnesses=f"your {record.against} data cannot be indexed.")
        if not layers:
            return replace(record, why_no_witnesses="the model has no layer that training changes.")
        labelled = _labelled(train, record, "train"), _labelled(heldout, record, "heldout")
        return _witnessed(record, evaluator, scorer.fitted(evaluator, train), layers, start, labelled, sample)
    except NoGradient:
        return replace(record, why_no_witnesses=NO_GRADIENT)
    except Exception as error:
        raise_if_out_of_memory(error)
        log.warning("The witnesses of your model could not be measured.", exc_info=True)
        return replace(record, why_no_witnesses=f"the layers' witnesses could not be measured ({describe(error)}).")


def _labelled(examples: Examples, record: ModelRecord, side: str) -> Examples:
    """The examples that have a label. Others would use up the sample, and take part in the whitening."""
    labelled = record.paired[f"{side}/labelled"]
    return examples if labelled.all() else examples.take(np.flatnonzero(labelled))


def _layers(
    evaluator: EvalModule,
    scorer: Scorer,
    examples: Examples,
    patterns: Patterns,
    evaluated: EvaluatedWeights,
    start: Arrays,
) -> list[LayerSpec]:
    module = evaluator.module
    order = order_of_use(module, lambda: scorer.read(evaluator, scorer.alone(examples, 0)))
    named, moved = {uncompiled_name(name): weight for name, weight in module.named_parameters()}, changed(start, module)
    # A model that was loaded for inference may be frozen as a whole.
    if not start and not any(weight.requires_grad for weight in named.values()):
        moved = list(named)
    return find_layers(module, patterns, moved, order, doubles(module, evaluated, order))


def _witnessed(
    record: ModelRecord,
    evaluator: EvalModule,
    scorer: Scorer,
    layers: Sequence[LayerSpec],
    start: Arrays,
    sides: tuple[Examples, Examples],
    sample: WitnessSample,
) -> ModelRecord:
    def arrays(sets: Sequence[Examples]) -> dict[str, np.ndarray]:
        # An example's batch can affect its witnesses, so it must not tell which side the example is on.
        batched = with_batches_for_gradients(evaluator, scorer, [replace(each, shuffled=True) for each in sets])
        found = witness_arrays(evaluator, scorer, layers, start, batched, write_only=True)
        for each in batched:
            each.forget_batches()
        if "train/index" in record.paired:
            found[0].update(index=sets[0].indices, source_index=sets[0].source_indices())
        named = zip(("train", "heldout"), found, strict=True)
        return {f"{side}/{name}": values for side, each in named for name, values in each.items()}

    sizes = [min(len(side), sample.most) for side in sides]
    pairs, audited = min(sizes), sizes
    if sample.trained is not None:
        operations = operations_per_example(evaluator, scorer, sides[0])
        pairs, audited = _affordable(sizes, own_examples_in_budget(sample.trained, operations, evaluator.device))
        if audited[0] < sizes[0]:
            record = replace(record, notes=[*record.notes, _LIMITED.format(count=audited[0])])
    all_labelled = all(record.paired[f"{side}/labelled"].all() for side in ("train", "heldout"))
    if sample.audited is not None and all_labelled and list(map(len, sample.audited)) == [pairs, pairs]:
        # The pool's first examples are a random sample too.
        found = arrays(sample.audited)
        return replace(record, paired=found, audited=found, audit_digest=sample.audited[1].digest())
    # Were one side larger, the whitening would tell of other examples' membership, so the audit gets its own.
    record = replace(record, paired=arrays([some_of(side, pairs) for side in sides]))
    if sample.audited is not None:
        return replace(record, audited=arrays(sample.audited), audit_digest=sample.audited[1].digest())
    if audited == [pairs, pairs]:
        return record
    return replace(record, audited=arrays([some_of(side, size) for side, size in zip(sides, audited, strict=True)]))


def _affordable(sizes: list[int], examples: int) -> tuple[int, list[int]]:
    """The pairs, and the audit's examples on each side, if so many can get witnesses.

    >>> _affordable([4000, 500], 1000), _affordable([4000, 500], 3000), _affordable([4000, 4000], 3000)
    ((500, [500, 500]), (500, [1500, 500]), (1500, [1500, 1500]))
    """
    pairs = min(*sizes, examples // 2)
    larger = max(examples - 3 * pairs, pairs)
    return pairs, [min(size, larger) for size in sizes]
