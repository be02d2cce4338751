"""What is measured on the user's own model: its scores and its witnesses on training and held-out data."""

from dataclasses import dataclass, replace

import numpy as np

from gencallbacks._errors import describe, log
from gencallbacks._examples.comparable import PADDED, other_classes, other_randomness
from gencallbacks._examples.examples import Examples
from gencallbacks._examples.heldout import NO_HELDOUT, TRAINED_ON, Heldout
from gencallbacks._measure.layers import Patterns
from gencallbacks._measure.model_witnesses import WitnessSample, with_witnesses
from gencallbacks._measure.outside import OutsideExamples
from gencallbacks._measure.unvisited import UnvisitedBatches
from gencallbacks._measure.witnessing import outputs_of
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.evaluated_weights import load_evaluated
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._state.memory import raise_if_out_of_memory
from gencallbacks._state.weights import load_fitting, load_state
from gencallbacks._store.arrays import Arrays
from gencallbacks._store.pool_arrays import prediction_arrays
from gencallbacks._store.records import ModelRecord

_GROUPED = "it needs independent held-out examples, and yours come in groups."


@dataclass(frozen=True)
class OwnData:
    """The data on which the user's model is scored.

    Attributes:
        train: All or some of its training examples.
        n: The number of all of them.
        heldout: The data that it has not trained on.
        augmented: Whether `train` is a draw of random transforms.
        as_trained: Whether `train` is just what the training gets, with nothing random in between.
        groups: The group of each of the n examples, if the user gave them.
        overlaps: Whether some of the held-out examples are among the n.
        outside: The held-out examples on which a study's runs are scored, if there is a study.
        indexed: Whether the indices of `train` are the user's own, as opposed to places in a stream.
    """

    train: Examples
    n: int
    heldout: Heldout
    augmented: bool = False
    as_trained: bool = True
    groups: np.ndarray | None = None
    overlaps: bool = False
    outside: OutsideExamples | None = None
    indexed: bool = True


def record_scores(evaluator: EvalModule, scorer: Scorer, data: OwnData) -> ModelRecord:
    """The losses and scores of the weights that the evaluator holds, or a note that says why there are none."""
    heldout, sizes = data.heldout, np.ones(1) if data.groups is None else np.bincount(data.groups)
    record = ModelRecord(
        n=data.n,
        dependent=TRAINED_ON if data.overlaps else _GROUPED if sizes.max() > 1 else "",
        design_effect=float((sizes**2).sum() / sizes.sum()),
    )
    if heldout.loader is None:
        return replace(record, note=NO_HELDOUT)
    unlike = other_randomness(data.train, heldout.examples, data.augmented)
    record = replace(record, against=heldout.against, note=heldout.note, incomparable=unlike)
    record = replace(record, no_gap=TRAINED_ON if data.overlaps else unlike)
    labels = []
    found, paired, fitted = {}, {}, None
    for key, side, examples in (("train", "training", lambda: data.train), ("heldout", heldout.against, heldout.data)):
        try:
            fitted = fitted or scorer.fitted(evaluator, data.train)
            rows = len(data.train if key == "train" else heldout.examples or data.train)
            scores = fitted.score(evaluator, examples(), fitted.with_predictions(rows))
        except Exception as error:
            raise_if_out_of_memory(error)
            log.warning("The %s data cannot be scored.", side, exc_info=True)
            return replace(record, note=f"the {side} data cannot be scored ({describe(error)}).")
        if not scores["labelled"].any():
            return replace(record, note=f"no example of the {side} data has a label.")
        if not np.isfinite(scores["loss"]).all():
            return replace(record, note="your model gives NaN or infinite losses.")
        share = float(scores["labelled"].mean())
        if key == "train" and share < 1:
            note = f"{1 - share:.0%} of your training examples have no label that counts, and are left out."
            record = replace(record, labelled=share, notes=[*record.notes, note])
        kept = {"loss": scores["loss"], "score": scores["score"], **prediction_arrays(scores)}
        found.update({f"{key}_{name}": values[scores["labelled"]] for name, values in kept.items()})
        paired.update({f"{key}/{name}": values for name, values in outputs_of(scores).items()})
        if scorer.classification:
            labels.append(scores["label"][scores["labelled"]])
    if labels and not unlike:
        record = replace(record, incomparable=other_classes(*labels))
    if heldout.examples is not None:
        found["heldout_index"] = heldout.examples.indices[scores["labelled"]]
    if data.indexed:
        paired.update({"train/index": data.train.indices, "train/source_index": data.train.source_indices()})
    losses = {name: found[name] for name in ("train_loss", "heldout_loss")}
    return replace(record, **losses, shipped=found, paired=paired)


def record_model(
    evaluator: EvalModule,
    scorer: Scorer,
    data: OwnData,
    patterns: Patterns,
    checkpoint: Arrays | None,
    halfway: UnvisitedBatches,
    start: Arrays,
    sample: WitnessSample,
    midway: tuple[int, Arrays] | None = None,
) -> ModelRecord:
    """All that the report on the user's model needs. This overwrites the evaluator's weights.

    The evaluator holds the last weights. If the user ships other ones, those are the `checkpoint`. `start` has the
    initial ones, as far as they are known, and `midway` those after an earlier epoch, with its number.
    """
    evaluated = load_evaluated(evaluator, scorer, data.train)
    record = record_scores(evaluator, scorer, data)
    if data.outside is not None and record.last_losses is not None and not data.overlaps:
        record = replace(record, on_outside=data.outside.losses(evaluator, scorer.fitted(evaluator, data.train)))
    if checkpoint is not None:
        load_state(evaluator.module, checkpoint)
        # An average that lives outside of the module is that of the last epoch, and is not in what is shipped.
        evaluated = load_evaluated(evaluator, scorer, data.train, swaps=False)
        shipped = record_scores(evaluator, scorer, data)
        record = replace(record, earlier=True, shipped=shipped.shipped, paired=shipped.paired)
    record = replace(record, notes=[*record.notes, *evaluated.notes, *scorer.notes(evaluator, data.train)])
    sides = data.train, data.heldout.examples
    record = with_witnesses(record, evaluator, scorer, sides, patterns, evaluated, start, sample)
    if record.why_no_witnesses:
        record = without_padded_outputs(record, scorer)
    if midway is not None and data.outside is not None and record.on_outside and not evaluated.in_place:
        load_fitting(evaluator.module, midway[1])
        load_evaluated(evaluator, scorer, data.train, swaps=False)
        losses = data.outside.losses(evaluator, scorer.fitted(evaluator, data.train))
        record = replace(record, midway_epoch=midway[0], midway_on_outside=losses)
    return _with_halfway(record, evaluator, scorer, data, halfway)


def without_padded_outputs(record: ModelRecord, scorer: Scorer) -> ModelRecord:
    """A record that has only its scores. Unlike witnesses, those were taken in the order of each side's dataset."""
    return replace(record, incomparable=record.incomparable or PADDED) if scorer.padded else record


def _with_halfway(
    record: ModelRecord, evaluator: EvalModule, scorer: Scorer, data: OwnData, halfway: UnvisitedBatches
) -> ModelRecord:
    obstacles = {
        "there is no held-out data that can be indexed.": data.heldout.examples is None,
        halfway.why_not: halfway.why_not,
        "rows of one group are not new to the model.": data.groups is not None,
        "your training batches are augmented, and the held-out ones are not.": not data.as_trained,
        "the scores depend on each batch's padding.": scorer.padded,
    }
    reason = next((reason for reason, applies in obstacles.items() if applies), "")
    if reason or not data.heldout.examples:
        return replace(record, why_no_halfway=reason)
    try:
        return replace(record, halfway=halfway.scores(evaluator, scorer, data.heldout.examples), why_no_halfway="")
    except Exception as error:
        raise_if_out_of_memory(error)
        log.debug("The training batches cannot be scored as they came.", exc_info=True)
        return replace(record, why_no_halfway=f"your training batches cannot be scored ({describe(error)}).")
