"""The transport bound of logistic regression, whose K is known, against n and weight decay."""

from pathlib import Path

from experiments.tables import Row, curves, markdown, read_csv, run_config, where
from gencallbacks import load_report
from gencallbacks._show.panel import Panel

CELLS: list[dict] = [{}]
COLUMNS = ("n", "weight_decay", "heldout_error", "ramp_gap", "lower", "upper", "bound_status")


def measure(data: Path) -> list[Row]:
    run_config("linear-sweep", data)
    out = Path("sweeps/linear-sweep")
    return [_row(study, out / "studies" / study["study"]) for study in read_csv(out / "studies.csv")]


def _row(study: Row, folder: Path) -> Row:
    """The bound is about the ramp loss, whose gap is in the report and not in the sweep's table."""
    report = load_report(folder)
    bound, cost = report.bounds["transport_weights"], report.transport
    return {
        "n": report.n,
        "weight_decay": study["model.weight_decay"],
        "heldout_error": report.heldout_loss.value,
        "ramp_gap": bound.gap,
        "lower": cost.lower.value,
        "lower_status": cost.lower.status,
        "upper": cost.upper.value,
        "bound": bound.value,
        "bound_status": bound.status,
    }


def summarise(rows: list[Row]) -> None:
    markdown([*COLUMNS, "width"], ([*(row[name] for name in COLUMNS), row["upper"] / row["lower"]] for row in rows))


def draw(rows: list[Row]) -> list[Panel]:
    lines = {
        f"{title}, decay {decay:g}": (where(rows, weight_decay=decay), column)
        for title, column in (("bound", "bound"), ("gap", "ramp_gap"))
        for decay in sorted({row["weight_decay"] for row in rows})
    }
    return [curves("linear", lines, "n", "ramp loss", log_x=True, log=True)]
