"""Panels of each shape that the chart libraries must draw."""

from gencallbacks._report.quantity import Quantity
from gencallbacks._show.panel import Panel, Point


def point(series, x, value, margin=0.01):
    return Point(series, x, Quantity(value=value, low=value - margin, high=value + margin, status="ok"))


def panel(key, kind, points, **options):
    title = "A title that is long enough to need a second line in a narrow chart"
    return Panel(
        key=key, kind=kind, title=title, reading="How to read it. " * 8, unit="error", points=points, **options
    )


SIZES = {7500: 0.2, 15000: 0.15, 30000: 0.12, 60000: 0.1}
LEARNING_CURVE = panel(
    "learning_curve",
    "curves",
    [*(point("measured", n, error) for n, error in SIZES.items()), point("predicted", 120000, 0.09, 0.02)],
    x_title="training examples",
    log_x=True,
    mark_x=(60000, "your model"),
)
EPOCHS = panel(
    "epochs",
    "curves",
    [
        *(point("training", epoch, 0.5 / epoch) for epoch in range(1, 61)),
        *(point("held out", epoch, 0.5 / epoch + 0.005 * epoch) for epoch in range(1, 61)),
    ],
    mark_x=(10, "best: <b>$10$"),
)
CHECKPOINTS = panel(
    "checkpoints",
    "curves",
    [
        point(name, epoch, 0.001 * epoch + 0.05 * place)
        for place, name in enumerate(["observed gap", "contraction", "no_contraction", "loss_information"])
        for epoch in (1, 2, 4, 10, 21, 46, 100)
    ],
    mark_x=(100, "best epoch"),
    mark=0.12,
)
CLASSES = panel(
    "classes",
    "rows",
    [
        point(series, name, 0.1 + 0.02 * row + 0.01 * row * shift, 0.03)
        for shift, series in enumerate(["training error", "held-out error"])
        for row, name in enumerate(["ship", "10", "2", "a class with a very long name indeed"])
    ],
)
LAYERS = panel("layers", "map", [point(f"net.{i}", epoch, i * epoch) for i in (1, 10, 2) for epoch in (1, 2, 5)])
SHAPES = [LEARNING_CURVE, EPOCHS, CHECKPOINTS, CLASSES, LAYERS]
