"""Lightning callbacks that measure generalization. Start with `GeneralizationCallback`."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING

from gencallbacks import bounds
from gencallbacks._errors import GeneralizationWarning, SetupError
from gencallbacks._report.file import load_report
from gencallbacks._report.quantity import Bound, Quantity
from gencallbacks._report.report import Report
from gencallbacks._show.page import notebook_view

if TYPE_CHECKING:
    from gencallbacks._analyse.study_runs import StudyRuns, load_runs
    from gencallbacks._callbacks.generalization import GeneralizationCallback
    from gencallbacks._callbacks.launcher import Study
    from gencallbacks._callbacks.monitor import GapMonitor
    from gencallbacks._callbacks.tracker import WeightTracker
    from gencallbacks._comparison import Comparison, compare
    from gencallbacks._study.measure_learner import measure_learner
    from gencallbacks._study.trained_model import measure_model

__version__ = version("gencallbacks")
__all__ = [
    "Bound", "Comparison", "GapMonitor", "GeneralizationCallback", "GeneralizationWarning", "Quantity", "Report",
    "SetupError", "Study", "StudyRuns", "WeightTracker", "__version__", "bounds", "compare", "load_report", "load_runs",
    "measure_learner", "measure_model",
]  # fmt: skip

Report._repr_html_ = notebook_view

# Loaded on first use, so that reading a report does not wait for torch and Lightning.
_HOMES = {
    "Comparison": "_comparison",
    "GapMonitor": "_callbacks.monitor",
    "GeneralizationCallback": "_callbacks.generalization",
    "Study": "_callbacks.launcher",
    "StudyRuns": "_analyse.study_runs",
    "WeightTracker": "_callbacks.tracker",
    "compare": "_comparison",
    "load_runs": "_analyse.study_runs",
    "measure_learner": "_study.measure_learner",
    "measure_model": "_study.trained_model",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(import_module(f"gencallbacks.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'gencallbacks' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
