"""Runs the sweeps in configs/experiments, and joins their tables."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from experiments.tables import ROOT, Row, markdown, read_csv, run_config, where
from gencallbacks._analyse.sweep import correlations, points
from gencallbacks._show.panel import Panel
from gencallbacks._show.sweep import sweep_panel

CELLS = [{"config": file.stem} for file in sorted((ROOT / "configs/experiments").glob("*.yaml"))]
DATA = ("mnist", "cifar10")
# Those that are about the 0-1 error, whose gap the tables hold.
BOUNDS = ("contraction", "no_contraction", "loss_information", "f_cmi", "e_cmi", "variance", "binary_js")
_LINES = ("gap", "train_loss", "contraction", "no_contraction", "loss_information", "f_cmi")
_TRENDS = {"n": "data.size", "noise": "data.label_noise", "epochs": "trainer.max_epochs"}
_LAYERS_KEPT = 4


def measure(config: str, data: Path) -> list[Row]:
    run_config(f"experiments/{config}", data)
    rows = [{"config": config, **row} for row in read_csv(Path("sweeps", config, "studies.csv"))]
    for row in rows:
        row["information_first_half"] = row.get(key := f"cumulative_information_layer_{row['H'] // 2}")
        row["information_first_half_status"] = row.get(f"{key}_status")
    deep = tuple(f"information_layer_{number}" for number in range(_LAYERS_KEPT + 1, 100))
    deep += tuple(f"cumulative_{name}" for name in deep)
    return [{key: value for key, value in row.items() if key.removesuffix("_status") not in deep} for row in rows]


def summarise(rows: list[Row]) -> None:
    published = _points(where(rows, config="f-cmi"))
    markdown(
        ["n", "gap", "sd", "f_cmi", "sd"],
        ([p[k] for k in ("n", "gap", "gap_sd", "f_cmi", "f_cmi_sd")] for p in published),
    )
    # The unchanged model is a point of three sweeps, and counts once.
    distinct = {data: _distinct(row for row in rows if row["config"].startswith(data)) for data in DATA}
    studies = [row for each in distinct.values() for row in each]
    found = {data: _points(each) for data, each in distinct.items()}
    print({data: len(each) for data, each in found.items()}, "points,", len(studies), "studies\n")
    usable = [point for each in found.values() for point in each if point["gap"] > 0]
    ratios = {
        key: [p[key] / p["gap"] for p in usable if p[key] and "noise" not in p[f"{key}_status"]] for key in BOUNDS
    }
    statuses = {key: dict(Counter(row[f"{key}_status"] for row in studies)) for key in BOUNDS}
    markdown(["bound", "median ratio", "statuses"], ([key, median(ratios[key]), statuses[key]] for key in BOUNDS))
    taus = zip(*(correlations(found[data]) for data in DATA), strict=True)
    markdown(["figure", *DATA, "restates"], ([a["figure"], a["tau"], b["tau"], a["restates_gap"]] for a, b in taus))
    for data in DATA:
        columns = [
            "H",
            "model.blocks",
            "train_loss",
            "gap",
            "gap_sd",
            "information",
            *(f"{name}{end}" for name in ("information_first_half", "contraction") for end in ("", "_status")),
            "eta",
            *("own_gap", "own_information", "own_eta"),
            *(f"own_{name}{end}" for name in ("contraction", "no_contraction") for end in ("", "_status")),
        ]
        markdown(columns, ([point[name] for name in columns] for point in _points(where(rows, config=f"{data}-depth"))))
        layers = [
            f"information_layer_{number}{end}" for number in range(1, _LAYERS_KEPT + 1) for end in ("", "_status")
        ]
        columns = [
            "model.dropout",
            "model.weight_decay",
            "model.shift",
            "heldout_loss",
            "gap",
            "information",
            "information_sd",
            *layers,
        ]
        markdown(
            columns,
            ([point[name] for name in columns] for point in _points(where(rows, config=f"{data}-regularisers"))),
        )
        columns = [
            *_TRENDS.values(),
            "train_loss",
            "gap",
            "contraction",
            "contraction_status",
            "loss_information",
            "f_cmi",
        ]
        markdown(
            columns, ([point[name] for name in columns] for point in _points(where(rows, config=f"{data}-trends")))
        )


def draw(rows: list[Row]) -> list[Panel]:
    found = []
    for data in DATA:
        trends = _points(where(rows, config=f"{data}-trends"))
        usual = {key: Counter(point[key] for point in trends).most_common(1)[0][0] for key in _TRENDS.values()}
        for name, key in _TRENDS.items():
            line = [
                {**p, name: p["n" if name == "n" else key]}
                for p in where(trends, **{k: v for k, v in usual.items() if k != key})
            ]
            found.append(sweep_panel(f"{data}-{name}", line, name, _LINES, "0-1 error"))
        depth = _points(where(rows, config=f"{data}-depth"))
        plain = where(depth, **{"model.blocks": 0})
        residual = [p for p in depth if p["model.blocks"] or p["H"] == 4]
        found.append(sweep_panel(f"{data}-depth", plain, "H", _LINES[:5], "0-1 error"))
        found.append(sweep_panel(f"{data}-depth-residual", residual, "H", _LINES[:5], "0-1 error"))
    return found


def _points(rows: list[Row]) -> list[Row]:
    return points(rows, ["config", *(key for key in rows[0] if "." in key)])


def _distinct(rows: Iterable[Row]) -> list[Row]:
    first: dict[str, Row] = {}
    return [row for row in rows if first.setdefault(row["study"], row) is row]
