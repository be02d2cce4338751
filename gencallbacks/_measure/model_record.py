"""What is measured on the user's own model: its scores and its witnesses on training and held-out data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gencallbacks._errors import describe, log
from gencallbacks._record.comparable import PADDED, other_classes, other_randomness
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.evaluated import load_evaluated
from gencallbacks._record.examples import Examples
from gencallbacks._record.halfway import Halfway
from gencallbacks._record.heldout import NO_HELDOUT, TRAINED_ON, Heldout, Outside
from gencallbacks._record.layers import Patterns
from gencallbacks._record.own_witnesses import Sample, with_witnesses
from gencallbacks._record.pool_arrays import prediction_arrays
from gencallbacks._record.scorers import Scorer
from gencallbacks._record.witnessing import outputs_of
from gencallbacks._store.arrays import Arrays
from gencallbacks._store.records import ModelRecord
from gencallbacks._train.memory import raise_if_out_of_memory
from gencallbacks._train.weights import load_fitting, load_state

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
    outside: Outside | None = None
    indexed: bool = True


def record_scores(host: EvalModule, scorer: Scorer, data: OwnData) -> ModelRecord:
    """The losses and scores of the weights that the host holds, or a note that says why there are none."""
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
            fitted = fitted or scorer.fitted(host, data.train)
            rows = len(data.train if key == "train" else heldout.examples or data.train)
            scores = fitted.score(host, examples(), fitted.with_predictions(rows))
        except Exception as error:
            raise_if_out_of_memory(error)
            log.warning("The %s data cannot be scored.", side, exc_info=True)
            return replace(record, note=f"the {side} data cannot be scored ({describe(error)}).")
        if not scores["labelled"].any():
            return replace(record, note=f"no example of the {side} data has a label.")
        if not np.isfinite(scores["loss"]).all():
            return replace(record, note="your model gives NaN or infinite losses.")
        if key == "train" and (share := float(scores["labelled"].mean())) < 1:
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
    host: EvalModule,
    scorer: Scorer,
    data: OwnData,
    patterns: Patterns,
    checkpoint: Mapping[str, Any] | None,
    halfway: Halfway,
    start: Arrays,
    sample: Sample,
    midway: tuple[int, Arrays] | None = None,
) -> ModelRecord:
    """All that the report on the user's model needs. This overwrites the host's weights.

    The host holds the last weights. If the user ships other ones, those are the `checkpoint`. `start` has the initial
    ones, as far as they are known, and `midway` those after an earlier epoch, with its number.
    """
    evaluated = load_evaluated(host, scorer, data.train)
    record = record_scores(host, scorer, data)
    if data.outside is not None and record.last_losses is not None and not data.overlaps:
        record = replace(record, on_outside=data.outside.losses(host, scorer.fitted(host, data.train)))
    if checkpoint is not None:
        load_state(host.module, checkpoint)
        # An average that lives outside of the module is that of the last epoch, and is not in what is shipped.
        evaluated = load_evaluated(host, scorer, data.train, swaps=False)
        shipped = record_scores(host, scorer, data)
        record = replace(record, earlier=True, shipped=shipped.shipped, paired=shipped.paired)
    record = replace(record, notes=[*record.notes, *evaluated.notes, *scorer.notes(host, data.train)])
    sides = data.train, data.heldout.examples
    record = with_witnesses(record, host, scorer, sides, patterns, evaluated, start, sample)
    if record.why_no_witnesses:
        record = without_padded_outputs(record, scorer)
    if midway is not None and data.outside is not None and record.on_outside and not evaluated.in_place:
        load_fitting(host.module, midway[1])
        load_evaluated(host, scorer, data.train, swaps=False)
        losses = data.outside.losses(host, scorer.fitted(host, data.train))
        record = replace(record, midway_epoch=midway[0], midway_on_outside=losses)
    return _with_halfway(record, host, scorer, data, halfway)


def without_padded_outputs(record: ModelRecord, scorer: Scorer) -> ModelRecord:
    """A record that has only its scores. Unlike witnesses, those were taken in the order of each side's dataset."""
    return replace(record, incomparable=record.incomparable or PADDED) if scorer.padded else record


def _with_halfway(
    record: ModelRecord, host: EvalModule, scorer: Scorer, data: OwnData, halfway: Halfway
) -> ModelRecord:
    obstacles = {
        "there is no held-out data that can be indexed.": data.heldout.examples is None,
        halfway.why_not: halfway.why_not,
        "rows of one group are not new to the model.": data.groups is not None,
        "your training batches are augmented, and the held-out ones are not.": not data.as_trained,
        "the scores depend on each batch's padding.": scorer.padded,
    }
    if (reason := next((reason for reason, applies in obstacles.items() if applies), "")) or not data.heldout.examples:
        return replace(record, why_no_halfway=reason)
    try:
        return replace(record, halfway=halfway.scores(host, scorer, data.heldout.examples), why_no_halfway="")
    except Exception as error:
        raise_if_out_of_memory(error)
        log.debug("The training batches cannot be scored as they came.", exc_info=True)
        return replace(record, why_no_halfway=f"your training batches cannot be scored ({describe(error)}).")
