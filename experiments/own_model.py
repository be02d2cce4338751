"""The report on one model, for simulated models whose information and risk are known."""

from dataclasses import replace

import numpy as np
from scipy.special import rel_entr

from experiments.learners import channel_capacity
from experiments.tables import Row, markdown, where
from gencallbacks._analyse.model_report import DELTA, model_report
from gencallbacks._analyse.runs import Runs
from gencallbacks._report.parts import ModelReport
from gencallbacks._store.records import ModelRecord, Request

N, HELDOUT, MODELS, CHECKPOINTS = 2000, 1000, 100, 20
INFORMED = ("faint", "planted", "memoriser")
CERTIFIED = ("one model", "best of 20", "best of 20, uncorrected", "bounded loss")
CELLS = [{"kind": kind} for kind in (*INFORMED, "blind", *CERTIFIED)]
# Training raises an example's score, which is otherwise standard normal, by this much.
_RAISED = {"blind": 0.0, "faint": 0.15, "planted": 0.6}
# A memoriser's chance of an error on an example that it has, and has not, trained on.
_ERRS = np.array([0.02, 0.2])
_RISK = 0.1


def report_of(
    scores: list[np.ndarray], losses: list[np.ndarray], classification: bool = True, **fields: object
) -> ModelReport:
    """The report on a model with these scores and losses on its training and on its held-out examples."""
    names = ("train_score", "heldout_score", "train_loss", "heldout_loss")
    shipped, paired = dict(zip(names, [*scores, *losses], strict=True)), {}
    for side, score, loss in zip(("train", "heldout"), scores, losses, strict=True):
        paired[f"{side}/outputs"] = np.stack([loss, score], axis=1)
        paired[f"{side}/labelled"] = np.ones(len(score), dtype=bool)
    record = ModelRecord(
        n=len(scores[0]), against="test", shipped=shipped, paired=paired, why_no_witnesses="the model is simulated."
    )
    request = Request(runs=0, loss="loss", classification=classification, loss_range=[0, 1])
    return model_report(replace(record, **fields), Runs(request=request, n=0), design_effect=1, failed=False)


def informed(kind: str, rng: np.random.Generator) -> Row:
    """One model's information. The truth is N times the Jensen-Shannon divergence between its two sides' scores."""
    if kind == "memoriser":
        losses = [(rng.random(size) < chance).astype(float) for size, chance in zip((N, HELDOUT), _ERRS, strict=True)]
        # The size of a margin says nothing here, so all information is in its sign.
        scores = [(1 - 2 * loss) * rng.exponential(size=len(loss)) for loss in losses]
        truth = N * float(np.mean(rel_entr(_ERRS, _ERRS.mean()) + rel_entr(1 - _ERRS, 1 - _ERRS.mean())))
    else:
        scores = [rng.normal(_RAISED[kind], size=N), rng.normal(size=HELDOUT)]
        truth = N * float(channel_capacity(_RAISED[kind] / 2)) if _RAISED[kind] else 0.0
        losses = [(score < -1).astype(float) for score in scores]
    found = report_of(scores, losses).information
    return {
        "truth": truth,
        "information": found.value,
        "too_high": int(found.low > truth),
        "noise": int(found.is_noise),
    }


def certified(kind: str, rng: np.random.Generator) -> Row:
    """Every candidate has the same risk and errs independently, which is the worst case for picking the best."""
    count, bounded = CHECKPOINTS if kind.startswith("best") else 1, kind == "bounded loss"
    losses = rng.beta(0.1, 0.9, (count, HELDOUT)) if bounded else (rng.random((count, HELDOUT)) < _RISK).astype(float)
    sides = [np.zeros(10), losses[losses.mean(axis=1).argmin()]]
    candidates = 1 if kind.endswith("uncorrected") else count
    value = report_of([-side for side in sides], sides, not bounded, candidates=candidates).certificate.value
    return {"certificate": value, "failed": int(value < _RISK)}


def measure(kind: str) -> list[Row]:
    rng, one = np.random.default_rng(CELLS.index({"kind": kind})), certified if kind in CERTIFIED else informed
    # A rate of failure near delta takes many models to tell from it.
    rows = [one(kind, rng) for _ in range(MODELS * (50 if kind in CERTIFIED else 1))]
    return [{"kind": kind, "models": len(rows), **{key: float(np.mean([row[key] for row in rows])) for key in rows[0]}}]


def summarise(rows: list[Row]) -> None:
    for kinds in ((*INFORMED, "blind"), CERTIFIED):
        own = [row for kind in kinds for row in where(rows, kind=kind)]
        columns = [key for key, value in own[0].items() if value is not None]
        markdown(columns, ([row[key] for key in columns] for row in own))
    print(f"A certificate may fail in {DELTA:.0%} of the models.")
