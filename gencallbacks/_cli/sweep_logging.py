"""What W&B gets of a sweep: its figures, and those values of its grid that Lightning logs too."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gencallbacks._analyse.sweep import Row
from gencallbacks._cli.figure import bounds_to_draw
from gencallbacks._report.report import Report
from gencallbacks._show.differences import letters
from gencallbacks._show.sweep import save_sweep_figures
from gencallbacks._show.wandb import log_tables

if TYPE_CHECKING:
    from pytorch_lightning.loggers import WandbLogger

Tables = dict[str, list[Row]]
# A study's point in the grid, and the settings of it that Lightning logs.
Logged = tuple[Mapping[str, str], Mapping[str, Any]]
# Besides statuses, the columns whose texts are this package's own words.
_OWN_WORDS = ("figure", "restates_gap")


def log_sweep(logger: "WandbLogger", tables: Tables, keys: Sequence[str], study: Report) -> None:
    """Log the tables, and figures that are drawn from them. `study` is any report, and names the bounds."""
    with tempfile.TemporaryDirectory() as folder:
        log_tables(
            logger, tables, save_sweep_figures(Path(folder), tables["points"], keys, bounds_to_draw([study]), study)
        )


def shared_tables(tables: Tables, keys: Sequence[str], studies: Sequence[Logged]) -> Tables:
    """The tables without folders and notes, and with a letter for each value of the grid that is not logged."""
    shown = {key: _shown_values(key, studies) for key in keys}
    return {name: [_shared_row(row, shown) for row in rows] for name, rows in tables.items()}


def _shared_row(row: Row, shown: Mapping[str, Mapping[str, str]]) -> Row:
    shared = {}
    for column, value in row.items():
        if column in shown:
            shared[column] = shown[column][value]
        elif not isinstance(value, str) or column.endswith("status") or column in _OWN_WORDS:
            shared[column] = value
    return shared


def _shown_values(key: str, studies: Sequence[Logged]) -> dict[str, str]:
    """What stands for each value of a key. It is the logged value, since a module may log another than it was given."""
    name = key.replace(".init_args.", ".", 1)
    logged: dict[str, object] = {}
    for point, settings in studies:
        logged.setdefault(point[key], settings.get(name))
    texts = {typed: str(value) for typed, value in logged.items() if value is not None}
    tells_all_apart = len(set(texts.values())) == len(logged)
    return texts if tells_all_apart else letters(logged)
