"""The default study beside five-fold cross-validation with plain Lightning fits, on everyday trainings."""

import time
from pathlib import Path

from sklearn.model_selection import KFold
from torch.utils.data import Subset

from experiments import everyday, everyday_extra
from experiments.timing import Rows, Timed, fresh, timed_study

TRAININGS = {
    "ordinary": everyday.ordinary,
    "fine-tuning": everyday.fine_tuning,
    "text": everyday.text,
    "table": everyday.table,
    "autoencoder": everyday_extra.autoencoder,
}


def with_the_callback(name: str, data: Path, out: Path) -> tuple[float, Timed]:
    """The seconds of the whole fit with the default study, and that study."""
    training, began = TRAININGS[name](data), time.perf_counter()
    found = timed_study(lambda callbacks: training.fit(*callbacks), out)
    return time.perf_counter() - began, found


def without_it(name: str, data: Path, equal_steps: bool) -> tuple[float, float]:
    """The seconds of the fit alone, and of five folds. With `equal_steps` each takes as many steps as the fit."""
    training, began = TRAININGS[name](data), time.perf_counter()
    steps = training.fit().global_step
    alone, began = time.perf_counter() - began, time.perf_counter()
    length = {"max_epochs": -1, "max_steps": steps} if equal_steps else {}
    for seen, held in KFold(5, shuffle=True, random_state=0).split(range(len(training.train))):
        training.fit(data=(Subset(training.train, seen.tolist()), Subset(training.plain, held.tolist())), **length)
    return alone, time.perf_counter() - began


def against_folds(data: Path, scratch: Path, name: str) -> Rows:
    """What the study adds is the time of the fit with it less that of the fit alone, so nothing is left out."""
    together, found = fresh(with_the_callback, name, data, scratch / name)
    alone, folds = fresh(without_it, name, data, found.report.match == "steps")
    added = together - alone
    yield (
        f"{name}: a fit of {alone:.0f} s; `{found.report.engine}`, as many {found.report.match}",
        f"the study adds {added:.0f} s and five folds {folds:.0f} s, {added / folds:.2f} times; {found.forecast()}",
    )
