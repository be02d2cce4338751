"""The information in the user's own model, and the audit of which training examples it gives away.

Both ask the cascade to tell training examples from held-out ones. That shows membership only if the two have one law.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gencallbacks._analyse.chain import Chain
from gencallbacks._analyse.quantities import measured, unavailable
from gencallbacks._analyse.runs import Runs
from gencallbacks._estimators import roc
from gencallbacks._estimators.calibration import beside_runs, normal_scores
from gencallbacks._estimators.cascade import cascade
from gencallbacks._estimators.intervals import LEVEL, Estimate
from gencallbacks._estimators.membership import levels
from gencallbacks._plan import AUDITED_EXAMPLES
from gencallbacks._report.parts import OUTPUTS, Exposed, Privacy
from gencallbacks._report.quantity import Exposure, Quantity
from gencallbacks._store.arrays import Arrays, checksum, under
from gencallbacks._store.records import ModelRecord
from gencallbacks._texts import by_number

_RATE, _STRICT_RATE = 0.01, 0.001
_FEWEST_HELDOUT = {_RATE: 100, _STRICT_RATE: AUDITED_EXAMPLES}
_NO_ALL_CLEAR = "A stronger attack may find more, so a low figure does not show that the model is private."


@dataclass(frozen=True)
class _Attack:
    """The cascade's log odds, from the outputs back, for some training rows and then for held-out ones."""

    odds: list[np.ndarray]
    member: np.ndarray
    train_rows: np.ndarray
    runs: int = 0


_last_chain: dict[str, tuple[Chain, _Attack]] = {}


def information_and_audit(record: ModelRecord, runs: Runs, n: int, floor: Estimate) -> tuple[Chain, Privacy]:
    """For a model with n training examples. `floor` is the information that its gap shows."""
    chain, attack = _remembered_chain(record, n, floor)
    rng = np.random.default_rng(1)
    arrays, layers = record.audited or record.paired, _witnessed_layers(record)
    rows = _labelled_rows(arrays)
    if record.audited or len(rows[0]) != len(rows[1]):
        attack = _attack(arrays, layers, rows, _helpers(runs, record), rng)
    privacy = _privacy(attack, under(arrays, "train/"), layers, record.why_no_witnesses, rng)
    texts = by_number(record.described)
    return chain, replace(privacy, exposed=[replace(each, text=texts.get(each.index)) for each in privacy.exposed])


def information_in_outputs(record: ModelRecord, n: int, floor: Estimate) -> Chain:
    """The chain of a record that has only scores, without an audit."""
    return _chain(replace(record, layers=[]), n, floor, np.random.default_rng(0))[0]


def _remembered_chain(record: ModelRecord, n: int, floor: Estimate) -> tuple[Chain, _Attack]:
    """A study reports on the user's model before its runs and after them, and this part does not depend on those."""
    key = checksum(record.paired, repr((record.layers, record.why_no_witnesses, n, floor)))
    found = _last_chain.get(key) or _chain(record, n, floor, np.random.default_rng(0))
    _last_chain.clear()
    _last_chain[key] = found
    return found


def _chain(record: ModelRecord, n: int, floor: Estimate, rng: np.random.Generator) -> tuple[Chain, _Attack]:
    rows = [rng.permutation(each) for each in _labelled_rows(record.paired)]
    pairs = min(map(len, rows))
    attack = _attack(record.paired, _witnessed_layers(record), [each[:pairs] for each in rows], None, rng)
    # The levels want each pair's two members side by side.
    member, *odds = (each.reshape(2, pairs).T.reshape(1, -1) for each in (attack.member, *attack.odds))
    return Chain.of(levels(odds, member, floor, rng), n, len(record.layers), record.why_no_witnesses), attack


def _witnessed_layers(record: ModelRecord) -> list[str]:
    return [] if record.why_no_witnesses else record.layers


def no_audit(reason: str) -> Privacy:
    missing = _missing(reason)
    return Privacy(outputs=missing, weights=missing)


def _labelled_rows(arrays: Arrays) -> list[np.ndarray]:
    return [np.flatnonzero(arrays[f"{side}/labelled"]) for side in ("train", "heldout")]


def _helpers(runs: Runs, record: ModelRecord) -> tuple[Runs, str] | None:
    """The runs that have witnesses on the audit's examples, with the prefix of their arrays on the held-out ones."""
    prefix = f"audited/{record.audit_digest}/"
    helpers = replace(runs, runs=[run for run in runs.runs if f"{prefix}outputs" in run.final])
    return (helpers, prefix) if helpers.enough else None


def _attack(
    arrays: Arrays,
    layers: Sequence[str],
    rows: Sequence[np.ndarray],
    helpers: tuple[Runs, str] | None,
    rng: np.random.Generator,
) -> _Attack:
    """The cascade on these `rows` of the two sides. Rows at one place on both sides share a fold."""
    train, heldout = rows
    member = np.arange(len(train) + len(heldout)) < len(train)

    def own(name: str) -> np.ndarray:
        return np.concatenate([arrays[f"train/{name}"][train], arrays[f"heldout/{name}"][heldout]])

    names = [OUTPUTS, *(f"witnesses/{layer}" for layer in reversed(layers))]
    if helpers is None:
        features = (normal_scores(own(name)) for name in names)
    else:
        runs, prefix = helpers
        # No run trained on a held-out example. A random half stands in, or their number would give it away.
        unseen = np.hstack([~runs.trained_rows[:, train], rng.random((len(runs.runs), len(heldout))) < 0.5])
        features = (beside_runs(own(name), _of_runs(runs, prefix, name, rows), unseen) for name in names)
    unit = np.concatenate([np.arange(len(train)), np.arange(len(heldout))])
    odds = cascade(next(features), features, member, unit, rng)
    return _Attack(odds, member, train, 0 if helpers is None else len(helpers[0].runs))


def _of_runs(runs: Runs, prefix: str, name: str, rows: Sequence[np.ndarray]) -> np.ndarray:
    """[runs, examples, k]: the runs' outputs, or their `write` in one layer, on these rows of the two sides."""
    pairs, (train, heldout) = runs.witnessed_pairs, rows
    pool = runs.outputs(pairs) if name == OUTPUTS else runs.witnesses(name.partition("/")[2], pairs)[..., :1]
    untrained = np.zeros((heldout.max() + 1, 1))
    return np.hstack([pool[:, train], [run.final.get(prefix + name, untrained)[heldout] for run in runs.runs]])


def _privacy(
    attack: _Attack, train: Arrays, layers: Sequence[str], why_no_witnesses: str, rng: np.random.Generator
) -> Privacy:
    member = attack.member
    outputs = _exposure(attack.odds[0], member, "its outputs", rng)
    weights = _exposure(attack.odds[-1], member, "its weights", rng) if layers else _missing(why_no_witnesses)
    if layers:
        # Whoever has the weights has the outputs too. On few examples the later stages can lose more than they gain.
        strict = max(weights.at_one_in_1000, outputs.at_one_in_1000, key=lambda found: found.value or 0)
        if (weights.value or 0) < (outputs.value or 0):
            note = f"The weights showed no more than the outputs. {outputs.note}"
            attack, weights = replace(attack, odds=attack.odds[:1]), replace(outputs, note=note)
        weights = replace(weights, at_one_in_1000=strict)
    listed = outputs.value is not None and "index" in train
    return Privacy(
        outputs=outputs,
        weights=weights,
        audited=int(member.sum()),
        heldout=int((~member).sum()),
        runs=attack.runs,
        exposed=_exposed(attack, train, [OUTPUTS, *reversed(layers)]) if listed else [],
    )


def _exposure(odds: np.ndarray, member: np.ndarray, seen: str, rng: np.random.Generator) -> Exposure:
    def found_at(rate: float) -> Quantity:
        members, others = odds[member], odds[~member]
        if len(others) < _FEWEST_HELDOUT[rate]:
            needed = f"{_FEWEST_HELDOUT[rate]} held-out examples, and the audit had {len(others)}"
            return unavailable(f"a false-positive rate of {100 * rate:g}% needs {needed}.")
        hits = roc.true_positives(members, others, rate, rng)
        note = f"The share of training examples that {seen} give away, at {100 * rate:g}% false positives."
        found = replace(measured(hits.rate, "share", f"{note} {_NO_ALL_CLEAR}"), null=rate)
        if hits.p <= LEVEL / 2 and hits.rate.low > rate:
            return found
        return replace(found, status="noise", note=f"Not clearly above chance. {found.note}")

    return Exposure(**vars(found_at(_RATE)), at_one_in_1000=found_at(_STRICT_RATE))


def _missing(reason: str) -> Exposure:
    return Exposure(**vars(unavailable(reason)), at_one_in_1000=unavailable(reason))


def _exposed(attack: _Attack, train: Arrays, names: Sequence[str]) -> list[Exposed]:
    """The training examples that the last level flags, the clearest first. `names` are those of the levels."""
    member = attack.member
    flags = np.array([odds[member] > roc.threshold(odds[~member], _RATE) for odds in attack.odds])
    own, others = attack.odds[-1][member], np.sort(attack.odds[-1][~member])
    rates = (1 + len(others) - np.searchsorted(others, own)) / (1 + len(others))
    index, source = (train[name][attack.train_rows] for name in ("index", "source_index"))
    return [
        Exposed(
            index=int(index[row]),
            source_index=int(source[row]),
            level=names[int(flags[:, row].argmax())],
            false_positive_rate=float(f"{rates[row]:.3g}"),
        )
        for row in np.argsort(-own, kind="stable")
        if flags[-1, row]
    ]
