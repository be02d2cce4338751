"""How many runs do the information and the audit need? The studies of `audit`, analysed on their first runs."""

from pathlib import Path

from experiments.audit import study
from experiments.tables import Row, cell, columns_of, markdown
from gencallbacks._analyse.analysis import analyse

CELLS = [{"config": config, "runs": runs} for config in ("mnist", "cifar10") for runs in (4, 8, 16)]
COLUMNS = ("gap", "information", "information_in_outputs", "contraction", "plug_in", "audit")


def measure(config: str, runs: int, data: Path) -> list[Row]:
    report, store = study(config, 0, data)
    if runs < report.runs:
        report = analyse(store, first_runs=runs)
    found = {name: getattr(report, name) for name in COLUMNS[:3]}
    found |= {"contraction": report.bounds["contraction"], "plug_in": report.transport.predictions.plug_in}
    return [{"config": config, "runs": runs, **columns_of({**found, "audit": report.model.privacy.weights})}]


def summarise(rows: list[Row]) -> None:
    lines = ([row["config"], row["runs"], *(cell(row, name) for name in COLUMNS)] for row in rows)
    markdown(["data", "runs", *COLUMNS], lines)
