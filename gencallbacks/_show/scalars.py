"""A report's quantities as flat keys and numbers, and those in the user's TensorBoard, CSV or other logger."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from gencallbacks._compat.loggers import key_prefix
from gencallbacks._report.parts import CurvePoint
from gencallbacks._report.quantity import Quantity
from gencallbacks._report.report import Report
from gencallbacks._report.selections import quantities
from gencallbacks._show.earlier import marked
from gencallbacks._show.figures import pixels
from gencallbacks._show.sharing import shared_panels, shared_report
from gencallbacks._show.verdict import verdict

if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger, TensorBoardLogger

PREFIX = "generalization/"
EPOCH = f"{PREFIX}epoch"


def headline(report: Report) -> dict[str, float]:
    """The numbers of the trained runs, by the keys under which they are logged."""
    return _flat(quantities(report), PREFIX)


def at_epoch(point: CurvePoint) -> dict[str, float]:
    """The numbers of one checkpoint, by the keys under which they are logged."""
    named = [(name, value) for name, value in vars(point).items() if isinstance(value, Quantity)]
    named = [(name, value) for name, value in named if name != "metric" or not point.metric.is_loss]
    named += [("transport/lower", point.transport.lower), ("transport/upper", point.transport.upper)]
    named += [(f"bounds/{key}", bound) for key, bound in point.bounds.items()]
    return _flat(named, f"{PREFIX}curve/")


def log_scalars(whole: Report, logger: "Logger", step: int, *, share_examples: bool = False) -> None:
    """Log what may be shared of a report at `step`, the last of the user's training, so their axis does not move."""
    report = shared_report(whole, share_examples)
    tensorboard = is_logger(logger, "TensorBoardLogger")
    scalars = headline(report)
    if scalars:
        logger.log_metrics(scalars, step)
    for point in report.curve:
        if tensorboard:
            logger.log_metrics(at_epoch(point), point.epoch)
        elif is_logger(logger, "CSVLogger"):
            logger.log_metrics({EPOCH: point.epoch, **at_epoch(point)}, step)
    if tensorboard:
        writer, folder = cast("TensorBoardLogger", logger).experiment, key_prefix(logger) + PREFIX
        for panel in shared_panels(whole, share_examples):
            writer.add_image(f"{folder}charts/{panel.key}", pixels(panel), step, dataformats="HWC")
        statuses = "".join(f"|{name}|{quantity.status}|\n" for name, quantity in marked(quantities(report)))
        writer.add_text(f"{folder}statuses", f"|figure|status|\n|-|-|\n{statuses}", step)
        writer.add_text(f"{folder}verdict", " ".join(verdict(report)), step)
        writer.flush()
    logger.save()


def logger_classes(name: str) -> tuple[type, ...]:
    """Lightning's logger class of that name, from `lightning.pytorch` and `pytorch_lightning` as far as imported.

    A logger can only come from a package that is imported already, so the displays need not import either.
    """
    modules = (sys.modules.get(f"{package}.loggers") for package in ("lightning.pytorch", "pytorch_lightning"))
    return tuple(getattr(module, name) for module in modules if module is not None)


def is_logger(logger: object, name: str) -> bool:
    """Whether it is an instance of Lightning's logger class of that name."""
    return isinstance(logger, logger_classes(name))


def _flat(named: Iterable[tuple[str, Quantity]], prefix: str) -> dict[str, float]:
    """A key for each quantity's value and for each end of its interval. One that is noise has only the ends."""
    found = {}
    for name, quantity in marked(named):
        numbers = {"": quantity.detected_value, "_low": quantity.low, "_high": quantity.high}
        found.update({prefix + name + end: value for end, value in numbers.items() if value is not None})
    return found
