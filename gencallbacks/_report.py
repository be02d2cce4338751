"""The report: frozen dataclasses that mirror `report.json` key for key."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from heapq import nlargest, nsmallest
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from gencallbacks._errors import Refusal

FORMAT = 1
FILES = FILE, PAGE_FILE, EXAMPLES_FILE = "report.json", "report.html", "examples.csv"
SHOWN = 24

Status = Literal["unavailable", "noise", "saturated", "violated", "vacuous", "unproven", "ok"]


@dataclass(frozen=True, kw_only=True)
class Quantity:
    """A figure with its 95% interval. `null` is its mean under the null, and `ceiling` the most it can be."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    unit: str = ""
    status: Status = "unavailable"
    note: str = ""
    null: float | None = None
    ceiling: float | None = None


@dataclass(frozen=True, kw_only=True)
class ModelGap(Quantity):
    """The gap of the user's own model, trained on `n` examples, `against` their "validation" or "test" data."""

    n: int | None = None
    against: str | None = None
    train_loss: float | None = None
    heldout_loss: float | None = None


@dataclass(frozen=True, kw_only=True)
class Bound(Quantity):
    """A bound on the expected gap of `loss`, whose observed gap is `gap`."""

    loss: str = ""
    gap: float | None = None
    inputs: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Bracket:
    lower: Quantity
    upper: Quantity


@dataclass(frozen=True)
class Transport(Bracket):
    K: Quantity
    R: Quantity
    clouds: Quantity


@dataclass(frozen=True)
class Contraction:
    eta: Quantity
    safe_eta: Quantity
    critical_eta: Quantity


@dataclass(frozen=True, kw_only=True)
class Layer:
    name: str
    information: Quantity
    direct: Quantity
    eta: Quantity
    transport: Bracket
    distance: Quantity
    swapped_loss: Quantity


@dataclass(frozen=True, kw_only=True)
class Moment:
    """The main figures after `epoch` epochs, measured on `pairs` pairs. `stopped` runs had ended before."""

    epoch: int
    stopped: int
    pairs: int
    gap: Quantity
    train_loss: Quantity
    heldout_loss: Quantity
    information: Quantity
    information_in_loss: Quantity
    eta: Quantity
    transport: Bracket
    layer_information: list[Quantity]
    bounds: dict[str, Bound]


@dataclass(frozen=True, kw_only=True)
class Example:
    """One example of the pool. `picture` is a PNG file in base64, for the examples that are shown."""

    index: int
    source_index: int
    label: str | None
    heldout_prediction: str | None
    runs_with: int
    loss_with: float | None
    loss_without: float | None
    memorisation: float | None
    transport: float | None
    heldout_score: float | None
    picture: str | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What a study found. docs/report.md explains every field."""

    format: int = FORMAT
    n: int
    runs: int
    diverged: int
    loss: str
    loss_range: list[float] | None
    clipped: float | None
    gap: Quantity
    train_loss: Quantity
    heldout_loss: Quantity
    model_gap: ModelGap
    information: Quantity
    information_in_loss: Quantity
    contraction: Contraction
    transport: Transport
    layers: list[Layer]
    bounds: dict[str, Bound]
    replay: bool | None
    notes: list[str]
    twins: int | None = None
    repeats: int | None = None
    engine: str = ""
    engine_note: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    fingerprint: dict[str, str] = field(default_factory=dict)
    ladder: dict[str, Quantity] = field(default_factory=dict)
    predictors: dict[str, Quantity] = field(default_factory=dict)
    curve: list[Moment] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The content of `report.json`."""
        content = asdict(replace(self, examples=[]), dict_factory=_without_idle_keys)
        return {**content, "examples": [_without_idle_keys(vars(example).items()) for example in self.examples]}

    def __repr__(self) -> str:
        return f"Report(n={self.n}, runs={self.runs}, loss={self.loss!r}, gap={self.gap.value}, ...)"

    def _repr_html_(self) -> str:
        from gencallbacks._show.page import framed

        return framed(self)


def figures(report: Report) -> Iterator[tuple[str, Quantity]]:
    """The figures of the whole network, by the names under which they are logged."""
    for name in ("gap", "train_loss", "heldout_loss", "model_gap", "information", "information_in_loss"):
        yield name, getattr(report, name)
    yield from vars(report.contraction).items()
    for name in ("lower", "upper", "K", "R"):
        yield f"transport/{name}", getattr(report.transport, name)
    yield from ((f"bounds/{name}", bound) for name, bound in report.bounds.items())
    yield from ((f"predictors/{name}", quantity) for name, quantity in report.predictors.items())


def shown_examples(report: Report) -> dict[str, list[Example]]:
    """Where the losses hold no information, the most memorised examples would be the luckiest."""
    memorised = [] if report.information_in_loss.status == "noise" else most_memorised(report.examples)
    return {"most_memorised": memorised, "probably_mislabelled": probably_mislabelled(report.examples)}


def most_memorised(examples: Iterable[Example]) -> list[Example]:
    """Ties, which a 0-1 error has many of, go to the example whose two sides rest on the most runs."""
    found = [example for example in examples if (example.memorisation or 0) > 0]
    middle = fmean(example.runs_with for example in found) if found else 0
    return nlargest(SHOWN, found, key=lambda e: (e.memorisation, -round(abs(e.runs_with - middle)), e.transport))


def probably_mislabelled(examples: Iterable[Example]) -> list[Example]:
    """Those that runs which never saw them get most wrong. For a classifier, only if they do get them wrong."""
    scored = [e for e in examples if e.heldout_score is not None and (e.label is None or e.heldout_score < 0)]
    return nsmallest(SHOWN, scored, key=lambda example: example.heldout_score or 0.0)


def load_report(out: str | os.PathLike[str]) -> Report:
    """Read the report of the study in the folder `out`, or a `report.json` named directly."""
    path = Path(out).expanduser()
    path = path if path.is_file() else path / FILE
    remedy = f"`gencallbacks report {path.parent}` writes it from a study's stored runs."
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if content["format"] <= FORMAT:
            return _build(Report, content)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no report at {path}. {remedy}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise Refusal(f"{path} is damaged or is not a report ({error!r}). {remedy}") from error
    raise Refusal(f"{path} has format {content['format']}; this version reads up to {FORMAT}. Upgrade gencallbacks.")


def _without_idle_keys(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in items if value is not None or key not in ("null", "ceiling", "picture")}


def _build(kind: Any, content: Any) -> Any:
    if kind is Example:
        return Example(**{name: value for name, value in content.items() if name in Example.__dataclass_fields__})
    if hasattr(kind, "__dataclass_fields__"):
        return kind(**{f.name: _build(f.type, content[f.name]) for f in fields(kind) if f.name in content})
    if getattr(kind, "__origin__", None) is list:
        return [_build(kind.__args__[0], item) for item in content]
    if getattr(kind, "__origin__", None) is dict:
        return {key: _build(kind.__args__[1], item) for key, item in content.items()}
    return content
