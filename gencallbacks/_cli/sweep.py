"""A config's `sweep` section: one study per point of a grid and pool, their ranking, and what goes with the gap."""

import contextlib
import hashlib
import io
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count, product
from pathlib import Path
from typing import TYPE_CHECKING

from gencallbacks._analyse.candidate import Candidate, read_candidates
from gencallbacks._analyse.ranking import rank
from gencallbacks._analyse.sweep import Row, correlations, points, ranking_rows, row_of
from gencallbacks._cli.figure import bounds_to_draw
from gencallbacks._cli.inspection import Inspection
from gencallbacks._cli.sweep_logging import Logged, log_sweep, shared_tables
from gencallbacks._errors import SetupError
from gencallbacks._report.file import load_report
from gencallbacks._report.report import Report
from gencallbacks._show.progress import say
from gencallbacks._show.sweep import point_name, save_sweep_figures, show_sweep
from gencallbacks._show.tables import as_csv
from gencallbacks._store.files import write_atomically
from gencallbacks._store.store import Store
from gencallbacks._study.publish import try_to_log
from gencallbacks._validation import local_path, whole_number

if TYPE_CHECKING:
    from pytorch_lightning.loggers import WandbLogger

_MOST_STUDIES = 10_000
_OWN_DATA = "own_data.txt"


@dataclass(frozen=True)
class Sweep:
    """Many studies from one config.

    Args:
        grid: Lists of values by key, all combinations of which are run. A list of such grids joins them.
        pools: The number of studies per point, each on a pool of its own.
        out: The folder of the studies, tables and figures.
    """

    grid: dict[str, list[object]] | list[dict[str, list[object]]] | None = None
    pools: int = 1
    out: str = "sweep"

    def settings(self) -> list[dict[str, object]]:
        """The points of the sweep, each as values by key, without duplicates."""
        grids = (self.grid or [{}]) if isinstance(self.grid, list) else [self.grid or {}]
        copies = whole_number("sweep.pools", self.pools, 1) * len(grids)
        for grid in grids:
            for key, values in grid.items():
                if not values or not isinstance(key, str) or key.startswith("sweep") or key == "generalization.out":
                    raise SetupError(f"`sweep.grid` cannot vary `{key}` over {values}. Give a setting and its values.")
            if copies * math.prod(map(len, grid.values())) > _MOST_STUDIES:
                raise SetupError(f"`sweep` asks for over {_MOST_STUDIES:,} studies. Use a smaller grid.")
        found = [dict(zip(grid, values, strict=True)) for grid in grids for values in product(*grid.values())]
        return list({json.dumps(each, sort_keys=True): each for each in found}.values())


@dataclass(frozen=True)
class PlannedStudy:
    """One study of a sweep.

    Attributes:
        text: Its whole config.
        value_of: Gives the value of a key in that.
        inspect: Compares it, without training, with the studies in some folders. It also gets an unused folder.
        run: Runs it in a folder.
    """

    text: str
    value_of: Callable[[str], object]
    inspect: Callable[[Sequence[Path], Path], Inspection]
    run: Callable[[Path], None]


Planner = Callable[[Sequence[str], int], PlannedStudy]


def run_sweep(sweep: Sweep, plan: Planner, loggers: Callable[[], list["WandbLogger"]], share_examples: bool) -> None:
    """Run the studies that are not finished, then write and show the tables and figures of all.

    `plan(overrides, pool)` checks one study's config. `loggers()` makes the W&B loggers that get the results.
    """
    out, settings = local_path("sweep.out", sweep.out), sweep.settings()
    keys = list(dict.fromkeys(key for setting in settings for key in setting))
    # Every point is parsed before the first is run, so that a mistyped value costs no training.
    studies: dict[str, tuple[dict[str, str], int, PlannedStudy]] = {}
    for setting in settings:
        overrides = [f"--{key}={_as_argument(value)}" for key, value in setting.items()]
        plans = [plan(overrides, pool) for pool in range(sweep.pools)]
        point = {key: _as_argument(setting.get(key, plans[0].value_of(key))) for key in keys}
        for pool, study in enumerate(plans):
            studies.setdefault(hashlib.sha256(study.text.encode()).hexdigest()[:12], (point, pool, study))
    rows: list[Row] = []
    stored: list[tuple[Report, Store]] = []
    logged: list[Logged] = []
    for name, (point, pool, study) in sorted(studies.items(), key=lambda item: item[1][1]):
        title = f"Study {len(rows) + 1} of {len(studies)}: {point or 'the config'}, pool {pool}"
        folder = _brought_up_to_date(study, out / "studies" / name, title)
        report = load_report(folder)
        rows.append(row_of(point, pool, folder.name, report))
        logged.append((point, report.logged_settings))
        stored.append((replace(report, examples=report.examples[:0]), Store(folder)))
    candidates: dict[str, list[Candidate]] = {}
    for (at, _), candidate in zip(logged, read_candidates(stored), strict=True):
        candidates.setdefault(point_name(at, keys), []).append(candidate)
    ranking, means = rank(candidates), points(rows, keys)
    by_name = {point_name(point, keys): point for point in means}
    tables = {"studies": rows, "points": means, "correlations": correlations(means)}
    tables["ranking"] = ranking_rows(ranking, by_name, keys)
    for name, table in tables.items():
        write_atomically(out / f"{name}.csv", as_csv(table))
    save_sweep_figures(out, tables["points"], keys, bounds_to_draw([report]), report)
    show_sweep(out, ranking, by_name, tables["correlations"], report)

    def log() -> None:
        for logger in loggers():
            log_sweep(logger, tables if share_examples else shared_tables(tables, keys, logged), keys, report)

    try_to_log("W&B", out, log)


def _brought_up_to_date(study: PlannedStudy, first: Path, title: str) -> Path:
    """The folder with the study's report on today's code and data, after running what is missing.

    That is `first`, or else the same name with "-2", "-3" and so on, so that no earlier study is lost.
    """
    candidates = [first, *sorted(first.parent.glob(f"{first.name}-*"))]
    stored = [each for each in candidates if (each / "manifest.json").exists() or (each / "report.json").exists()]
    numbered = (first.with_name(f"{first.name}-{number}") if number > 1 else first for number in count(1))
    unused = next(each for each in numbered if each not in stored)
    closed = [each for each in stored if Store(each).has_earlier_format()]
    stored = [each for each in stored if each not in closed]
    with contextlib.redirect_stdout(io.StringIO()):
        today = study.inspect(stored, unused)
    folder = next((each for each, parts in zip(stored, today.differences, strict=True) if not parts), unused)
    own_data, why = today.own_data.encode(), ""
    if stored and folder == unused:
        fewest = min(today.differences, key=len)
        why = f". It has changed in its {', '.join(fewest)} since it was stored, so it starts anew in {folder}"
    elif closed and folder == unused:
        why = f". {Store(closed[-1]).why_it_cannot_go_on()} So this point starts anew in {folder}"
    elif (folder / _OWN_DATA).exists() and (folder / _OWN_DATA).read_bytes() != own_data:
        why = ". The data of your own model has changed, so that is trained and tested again"
    if why or not (folder / "config.yaml").exists() or not (folder / "report.json").exists():
        say(title + why)
        with contextlib.redirect_stdout(io.StringIO()):
            study.run(folder)
        if load_report(folder).finished:
            write_atomically(folder / "config.yaml", study.text.encode())
    if why or not (folder / _OWN_DATA).exists():
        write_atomically(folder / _OWN_DATA, own_data)
    return folder


def _as_argument(value: object) -> str:
    """A value as it would be typed on the command line."""
    return value if isinstance(value, str) else json.dumps(value, default=str)
