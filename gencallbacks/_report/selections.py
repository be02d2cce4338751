"""What the displays and loggers pick out of a report."""

from collections.abc import Iterable, Iterator

from gencallbacks._report.parts import Check
from gencallbacks._report.quantity import (
    Quantity,
    Role,
)
from gencallbacks._report.report import Report

_INFORMATIONS = ("information", "information_in_outputs")


def quantities(report: Report) -> Iterator[tuple[str, Quantity]]:
    """The quantities of the whole network, by the names under which they are logged."""
    for name in ("gap", "train_loss", "heldout_loss", "model_gap", *_INFORMATIONS, "information_in_loss"):
        yield name, getattr(report, name)
    if not report.metric.is_loss:
        yield "metric", report.metric
    if report.learning_curve:
        yield from ((name, getattr(report, name)) for name in ("gain_from_data", "predicted_gain"))
    yield from ((name, each) for name, each in vars(report.contraction).items() if not each.is_retired)
    yield from ((f"transport/{name}", getattr(report.transport, name)) for name in ("lower", "upper", "K", "R"))
    if report.classification:
        yield from ((f"transport/predictions/{key}", each) for key, each in vars(report.transport.predictions).items())
    yield from ((f"bounds/{name}", bound) for name, bound in report.bounds.items())
    yield from ((f"predictors/{name}", quantity) for name, quantity in report.predictors.items())
    yield from ((f"measured/{name}", quantity) for name, quantity in report.measured.items())
    if report.classification:
        yield "wrong_labels", report.wrong_labels
    model = report.model
    if model is not None:
        if not model.metric.is_loss:
            yield "model/metric", model.metric
        yield from ((f"model/{name}", getattr(model, name)) for name in ("gap", *_INFORMATIONS, "eta", "certificate"))
        for name, found in (("outputs", model.privacy.outputs), ("weights", model.privacy.weights)):
            yield f"model/privacy/{name}", found
            yield f"model/privacy/{name}_at_one_in_1000", found.at_one_in_1000
        yield from ((f"model/bounds/{name}", bound) for name, bound in model.bounds.items())


def failed_checks(report: Report) -> list[str]:
    """The notes of the checks that failed."""
    return [check.note for check in report.checks if check.passed is False]


def has_failed(checks: Iterable[Check], name: str) -> bool:
    """Whether the check of this name was made and failed."""
    return any(check.name == name and check.passed is False for check in checks)


def bound_keys(report: Report, *roles: Role) -> list[str]:
    """The keys of the report's bounds that have one of these roles."""
    return [key for key, bound in report.bounds.items() if bound.role in roles]
