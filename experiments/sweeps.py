"""Runs the sweeps in configs/experiments, and joins their tables."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean, median

from experiments.tables import ROOT, Row, curves, markdown, read_csv, run_config, where
from gencallbacks._analyse.sweep import correlations, points
from gencallbacks._show.panel import Panel
from gencallbacks._show.paper import against

CELLS = [{"config": file.stem} for file in sorted((ROOT / "configs/experiments").glob("*.yaml"))]
DATA = ("mnist", "cifar10")
# Those that are about the 0-1 error, whose gap the tables hold.
BOUNDS = ("contraction", "no_contraction", "loss_information", "f_cmi", "e_cmi", "variance", "binary_js")
_LINES = ("gap", "train_loss", "contraction", "no_contraction", "loss_information", "f_cmi")
_TRENDS = {"n": "data.size", "noise": "data.label_noise", "epochs": "trainer.max_epochs"}
_REGULARISERS = ("model.dropout", "model.weight_decay", "model.shift")
_INFORMATIONS = ("information", "information_in_outputs")
# The depths whose layers are drawn, as (H, residual blocks).
_DRAWN = {
    "mnist": [(2, 0), (4, 0), (8, 0), (12, 0), (12, 8), (24, 20)],
    "cifar10": [(2, 0), (3, 0), (4, 0), (6, 2), (10, 6), (14, 10)],
}


def measure(config: str, data: Path) -> list[Row]:
    run_config(f"experiments/{config}", data)
    return studies_of(config)


def studies_of(config: str) -> list[Row]:
    """A finished sweep's rows. The information after each layer goes into one column, `left`."""
    rows = []
    for row in read_csv(Path("sweeps", config, "studies.csv")):
        left = ";".join(f"{row[f'information_layer_{number}']:.1f}" for number in range(1, row["H"] + 1))
        rows.append({"config": config, "left": left, **{k: v for k, v in row.items() if "_layer_" not in k}})
    return rows


def summarise(rows: list[Row]) -> None:
    _table(_points(where(rows, config="f-cmi")), ["n", "gap", "gap_sd", "f_cmi", "f_cmi_sd"])
    for data in DATA:
        columns = ["H", "model.blocks", "train_loss", "gap", "gap_sd", *_INFORMATIONS, "information_sd", "eta", "kept"]
        columns += ["first_layer", "last_layer", "contraction", "no_contraction", "own_gap"]
        _table(_points(where(rows, config=f"{data}-depth")), [*columns, *(f"own_{each}" for each in _INFORMATIONS)])
        columns = ["heldout_loss", "gap", "information", "left", "contraction"]
        _table(_points(where(rows, config=f"{data}-regularisers")), [*_REGULARISERS, *columns])
        _table(_points(where(rows, config=f"{data}-trends")), [*_TRENDS.values(), *_LINES, *_INFORMATIONS])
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


def draw(rows: list[Row]) -> list[Panel]:
    """The figures of those sweeps that are in the table."""
    found = []
    for data in DATA:
        for name, panels in (("trends", _trend_panels), ("depth", _depth_panels)):
            if own := where(rows, config=f"{data}-{name}"):
                found += panels(data, _points(own))
    return found


def sweep_panel(name: str, rows: list[Row], x: str, columns: Sequence[str], unit: str) -> Panel:
    """Its bands are one standard deviation between pools."""
    banded = [dict(row) for row in rows]
    for row, column in product(banded, columns):
        if row.get(f"{column}_sd") is not None:
            value, spread = row[column], row[f"{column}_sd"]
            row.update({f"{column}_low": value - spread, f"{column}_high": value + spread})
    return against(name, banded, x, {column: column for column in columns}, unit)


def _trend_panels(data: str, trends: list[Row]) -> list[Panel]:
    found = []
    usual = {key: Counter(point[key] for point in trends).most_common(1)[0][0] for key in _TRENDS.values()}
    for name, key in _TRENDS.items():
        varied = where(trends, **{other: value for other, value in usual.items() if other != key})
        line = [{**point, name: point["n" if name == "n" else key]} for point in varied]
        found.append(sweep_panel(f"{data}-{name}", line, name, _LINES, "0-1 error"))
    return found


def _depth_panels(data: str, depth: list[Row]) -> list[Panel]:
    plain = where(depth, **{"model.blocks": 0})
    kinds = {"plain": plain, "residual": [point for point in depth if point["model.blocks"] or point["H"] == 4]}

    def against_depth(name: str, columns: dict[str, str], unit: str) -> Panel:
        panels = {kind: sweep_panel(name, each, "H", list(columns), unit) for kind, each in kinds.items()}
        drawn = [replace(p, series=f"{columns[p.series]}, {kind}") for kind in kinds for p in panels[kind].points]
        return replace(panels["plain"], points=drawn, x_title="layers, H", log=unit == "nats")

    lines = {}
    for H, blocks in _DRAWN[data]:
        (point,) = where(depth, H=H, **{"model.blocks": blocks})
        left = [{"layer": layer, "nats": nats} for layer, nats in enumerate([point["information"], *point["left"]])]
        lines[f"H = {H}{', residual' * bool(blocks)}"] = left, "nats"
    return [
        against_depth(f"{data}-depth-information", dict(zip(_INFORMATIONS, ("I", "in outputs"), strict=True)), "nats"),
        against_depth(
            f"{data}-depth", {"gap": "gap", "train_loss": "training error", "contraction": "formula"}, "0-1 error"
        ),
        curves(f"{data}-depth-layers", lines, "layer", "nats left after the layer"),
    ]


def _points(rows: list[Row]) -> list[Row]:
    """The means over pools, with eta^H as `kept`, and the nats that the first and the last layer lose."""
    keys = ["config", *(key for row in rows[:1] for key in row if "." in key)]
    found = points(rows, keys)
    for point in found:
        pools = [str(row["left"]).split(";") for row in where(rows, **{key: point[key] for key in keys}) if row["left"]]
        if pools:
            left = point["left"] = [round(fmean(map(float, layer)), 1) for layer in zip(*pools, strict=True)]
            whole = point["information"]
            point |= {"kept": left[-1] / whole, "first_layer": whole - left[0], "last_layer": left[-2] - left[-1]}
    return found


def _table(found: list[Row], columns: Sequence[str]) -> None:
    if found:
        markdown(columns, ([point[name] for name in columns] for point in found))


def _distinct(rows: Iterable[Row]) -> list[Row]:
    """Each study once. Two sweeps that differ in their test set alone have the same runs."""
    first: dict[tuple[object, ...], Row] = {}
    return [row for row in rows if first.setdefault((row["n"], row["H"], row["gap"], row["train_loss"]), row) is row]
