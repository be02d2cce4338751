"""A report's figures as flat keys and numbers, and those in the user's TensorBoard, CSV or other logger."""

from collections.abc import Iterable
from typing import Any

from gencallbacks._report import Moment, Quantity, Report, figures
from gencallbacks._show.figures import pixels
from gencallbacks._show.panels import panels

PREFIX = "generalization/"
EPOCH = f"{PREFIX}epoch"


def headline(report: Report) -> dict[str, float]:
    return _flat(figures(report), PREFIX)


def at_epoch(moment: Moment) -> dict[str, float]:
    names = ("gap", "train_loss", "heldout_loss", "information", "information_in_loss", "eta")
    named = [
        *((name, getattr(moment, name)) for name in names),
        *((f"transport/{end}", figure) for end, figure in vars(moment.transport).items()),
        *((f"bounds/{key}", bound) for key, bound in moment.bounds.items()),
    ]
    return _flat(named, f"{PREFIX}curve/")


def log_scalars(report: Report, logger: Any, step: int) -> None:
    """`step` is the last of the user's training, so their own axis does not move."""
    tensorboard = is_logger(logger, "TensorBoardLogger")
    if scalars := headline(report):
        logger.log_metrics(scalars, step)
    for moment in report.curve:
        if tensorboard:
            logger.log_metrics(at_epoch(moment), moment.epoch)
        elif is_logger(logger, "CSVLogger"):
            logger.log_metrics({EPOCH: moment.epoch, **at_epoch(moment)}, step)
    if tensorboard:
        for panel in panels(report):
            logger.experiment.add_image(f"{PREFIX}charts/{panel.key}", pixels(panel), step, dataformats="HWC")
        statuses = "".join(f"|{name}|{figure.status}|\n" for name, figure in figures(report))
        logger.experiment.add_text(f"{PREFIX}statuses", f"|figure|status|\n|-|-|\n{statuses}", step)
        logger.experiment.flush()
    logger.save()


def is_logger(logger: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(logger).__mro__)


def _flat(named: Iterable[tuple[str, Quantity]], prefix: str) -> dict[str, float]:
    """The value of a figure that is noise would be read as a result, so only its interval is given."""
    ends = ((n, {"": None if q.status == "noise" else q.value, "_low": q.low, "_high": q.high}) for n, q in named)
    return {f"{prefix}{name}{end}": value for name, each in ends for end, value in each.items() if value is not None}
