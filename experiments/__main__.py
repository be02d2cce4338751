"""Usage: python -m experiments NAME [--data DIR] [--wandb]

An experiment is a module with `CELLS`, `measure(**cell)`, which gives rows of its table, and `draw(rows)` if it has
figures. Finished cells are kept under sweeps/, so an interrupted experiment goes on. `figures` redraws all figures.
"""

import argparse
import inspect
import json
import os
from importlib import import_module
from pathlib import Path
from typing import Any

from experiments.tables import FIGURES, read_table, write_table
from gencallbacks._show.figures import save_figures
from gencallbacks._show.wandb import log_tables
from gencallbacks._show.wandb_account import mode_without_prompt
from gencallbacks._store.files import write_json

NAMES = (
    "threshold",
    "gaussian_mean",
    "coverage",
    "metric_coverage",
    "leaks",
    "own_model",
    "learning_curve",
    "runs_needed",
    "mislabelled",
    "linear",
    "local_k",
    "audit",
    "nulls",
    "networks",
    "ranking",
    "sweeps",
)


def run(name: str, data: Path) -> None:
    experiment, rows = import_module(f"experiments.{name}"), []
    wanted = inspect.signature(experiment.measure).parameters
    for cell in experiment.CELLS:
        folder = Path("sweeps", name, "-".join(map(str, cell.values())) or "all")
        if not (folder / "rows.json").exists():
            places = {key: value for key, value in {"data": data, "folder": folder}.items() if key in wanted}
            write_json(folder / "rows.json", {"rows": experiment.measure(**cell, **places)})
        rows += json.loads((folder / "rows.json").read_text())["rows"]
    write_table(name, rows)


def draw(name: str) -> list[Path]:
    experiment, rows = import_module(f"experiments.{name}"), read_table(name)
    if hasattr(experiment, "summarise"):
        experiment.summarise(rows)
    return save_figures(experiment.draw(rows), FIGURES, ["png"]) if hasattr(experiment, "draw") else []


def wandb_logger(name: str) -> Any:
    from pytorch_lightning.loggers import WandbLogger

    return WandbLogger(name, project="gencallbacks", mode=mode_without_prompt())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=(*NAMES, "figures"))
    parser.add_argument("--data", type=Path, default=os.environ.get("GENCALLBACKS_DATA", "data"))
    parser.add_argument("--wandb", action="store_true")
    arguments = parser.parse_args()
    for name in NAMES if arguments.name == "figures" else [arguments.name]:
        if arguments.name != "figures":
            run(name, arguments.data)
        files = draw(name)
        if arguments.wandb:
            log_tables(wandb_logger(name), {name: read_table(name)}, files)
