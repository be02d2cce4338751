"""The losses of one model on its own training data and on data that it has not seen."""

from dataclasses import replace

import numpy as np

from gencallbacks._errors import describe, log
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.evaluated import load_evaluated
from gencallbacks._record.examples import Examples
from gencallbacks._record.heldout import NO_HELDOUT, Heldout, labelled_losses
from gencallbacks._record.scorers import Scorer
from gencallbacks._store.records import ModelRecord


def record_model(host: EvalModule, scorer: Scorer, train: Examples, heldout: Heldout) -> ModelRecord:
    """A model's losses on its training data and on held-out data, or a note that says why there are none."""
    if heldout.loader is None:
        return ModelRecord(n=len(train), note=NO_HELDOUT)
    record = ModelRecord(n=len(train), against=heldout.against, note=heldout.note)
    side = "training"
    try:
        load_evaluated(host, scorer, train)
        scorer = scorer.fitted(host, train)
        train_loss, side = labelled_losses(scorer.score(host, train)), heldout.against
        heldout_loss = labelled_losses(scorer.score(host, heldout.data()))
    except Exception as error:
        log.warning("The %s data cannot be scored.", side, exc_info=True)
        note = f"the {side} data cannot be scored ({describe(error)})."
        return replace(record, note=note)
    if not len(train_loss) or not len(heldout_loss):
        return replace(
            record, note=f"no example of the {heldout.against if len(train_loss) else 'training'} data has a label."
        )
    if not (np.isfinite(train_loss).all() and np.isfinite(heldout_loss).all()):
        return replace(record, note="your model gives NaN or infinite losses.")
    return replace(record, train_loss=train_loss, heldout_loss=heldout_loss)
