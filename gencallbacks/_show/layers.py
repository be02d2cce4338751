"""The information that is left after each layer, and each layer's eta: their charts, and where the curve falls."""

from collections.abc import Sequence

from gencallbacks._report.parts import Layer, ModelLayer, ModelReport
from gencallbacks._report.quantity import Quantity
from gencallbacks._report.report import Report
from gencallbacks._show.panel import Panel, Point, limit_if_noise

Layers = Sequence[Layer | ModelLayer]


def has_curve(layers: Layers) -> bool:
    """Whether the information is known layer by layer. It is not if only the outputs could be read."""
    return any(layer.information.value is not None for layer in layers)


def falls(information: Quantity, layers: Layers) -> list[float]:
    """The nats by which the curve falls at each layer, starting from the `information` in all weights."""
    found, before = [], information.value or 0.0
    for layer in layers:
        after = before if layer.information.value is None else layer.information.value
        found.append(before - after)
        before = after
    return found


def steepest(information: Quantity, layers: Layers) -> str | None:
    """The name of the layer at which the curve falls most, among those whose eta is clearly below 1."""
    sizes = zip(layers, falls(information, layers), strict=True)
    clear = {layer.name: size for layer, size in sizes if layer.eta.high is not None and layer.eta.high < 1}
    return max(clear, key=clear.__getitem__, default=None)


def information_panel(owner: Report | ModelReport) -> Panel:
    """The main chart, for the runs or for the user's own model."""
    rows = {}
    if has_curve(owner.layers):
        *inner, last = owner.layers
        rows = {"all weights": owner.information, **{f"after {layer.name}": layer.information for layer in inner}}
        rows[f"after {last.name}: outputs"] = last.information
    if isinstance(owner, ModelReport):
        key, title = "model_information_by_layer", "Your model: what information is left after each layer?"
        size = f"its {owner.n} training examples"
    else:
        key, title = "information_by_layer", "The runs: what information is left after each layer?"
        size = f"a run's {owner.n} training {owner.unit}"
    return Panel(
        key=key,
        kind="rows",
        title=title,
        reading=f"The information about {size}. The top row is what all weights show, each later row what the layers "
        "after that one still show, and the last what the outputs show. All are lower estimates, with 95% intervals. "
        "Hollow points are not detectable, which need not be nothing.",
        unit="nats",
        points=[Point("information", name, quantity) for name, quantity in rows.items()],
        mark=0,
        joined=True,
    )


def eta_panel(owner: Report | ModelReport) -> Panel:
    is_own = isinstance(owner, ModelReport)
    limits = " A triangle is an upper limit." if any(layer.eta.is_noise for layer in owner.layers) else ""
    apart = " Do not compare it with the eta of retrained copies, which help to read each other." if is_own else ""
    return Panel(
        key="model_eta_by_layer" if is_own else "eta_by_layer",
        kind="rows",
        title=f"{'Your model' if is_own else 'The runs'}: where does membership stop being visible?",
        reading="eta is the share of the information that a layer hands on. Below 1, membership (which examples were "
        "trained on) is visible at this layer and less so after it. That does not tell which weights hold it, and "
        f"eta = 1 clears no layer.{limits}{apart}",
        unit="eta",
        points=[Point("eta", layer.name, limit_if_noise(layer.eta)) for layer in owner.layers],
        mark=1,
    )
