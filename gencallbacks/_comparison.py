"""`compare`: which of several studies is best."""

import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from gencallbacks._analyse.candidate import Candidate, read_candidates
from gencallbacks._analyse.ranking import rank
from gencallbacks._analyse.released import report_on
from gencallbacks._errors import SetupError
from gencallbacks._metric_names import checked_metric_name
from gencallbacks._report.file import load_report
from gencallbacks._report.ranking import Place, Ranking
from gencallbacks._report.report import FILE, Report
from gencallbacks._show.compare import comparison_page, failures, notebook_view, show_comparison
from gencallbacks._show.differences import differences, names_of, with_letters
from gencallbacks._show.ranking import notes, verdict
from gencallbacks._store.files import write_atomically
from gencallbacks._store.store import Store
from gencallbacks._validation import as_utf8, local_path

if TYPE_CHECKING:
    from pandas import DataFrame

Study = Report | str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Entry(Place):
    """One study in a `Comparison`.

    Attributes:
        name: Your name for it, or its folder's, or else the settings that tell it apart.
        path: Its folder. None for a report that was never stored.
        report: Its report.
        value: The metric by which it is ranked. None if it cannot be ranked.
        heldout_loss: Its held-out loss, on the same examples.
        behind: How much worse its metric is than the first one's. The status is "ok" if that is beyond chance, "noise"
            if it is too close to call, and "unproven" if it may have another cause than the setting.
        doubts: Those other causes, each as a sentence.
    """

    path: Path | None
    report: Report = field(repr=False)


class Comparison:
    """The result of `compare`. It prints itself in a terminal, and displays itself in a notebook.

    Attributes:
        ranking: An `Entry` for each study, the best first.
        winner: The first, if all others are behind it beyond chance and doubt. Otherwise None.
        metric: The name of what they are ranked by.
        verdict: Which study to pick, or why none can be, in a sentence.
        differences: Each setting that is not the same in all studies, with its values in the order of `ranking`.
        failed_checks: What each check that failed has found.
        notes: What else limits the ranking.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.tree import DecisionTreeClassifier as Tree
        >>> from gencallbacks import measure_learner
        >>> X, y = load_iris(return_X_y=True)
        >>> trees = {"stump": Tree(max_depth=1), "tree": Tree()}
        >>> result = compare({name: measure_learner(tree, X, y, runs=4, verbose=False) for name, tree in trees.items()})
        >>> [entry.name for entry in result.ranking]
        ['tree', 'stump']
    """

    def __init__(
        self, candidates: Mapping[str, Candidate], reports: Mapping[str, Report], paths: Mapping[str, Path | None]
    ) -> None:
        self._candidates, self._by_folder = candidates, reports
        self._ranking, self._reports, self._folders = _ranked(candidates, reports)
        self.ranking = [
            Entry(
                **vars(place), path=paths[self._folders.get(place.name, place.name)], report=self._reports[place.name]
            )
            for place in self._ranking.places
        ]
        self.winner = None if self._ranking.winner is None else self.ranking[0]
        self.metric, self.verdict = self._ranking.metric.name, verdict(self._ranking)
        self.differences, self.failed_checks = differences(self._reports), failures(self._reports)
        self.notes = notes(self._ranking)

    def to_frame(self) -> "DataFrame":
        """The ranking as a table, with a column for each setting that differs."""
        import pandas as pd

        rows = []
        for entry in self.ranking:
            row = {"name": entry.name, "path": entry.path and str(entry.path), "value": entry.value}
            ends = {f"behind_{end}": getattr(entry.behind, end) for end in ("low", "high", "status")}
            rows.append({**row, "heldout_loss": entry.heldout_loss, "behind": entry.behind.value, **ends})
        return pd.DataFrame(rows).assign(**self.differences)

    def save(self, page: str | os.PathLike[str]) -> None:
        """Write an HTML page with charts. A letter stands there for each setting that Lightning does not log."""
        # A study may be named after its settings, and the ranking's sentences quote the names.
        content = comparison_page(*_ranked(self._candidates, with_letters(self._by_folder)))
        write_atomically(checked_page("page", page), content.encode())

    def print(self, console: Console | None = None) -> None:
        """Print it in colour."""
        show_comparison(console or Console(highlight=False), self._ranking, self._reports, self._folders)

    def __repr__(self) -> str:
        text = io.StringIO()
        self.print(Console(file=text, highlight=False, color_system=None, force_jupyter=False))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return notebook_view(self._ranking, self._reports)


def compare(
    studies: Iterable[Study] | Mapping[str, Study] | Study, *more: Study, metric: str | None = None
) -> Comparison:
    """Rank studies by how well their runs do on held-out examples. It trains, prints and writes nothing.

    Args:
        studies: Reports or the folders of studies: as a list, as a dict by the names that you want, or one by one.
        metric: The name of the metric to rank by. By default that of the studies.

    Raises:
        SetupError: If there are fewer than two studies, or one is no study.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> from gencallbacks import measure_learner
        >>> X, y = load_digits(return_X_y=True)
        >>> trees = [DecisionTreeClassifier(max_depth=depth) for depth in (2, 8)]
        >>> result = compare([measure_learner(tree, X, y, runs=4, verbose=False) for tree in trees])
        >>> result.winner.name, result.differences
        ('max_depth=8', {'model.max_depth': ['8', '2']})
    """
    if isinstance(studies, Mapping):
        given, names = [*studies.values(), *more], list(map(str, studies))
    else:
        given, names = [*([studies] if isinstance(studies, Report | str | os.PathLike) else studies), *more], []
    if not names:
        given = list({_identity(study): study for study in given}.values())
    if not isinstance(metric, str | None):
        raise SetupError("`compare` takes a metric's name. Give a function of your own to each study as `metric=`.")
    if len(given) < 2:
        raise SetupError("Name at least two different studies. `gencallbacks report DIR` shows a single one.")
    paths = [study.path if isinstance(study, Report) else study_at(local_path("DIR", study)) for study in given]
    opened = [_opened(study, path) for study, path in zip(given, paths, strict=True)]
    names += _folder_names(paths)[len(names) :]
    candidates = read_candidates(opened, "" if metric is None else checked_metric_name(metric))
    reports = [report for report, _ in opened]
    return Comparison(*(dict(zip(names, each, strict=True)) for each in (candidates, reports, paths)))  # type: ignore[arg-type, call-overload]


def checked_page(name: str, page: str | os.PathLike[str]) -> Path:
    """The argument `name` as the path of a page that replaces no study's own."""
    path = local_path(name, page)
    in_a_study = any((path.parent / file).exists() for file in ("manifest.json", FILE))
    if path.suffix not in (".html", ".htm") or (in_a_study and path.stem == "report"):
        raise SetupError(f"`{name}` must name an HTML file other than a study's own report, not {path}.")
    return path


def study_at(path: Path) -> Path:
    """The folder of a study's own report, and any other path as it is."""
    return path.parent if path.name == FILE and path.is_file() else path


def report_at(path: Path) -> Report:
    """The stored report. A study without one, or that may have gone on since, gets an analysis that is not written."""
    if not path.is_file() and not (path / FILE).exists():
        return report_on(Store(path))
    stored, store = load_report(path), _store_at(path)
    return stored if stored.finished or store is None else report_on(store)


def _identity(study: Study) -> object:
    return id(study) if isinstance(study, Report) else study_at(local_path("DIR", study).resolve())


def _opened(study: Study, path: Path | None) -> tuple[Report, Store | None]:
    """A study's report, and its store unless that is gone or now holds another study."""
    store = None if path is None else _store_at(path)
    if not isinstance(study, Report):
        assert path is not None
        return report_at(path), store
    if store is not None and (store.path / FILE).exists():
        stored = load_report(store.path)
        if (stored.fingerprint, stored.model_gap.value) != (study.fingerprint, study.model_gap.value):
            raise SetupError(f"{path} now holds another study than this report's. Give each study an `out` of its own.")
    return study, store


def _store_at(path: Path) -> Store | None:
    """None for a report that is there without its study."""
    store = Store(path)
    return store if (store.exists() and (path / "request.json").exists()) or store.has_only_a_model() else None


def _folder_names(paths: list[Path | None]) -> list[str]:
    """Each folder's path below the one that all have in common. Studies without a folder of their own are numbered."""
    resolved = [None if path is None else path.resolve() for path in paths]
    if None in resolved or len(set(resolved)) < len(resolved):
        return [f"study {number}" for number in range(1, len(paths) + 1)]
    folders = [path for path in resolved if path is not None]
    shared = os.path.commonpath([path.parent for path in folders])
    return [as_utf8(str(path.relative_to(shared))) for path in folders]


def _ranked(
    candidates: Mapping[str, Candidate], reports: Mapping[str, Report]
) -> tuple[Ranking, dict[str, Report], dict[str, str]]:
    """The ranking of the studies in some folders, their reports in its order, and the folder of each renamed one."""
    folders = {name: folder for folder, name in names_of(reports).items()}
    ranking = rank({name: [candidates[folder]] for name, folder in folders.items()})
    in_order = {place.name: reports[folders[place.name]] for place in ranking.places}
    return ranking, in_order, {name: folder for name, folder in folders.items() if name != folder}
