"""Ranks studies by their held-out metric, and says for each whether it is behind the best beyond chance and doubt."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from gencallbacks._analyse.candidate import Candidate
from gencallbacks._analyse.quantities import measured, unavailable
from gencallbacks._estimators.difference import difference
from gencallbacks._plan import MIN_RUNS
from gencallbacks._report.quantity import Metric, Quantity, Status
from gencallbacks._report.ranking import Basis, Place, Ranking
from gencallbacks._report.report import Report
from gencallbacks._report.selections import has_failed

# For each name its studies: one, or in a sweep one per pool.
Entries = Mapping[str, Sequence[Candidate]]
_FIRST = Quantity(value=0.0, low=0.0, high=0.0, unit="loss", status="ok", note="It does best on the held-out examples.")
# The parts of a fingerprint that a seed changes.
_SEEDED = ("initial weights", "first step", "plan", "data")
SEED = re.compile(r"(^|[._])(seed|random_state)$")
_NAMES_A_LOSS = re.compile("loss|criterion", re.IGNORECASE)
_ONE_TRAINING = (
    f"One training cannot tell a better setting from a lucky seed. Measure each with `runs={MIN_RUNS}` or more."
)
_OWN_LOSSES = "Each is measured by its own training loss. If a setting changes that, pass the same `loss_fn` to all."


def rank(entries: Entries) -> Ranking:
    """The entries by their held-out metric, the best first. Each counts with as many pools as all of them have."""
    pools = min(map(len, entries.values()))
    entries = {name: studies[:pools] for name, studies in entries.items()}
    loss = Counter(_judged_by(studies[0]) for studies in entries.values()).most_common(1)[0][0]
    alike = {name: studies for name, studies in entries.items() if _judged_by(studies[0]) == loss}
    basis = _basis(alike)
    ranked = _with_losses(alike, basis)
    values = {name: fmean(study.loss_on(basis) or 0 for study in studies) for name, studies in ranked.items()}
    # A study that is alone has no rank.
    order = sorted(values, key=values.__getitem__) if len(values) > 1 else []
    # A winner must beat every other study, which is the harder by chance the more there are. So it needs no correction.
    places = [_place(name, order[0], ranked, basis, 1) for name in order]
    if len(order) > 2 and any(place.behind.is_noise for place in places):
        # Without a winner each place is a claim of its own, and any pair could have been compared.
        places = [_place(name, order[0], ranked, basis, math.comb(len(order), 2)) for name in order]
    for name in (name for name in entries if name not in order):
        places.append(Place(name, None, None, unavailable(_why_unranked(name, entries, ranked, loss, basis), "loss")))
    metric = _metric_of([studies[0] for studies in (ranked or alike).values()], basis)
    return Ranking(
        places=places, basis=basis, metric=metric, notes=_notes({name: ranked[name] for name in order}, basis)
    )


def _judged_by(study: Candidate) -> str:
    return study.report.loss if study.metric is None else study.metric.name


def _metric_of(studies: Sequence[Candidate], basis: Basis) -> Metric:
    """What the studies are ranked by, with a constant guess's value if a report has that on the same examples."""
    function, report = studies[0].metric, studies[0].report
    owner = report.model if basis == "model" else None if basis == "outside" else report
    if function is None:
        constant = None if owner is None else owner.constant_loss
        is_error = report.classification
        return (
            Metric(name="error", title="error", unit="share", constant=constant)
            if is_error
            else Metric(constant=constant)
        )
    return Metric(
        name=function.name,
        title=function.title,
        unit=function.unit,
        is_loss=False,
        higher_is_better=function.higher_is_better,
        constant=owner.metric.constant if owner is not None and owner.metric.name == function.name else None,
    )


def _with_losses(entries: Entries, basis: Basis) -> Entries:
    return {name: studies for name, studies in entries.items() if None not in (x.loss_on(basis) for x in studies)}


def _basis(entries: Entries) -> Basis:
    """The pool, if it is the same data in all studies and does not leak. Else the best that they have in common."""
    with_runs, with_model = _with_losses(entries, "pool"), _with_losses(entries, "model")
    without_study = any(not studies[0].report.n for studies in with_model.values())
    if len(with_model) > max(len(with_runs), 1) and (without_study or len(with_runs) < 2):
        return "model"
    if len(with_runs) < 2:
        return "report" if len(_with_losses(entries, "report")) > 1 else "pool"
    if _all_agree(with_runs, _are_one_sound_pool):
        return "pool"
    scored = _with_losses(with_runs, "outside").keys() == with_runs.keys()
    return "outside" if scored and _all_agree(with_runs, lambda a, b: a.has_data_of(b, "outside")) else "pool"


def _all_agree(entries: Entries, agree: Callable[[Candidate, Candidate], bool]) -> bool:
    first, *others = entries.values()
    return all(agree(a, b) for studies in others for a, b in zip(first, studies, strict=True))


def _are_one_sound_pool(a: Candidate, b: Candidate) -> bool:
    if a.leaks or b.leaks:
        return False
    # Digests depend on the pool's order. In the same order, other digests mean other values, such as augmented ones.
    reordered = not np.array_equal(a.pool, b.pool) and a.has_labels_of(b)
    return a.has_data_of(b, "pool") or (reordered and not a.failed_outside and not b.failed_outside)


def _place(name: str, first: str, ranked: Entries, basis: Basis, comparisons: int) -> Place:
    """An entry's place behind the first, as one of so many comparisons."""
    studies, metric = ranked[name], ranked[name][0].metric
    loss = fmean(study.loss_on(basis) or 0 for study in studies)
    value = loss if metric is None else float(metric.from_loss(np.array(loss)))
    place = Place(name, value, fmean(study.mean_loss_on(basis) or 0 for study in studies), _FIRST)
    if name == first:
        return place
    if basis == "report":
        return replace(place, behind=unavailable("without the runs' files there is no interval.", "loss"))
    behind, ahead = ([study.losses[basis] for study in ranked[each]] for each in (name, first))
    found = difference(behind, ahead, comparisons)
    pools = zip(ranked[first], studies, strict=True)
    doubts = tuple(dict.fromkeys(doubt for best, other in pools for doubt in _doubts(best, other, basis)))
    status: Status = "noise" if found.low <= 0 else "unproven" if doubts else "ok"
    note = "How much worse it does than the first."
    note = " ".join([note, *(["It is too close to call."] if status == "noise" else []), *doubts])
    return replace(
        place, behind=replace(measured(found, "loss" if metric is None else "", note), status=status), doubts=doubts
    )


def _doubts(best: Candidate, other: Candidate, basis: Basis) -> list[str]:
    """What, other than a better setting, could have put one study ahead of another."""
    same_data = best.has_data_of(other, basis) or (basis == "pool" and best.has_labels_of(other))
    of_runs, ours, theirs = basis != "model", best.report, other.report
    applies = {
        "Nothing shows that they were scored on the same data. Give them the same validation or test data.": (
            not same_data
        ),
        "They may not measure the same loss. Give them the same `loss_fn` and `loss_range`.": (
            best.metric is None and not _same_loss(best, other)
        ),
        "Their steps compare the outputs with different targets, such as rescaled ones. Give them one `loss_fn`.": (
            same_data and best.has_other_targets(other, basis)
        ),
        f"Not all have the same {best.lacking}, so they are ranked by their loss. Give them the same `metric`.": (
            bool(best.lacking)
        ),
        "A failed outside check favours the study that memorises most. Give them the same validation or test data.": (
            basis == "pool" and (best.leaks or other.leaks)
        ),
        "Some runs of the first diverged, and its loss is that of the others.": of_runs and ours.diverged > 0,
        "The first one's runs trained on more of the same data. Give them the same `n`.": (
            of_runs and best.size == other.size and ours.n > theirs.n
        ),
        "They seem to differ only in their seeds or initial weights.": of_runs and _one_setting(best, other),
        _ONE_TRAINING: not of_runs,
    }
    return [doubt for doubt, holds in applies.items() if holds]


def _same_loss(a: Candidate, b: Candidate) -> bool:
    """Whether nothing shows that two losses of one name are different functions."""
    first, second = a.report, b.report
    if first.classification:
        return True
    if a.limits != b.limits:
        return False
    if a.loss_form and b.loss_form and a.loss_form != b.loss_form:
        return False
    if first.loss != "training loss":
        return _same_loss_fn(first, second)
    named = [name for name, value in first.settings.items() if _NAMES_A_LOSS.search(f"{name} {value}")]
    named = [name for name in named if name != "model" and name in second.settings]
    differ = [name for name in _differing(a, b) if name in first.settings and name in second.settings]
    return a.first_release == b.first_release and not any(f"{x}.".startswith(f"{y}.") for x in differ for y in named)


def _same_loss_fn(*reports: Report) -> bool:
    return len({each.fingerprint["measurement"] for each in reports if "measurement" in each.fingerprint}) < 2


def _differing(a: Candidate, b: Candidate) -> list[str]:
    first, second = a.report.settings, b.report.settings
    return [name for name in {**first, **second} if first.get(name) != second.get(name)]


def _one_setting(a: Candidate, b: Candidate) -> bool:
    """Whether two studies differ in nothing but what a seed decides."""
    first, second = a.report.fingerprint, b.report.fingerprint
    differing = _differing(a, b)
    if "module" not in first or not all(map(SEED.search, differing)):
        return False
    # A seed that the module keeps is part of its digest. Data that differs under one seed is a setting.
    seeded = {*_SEEDED, *(["module"] if any(name.startswith("model.") for name in differing) else [])}
    # The digest of a Lightning study's data is of its pool, which the study's seed draws.
    draws_data = any(name.startswith("data.") for name in differing) or ("seed" in differing and a.report.layers)
    seeded -= set() if draws_data else {"data"}
    return all(first.get(part) == second.get(part) for part in {*first, *second} - seeded)


def _why_unranked(name: str, entries: Entries, ranked: Entries, loss: str, basis: Basis) -> str:
    if name in ranked:
        return "no other study has a held-out loss of the same kind."
    study = next((x for x in entries[name] if x.loss_on(basis) is None), entries[name][0])
    report = study.report
    if _judged_by(study) != loss:
        return f"it measures another loss: {report.loss}, not {loss}. Give them the same `loss_fn`."
    if has_failed(report.checks, "course"):
        return "its copies are another learner than yours."
    if not study.digests:
        return "only its report is there. Name the study's folder, with its runs."
    if basis == "model" or not report.n:
        return "it has no model of yours that was scored on held-out data, as a study with `runs=0` needs of all."
    if report.runs >= MIN_RUNS:
        return "its runs are missing, or their losses are infinite."
    if report.diverged:
        return f"{report.diverged} of its runs diverged, and fewer than {MIN_RUNS} are left."
    return f"it has {report.runs} runs, and needs {MIN_RUNS}. Run its script again."


def _notes(ranked: Entries, basis: Basis) -> list[str]:
    notes, studies = [], [study for each in ranked.values() for study in each]
    if basis != "model":
        for name, each in ranked.items():
            diverged = sum(study.report.diverged for study in each)
            if diverged:
                notes.append(f"{name}: {diverged} of its runs diverged, and its loss is that of the others.")
            if not all(study.report.finished for study in each):
                notes.append(f"{name} is not finished, and is ranked by the runs that it has.")
    if studies and _judged_by(studies[0]) == "training loss" and not all(study.loss_form for study in studies):
        notes.append(_OWN_LOSSES)
    if (
        basis == "report"
        and len({str(study.report.loss_range_is_fixed and study.report.loss_range) for study in studies}) > 1
    ):
        notes.append("The reports clip their losses to different ranges, so the order may be wrong.")
    return notes
