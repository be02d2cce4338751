"""The shipped studies of MNIST and CIFAR-10: their headline figures, and their audit beside LiRA and RMIA.

The baselines get the same stored copies and the same examples as the audit.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from experiments import attacks
from experiments.tables import Row, cell, columns_of, markdown, report_on, where
from gencallbacks._analyse.runs import Runs
from gencallbacks._estimators import roc
from gencallbacks._estimators.calibration import among_runs
from gencallbacks._estimators.cascade import cascade
from gencallbacks._report.parts import Privacy
from gencallbacks._report.quantity import Quantity
from gencallbacks._report.report import Report
from gencallbacks._report.selections import quantities
from gencallbacks._store.store import Store

CELLS = [{"config": config, "seed": seed} for config in ("mnist", "cifar10") for seed in range(3)]
RATES = {"at_1_in_100": 0.01, "at_1_in_1000": 0.001}
_TWINS = 32
_SCALING_FACTORS = np.linspace(0, 1, 11)
_SHOWN = ("gap", "information", "eta", "bounds/contraction", "bounds/no_contraction", "bounds/loss_information")
_SHOWN += ("bounds/transport_predictions", "transport/", "model/")


def study(config: str, seed: int, data: Path) -> tuple[Report, Store]:
    """Seed 0 is the config's own. The others draw other images, initial weights and coins, and have no twins."""
    out = Path("sweeps/audit", f"{config}-{seed}", "study")
    seeds = [f"--{key}={seed}" for key in ("seed_everything", "data.seed", "generalization.seed")]
    options = {"twins": 0 if seed else _TWINS, "checkpoints": 0, "repeats": 0, "max_time": "null"}
    return report_on(config, data, out, *seeds, *(f"--generalization.{k}={v}" for k, v in options.items())), Store(out)


def measure(config: str, seed: int, data: Path, folder: Path) -> list[Row]:
    (report, store), rng = study(config, seed, data), np.random.default_rng(seed)
    own = {**_baselines_on_own_model(store, rng), **_audited(report.model.privacy, "")}
    copies = {}
    if seed == 0:
        alone = report_on(config, data, folder / "alone", "--generalization.runs=0")
        own |= _audited(alone.model.privacy, ", runs=0")
        copies = _attacks_on_copies(store, rng)
    rows = [{"target": None, "name": name, **columns_of({"value": each})} for name, each in _figures(report).items()]
    for target, found in (("own model", own), ("copies", copies)):
        rows += [{"target": target, "name": name, **columns_of(rates)} for name, rates in found.items()]
    return [{"config": config, "seed": seed, **row} for row in rows]


def odds_of_copies(runs: Runs, rng: np.random.Generator) -> list[np.ndarray]:
    """The cascade's log odds [runs, examples] that a run trained on an example, from the outputs back."""
    pairs = runs.witnessed_pairs
    member = runs.trained_rows[:, : 2 * pairs]
    layers = (among_runs(runs.witnesses(name, pairs), member) for name in reversed(runs.layers))
    pair = np.tile(np.arange(2 * pairs) // 2, len(member))
    odds = cascade(among_runs(runs.outputs(pairs), member), layers, member.ravel(), pair, rng)
    return [each.reshape(member.shape) for each in odds]


def _figures(report: Report) -> dict[str, Quantity]:
    found = {name: each for name, each in quantities(report) if name.startswith(_SHOWN) and "privacy" not in name}
    for prefix, layers in (("", report.layers), ("model/", report.model.layers)):
        for key in ("information", "eta"):
            found |= {f"{prefix}{key}_layer_{number}": getattr(each, key) for number, each in enumerate(layers, 1)}
    plain = {"soft_gap": report.bounds["transport_predictions"].gap, "model/error": report.model.gap.heldout_loss}
    plain |= {"audited": report.model.privacy.audited, "audited_beside": report.model.privacy.heldout}
    return found | {name: Quantity(value=value, status="ok") for name, value in plain.items()}


def _audited(privacy: Privacy, suffix: str) -> dict[str, dict[str, Quantity]]:
    found = {"outputs": privacy.outputs, "weights": privacy.weights}
    return {
        f"audit, {name}{suffix}": dict(zip(RATES, (each, each.at_one_in_1000), strict=True))
        for name, each in found.items()
    }


def _log_odds_on_heldout(store: Store, runs: Runs) -> np.ndarray:
    return runs.stack(f"audited/{store.read_model().audit_digest}/outputs")[..., 1]


def _baselines_on_own_model(store: Store, rng: np.random.Generator) -> dict[str, dict[str, Quantity]]:
    """The offline attacks, since no copy has trained on a held-out example."""
    runs, audited = Runs.read(store), store.read_model().audited
    sides = [audited[f"{side}/outputs"][:, 1].astype(np.float64) for side in ("train", "heldout")]
    target, members = np.concatenate(sides), len(sides[0])
    member, on_heldout = np.arange(len(target)) < members, _log_odds_on_heldout(store, runs)
    copies = np.hstack([runs.rows("log_odds")[:, :members], on_heldout])
    # As in the audit, a held-out example gets a random half of the copies, or their number would give it away.
    unseen = np.hstack([~runs.trained_rows[:, :members], rng.random(on_heldout.shape) < 0.5])
    ratios = (attacks.ratio_offline(target, copies, unseen, a) for a in _SCALING_FACTORS)
    statistics = {
        "score": [target],
        "LiRA, pooled variance": [attacks.lira_offline(target, copies, unseen, pooled=True)],
        "LiRA, per-example variance": [attacks.lira_offline(target, copies, unseen, pooled=False)],
        "RMIA": [attacks.rmia(each, each[~member]) for each in ratios],
    }
    return {name: _best_rates(each, member, rng) for name, each in statistics.items()}


def _attacks_on_copies(store: Store, rng: np.random.Generator) -> dict[str, dict[str, Quantity]]:
    """Each copy is the target in turn, and the others are its references. One threshold serves all targets."""
    runs = Runs.read(store)
    odds = odds_of_copies(runs, rng)
    member, population = runs.trained_rows[:, : odds[0].shape[1]], _log_odds_on_heldout(store, runs)
    scores, everywhere = runs.rows("log_odds")[:, : member.shape[1]], np.ones(population[1:].shape, dtype=bool)

    def attacked(run: int) -> dict[str, np.ndarray]:
        others = np.arange(len(scores)) != run
        given = scores[run], scores[others], ~member[others]
        usual = attacks.ratio_offline(population[run], population[others], everywhere, a=1)
        return {
            "score": scores[run],
            "LiRA, pooled variance": attacks.lira_online(*given, pooled=True),
            "LiRA, per-example variance": attacks.lira_online(*given, pooled=False),
            "RMIA": attacks.rmia(attacks.ratio_online(*given), usual),
            "audit, outputs": odds[0][run],
            "audit, weights": odds[-1][run],
        }

    found = list(map(attacked, range(len(scores))))
    rates = {name: _best_rates([np.hstack([each[name] for each in found])], member.ravel(), rng) for name in found[0]}
    # The targets share their examples, which the intervals do not allow for.
    return {
        name: {key: Quantity(value=q.value, status="ok") for key, q in each.items()} for name, each in rates.items()
    }


def _best_rates(statistics: Iterable[np.ndarray], member: np.ndarray, rng: np.random.Generator) -> dict[str, Quantity]:
    """At each false-positive rate, the true-positive rate of the statistic that turns out best."""
    found = {}
    for key, rate in RATES.items():
        value, low, high = max(roc.true_positives(each[member], each[~member], rate, rng).rate for each in statistics)
        found[key] = Quantity(value=value, low=low, high=high, status="ok")
    return found


def summarise(rows: list[Row]) -> None:
    titles = [f"{each['config']}, seed {each['seed']}" for each in CELLS]
    for target in (None, "own model", "copies"):
        own = where(rows, target=target)
        names = dict.fromkeys(row["name"] for row in own)
        lines = ([name, *(_shown(where(own, name=name, **each)) for each in CELLS)] for name in names)
        markdown([f"{target}: % found at 1%; at 0.1%" if target else "figure", *titles], lines)


def _shown(rows: list[Row]) -> str:
    if not rows:
        return ""
    if (row := rows[0])["target"]:
        return "; ".join(cell(row, key, scale=100) for key in RATES)
    second = row.get("value_out_of_fold")
    return cell(row, "value") + ("" if second is None else f"; out of fold {second:.0f}")
