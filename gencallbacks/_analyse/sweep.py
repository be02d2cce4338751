"""Tables over many studies: their figures, the spread between pools, and rank correlations with the gap."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from scipy.stats import kendalltau

from gencallbacks._report import Bound, Report, figures

Row = dict[str, Any]

# Functions of the training and held-out losses themselves, which go with the gap by construction.
RESTATING = (
    "heldout_loss",
    "information_in_loss",
    "loss_information",
    "transport_loss",
    "e_cmi",
    "variance",
    "binary_js",
)
# I_0 is at least I_loss, and is read from the held-out scores too.
PARTLY_RESTATING = (
    *("information", "contraction", "no_contraction", "contraction_weights", "contraction_assumed", "f_cmi"),
    *("safe_eta", "critical_eta", "train_loss", "model_gap", "transport_lower"),
)


def row_of(setting: Mapping[str, str], pool: int, folder: str, report: Report) -> Row:
    """A bound that is noise is entered with its upper limit."""
    row: Row = {**setting, "pool": pool, "study": folder, "n": report.n, "runs": report.runs, "H": len(report.layers)}
    layers = [(f"information_layer_{number}", layer.information) for number, layer in enumerate(report.layers, 1)]
    for name, quantity in [*figures(report), *layers]:
        name = name.removeprefix("bounds/").removeprefix("predictors/").replace("/", "_")
        value = quantity.high if isinstance(quantity, Bound) and quantity.status == "noise" else quantity.value
        row[name] = None if value is None else float(f"{value:.5g}")
        row[f"{name}_status"] = quantity.status
    return row


def points(rows: Sequence[Row], keys: Sequence[str]) -> list[Row]:
    """One row per point: each figure's mean over the pools, its standard deviation between them, and its statuses."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(key) for key in keys), []).append(row)
    found = []
    for setting, group in groups.items():
        point = {**dict(zip(keys, setting, strict=True)), "pools": len(group), "n": group[0]["n"], "H": group[0]["H"]}
        for name in _figure_names(group):
            values = [row[name] for row in group if row.get(name) is not None]
            point[name] = float(f"{fmean(values):.5g}") if values else None
            point[f"{name}_sd"] = float(f"{stdev(values):.3g}") if len(values) > 1 else None
            point[f"{name}_status"] = "/".join(Counter(row.get(f"{name}_status") or "unavailable" for row in group))
        found.append(point)
    return found


def correlations(found: Sequence[Row]) -> list[Row]:
    """Kendall's tau over the points at which a figure is not noise in every pool. It needs three, and a spread."""
    rows = []
    for name in _figure_names(found):
        if name == "gap" or name.startswith("information_layer"):
            continue
        usable = [p for p in found if None not in (p.get(name), p["gap"]) and p[f"{name}_status"] != "noise"]
        values, gaps = [point[name] for point in usable], [point["gap"] for point in usable]
        test = kendalltau(values, gaps) if len(usable) > 2 and len(set(values)) > 1 and len(set(gaps)) > 1 else None
        rows.append(
            {
                "figure": name,
                "tau": None if test is None else round(float(test.statistic), 3),
                "p": None if test is None else float(f"{test.pvalue:.2g}"),
                "points": len(usable),
                "restates_gap": "yes" if name in RESTATING else "partly" if name in PARTLY_RESTATING else "no",
            }
        )
    return rows


def _figure_names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(key.removesuffix("_status") for row in rows for key in row if key.endswith("_status")))
