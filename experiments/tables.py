"""The committed tables of results, and what the experiments share."""

import contextlib
import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gencallbacks import load_report
from gencallbacks._report.quantity import Quantity
from gencallbacks._report.report import Report
from gencallbacks._show.panel import Panel, Point
from gencallbacks._show.tables import as_csv

ROOT = Path(__file__).parents[1]
FIGURES = ROOT / "docs/figures"
Row = dict[str, Any]


def write_table(name: str, rows: Sequence[Row]) -> None:
    short = [{key: float(f"{v:.5g}") if isinstance(v, float) else v for key, v in row.items()} for row in rows]
    (ROOT / f"experiments/data/{name}.csv").write_bytes(as_csv(short).replace(b"\r\n", b"\n"))


def read_table(name: str) -> list[Row]:
    return read_csv(ROOT / f"experiments/data/{name}.csv")


def read_csv(path: Path) -> list[Row]:
    with path.open(encoding="utf-8") as file:
        return [{k: text if k == "study" else _typed(text) for k, text in row.items()} for row in csv.DictReader(file)]


def where(rows: Iterable[Row], **values: Any) -> list[Row]:
    return [row for row in rows if all(row.get(key) == value for key, value in values.items())]


def curves(key: str, lines: Mapping[str, tuple[Sequence[Row], str]], x: str, unit: str, **axes: bool) -> Panel:
    """Each line is some rows and the column to draw. A column `<name>_status` makes its points hollow or filled."""
    points = [
        Point(name, row[x], Quantity(value=row[column], status=row.get(f"{column}_status") or "ok"))
        for name, (rows, column) in lines.items()
        for row in rows
        if row.get(column) is not None
    ]
    return Panel(key=key, kind="curves", title=key, reading="", unit=unit, points=points, x_title=x, **axes)


def markdown(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    cells = [[_digits(each) if isinstance(each, float) else str(each) for each in row] for row in rows]
    print("\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *cells]), end="\n\n")


def run_config(config: str, data: Path, *overrides: str) -> None:
    """`gencallbacks run` on MNIST, or on CIFAR-10: the copy in `data`/cifar10-jpeg if there is one."""
    from gencallbacks._cli.main import main

    jpeg = (
        "source: cifar10" in (file := ROOT / f"configs/{config}.yaml").read_text() and (data / "cifar10-jpeg").is_dir()
    )
    source = ["--data.source=folder", f"--data.root={data / 'cifar10-jpeg'}"] if jpeg else [f"--data.root={data}"]
    with contextlib.redirect_stdout(io.StringIO()):
        main(
            [
                "run",
                str(file),
                *source,
                "--trainer.enable_progress_bar=false",
                "--generalization.match=epochs",
                *overrides,
            ]
        )


def report_on(config: str, data: Path, out: Path, *overrides: str) -> Report:
    """The report of `run_config` in the folder `out`. A study that is finished there is only read."""
    if not (out / "report.json").exists() or not load_report(out).finished:
        run_config(config, data, f"--generalization.out={out}", *overrides)
    return load_report(out)


def columns_of(named: Mapping[str, Quantity]) -> Row:
    """Each quantity's value, interval and status as columns, with the out-of-fold reading of an information."""
    row: Row = {}
    for name, found in named.items():
        row |= {name: found.value, f"{name}_low": found.low, f"{name}_high": found.high, f"{name}_status": found.status}
        if found.out_of_fold is not None:
            row[f"{name}_out_of_fold"] = found.out_of_fold
    return row


def cell(row: Row, name: str, scale: float = 1) -> str:
    """What `columns_of` wrote about one quantity, as a cell of a table."""
    if row.get(name) is None:
        return "-"
    value, low, high = (row.get(f"{name}{end}") for end in ("", "_low", "_high"))
    text = _digits(scale * value) + (
        "" if None in (low, high) else f" ({_digits(scale * low)} to {_digits(scale * high)})"
    )
    return text if row.get(f"{name}_status") in (None, "ok") else f"{text}, {row[f'{name}_status']}"


def _digits(value: float) -> str:
    return f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"


def _typed(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text or None
