"""The committed tables of results, and what the experiments share."""

import contextlib
import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gencallbacks._report import Quantity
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
    cells = [
        [f"{cell:.3g}" if isinstance(cell, float) and abs(cell) < 1000 else str(cell) for cell in row] for row in rows
    ]
    print("\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *cells]), end="\n\n")


def run_config(config: str, data: Path, *overrides: str) -> None:
    """`gencallbacks run` on MNIST, or on CIFAR-10: the copy in `data`/cifar10-jpeg if there is one."""
    from gencallbacks._cli.main import main

    jpeg = "cifar" in config and (data / "cifar10-jpeg").is_dir()
    source = ["--data.source=folder", f"--data.root={data / 'cifar10-jpeg'}"] if jpeg else [f"--data.root={data}"]
    with contextlib.redirect_stdout(io.StringIO()):
        main(["run", str(ROOT / f"configs/{config}.yaml"), *source, "--trainer.enable_progress_bar=false", *overrides])


def _typed(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text or None
