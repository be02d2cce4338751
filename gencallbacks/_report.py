"""The report: frozen dataclasses that mirror `report.json` key for key."""

import json
import os
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from gencallbacks._errors import Refusal

FORMAT = 1
FILE = "report.json"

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

    def to_dict(self) -> dict[str, Any]:
        """The content of `report.json`."""
        return asdict(self, dict_factory=_without_idle_keys)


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


def _without_idle_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in items if value is not None or key not in ("null", "ceiling")}


def _build(kind: Any, content: Any) -> Any:
    if hasattr(kind, "__dataclass_fields__"):
        return kind(**{f.name: _build(f.type, content[f.name]) for f in fields(kind) if f.name in content})
    if getattr(kind, "__origin__", None) is list:
        return [_build(kind.__args__[0], item) for item in content]
    if getattr(kind, "__origin__", None) is dict:
        return {key: _build(kind.__args__[1], item) for key, item in content.items()}
    return content
