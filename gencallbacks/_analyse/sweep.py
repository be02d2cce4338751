"""Tables over many studies: their quantities, spread between pools, ranking, and rank correlations with the gap."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from scipy.stats import kendalltau

from gencallbacks._analyse.analyses import ANALYSES
from gencallbacks._analyse.bounds import BOUNDS
from gencallbacks._report.quantity import Quantity
from gencallbacks._report.ranking import Ranking
from gencallbacks._report.report import Report
from gencallbacks._report.selections import quantities

Row = dict[str, Any]
_BY_LAYER = ("information", "eta")


def row_of(setting: Mapping[str, str], pool: int, folder: str, report: Report) -> Row:
    """One study as a row: each quantity's value, interval and status.

    A bound that is noise is entered with its upper limit. A figure of the earlier method counts as unavailable, so that
    no column mixes the two.
    """
    row: Row = {**setting, "pool": pool, "study": folder, "n": report.n, "runs": report.runs, "H": len(report.layers)}
    row.update({f"{check.name}_check_passed": check.passed for check in report.checks})
    numbered = list(enumerate(report.layers, 1))
    layers = [(f"{key}_layer_{number}", getattr(layer, key)) for key in _BY_LAYER for number, layer in numbered]
    for key, stored in [*quantities(report), *layers]:
        quantity = Quantity() if stored.earlier_method else stored
        name, numbers = _column(key), {"": quantity.shown_value, "_low": quantity.low, "_high": quantity.high}
        row.update({name + end: _rounded(value) for end, value in numbers.items()})
        row[f"{name}_status"] = quantity.status
    return row


def points(rows: Sequence[Row], keys: Sequence[str]) -> list[Row]:
    """A row per point: the means over the pools, each quantity's standard deviation between them, and its statuses."""
    groups: dict[tuple[object, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(key) for key in keys), []).append(row)
    found = []
    for setting, group in groups.items():
        point = {**dict(zip(keys, setting, strict=True)), "pools": len(group), "n": group[0]["n"], "H": group[0]["H"]}
        for name in _quantity_columns(group):
            values = [row[name] for row in group if row.get(name) is not None]
            for column in (name, f"{name}_low", f"{name}_high"):
                known = [row[column] for row in group if row.get(column) is not None]
                point[column] = _rounded(fmean(known)) if known and len(known) == len(values) else None
            point[f"{name}_sd"] = float(f"{stdev(values):.3g}") if len(values) > 1 else None
            point[f"{name}_status"] = "/".join(Counter(row.get(f"{name}_status") or "unavailable" for row in group))
        checks = [value for row in group for key, value in row.items() if key.endswith("_check_passed")]
        found.append({**point, "failed_checks": sum(passed is False for passed in checks)})
    return found


def ranking_rows(ranking: Ranking, by_name: Mapping[str, Row], keys: Sequence[str]) -> list[Row]:
    """A row per point, the best first, with how far it is behind that."""
    rows = []
    for place in ranking.places:
        row, behind = {key: by_name[place.name][key] for key in keys}, place.behind
        numbers = {"heldout_loss": place.heldout_loss, "behind": behind.value, "low": behind.low, "high": behind.high}
        numbers.update({} if ranking.metric.is_loss else {"metric": place.value})
        row.update({name: _rounded(value) for name, value in numbers.items()})
        rows.append({**row, "status": behind.status, "note": behind.note})
    return rows


def correlations(found: Sequence[Row]) -> list[Row]:
    """Each quantity's rank correlation with the gap, Kendall's tau, over the points of a sweep.

    Points at which it is noise in every pool are left out. It needs three points, and values that differ.
    """
    restates = {_column(key): entry.restates_gap for table in (ANALYSES, BOUNDS) for key, entry in table.items()}
    restates.update(
        dict.fromkeys(("model_gap", "metric", "gain_from_data", "predicted_gain", "wrong_labels"), "partly")
    )
    # Every figure of the user's own model is read from its outputs on training and held-out examples.
    restates.update({name: "partly" for name in _quantity_columns(found) if name.startswith("own_")})
    rows = []
    for name in _quantity_columns(found):
        if name == "gap" or name.startswith(tuple(f"{key}_layer_" for key in _BY_LAYER)):
            continue
        usable = [at for at in found if None not in (at.get(name), at["gap"]) and at[f"{name}_status"] != "noise"]
        values, gaps = [point[name] for point in usable], [point["gap"] for point in usable]
        test = kendalltau(values, gaps) if len(usable) > 2 and len(set(values)) > 1 and len(set(gaps)) > 1 else None
        tau, p = (None, None) if test is None else (round(float(test.statistic), 3), float(f"{test.pvalue:.2g}"))
        rows.append({"figure": name, "tau": tau, "p": p, "points": len(usable), "restates_gap": restates.get(name)})
    return rows


def bound_column(key: str) -> str:
    """The column of a bound. One of the user's own could have the name of any other column."""
    return key if key in BOUNDS else f"bound_{key}"


def _column(key: str) -> str:
    """The name of a quantity's column, from the key under which it is logged."""
    if key.startswith("bounds/"):
        return bound_column(key.removeprefix("bounds/"))
    return key.replace("model/", "own/").replace("bounds/", "").removeprefix("predictors/").replace("/", "_")


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")


def _quantity_columns(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(key.removesuffix("_status") for row in rows for key in row if key.endswith("_status")))
