"""How the default study's time and memory grow with the pool, the parameters and the layers, beside the training's."""

from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from experiments.bench_memory import watching_memory
from experiments.timing import Rows, fresh, seconds_to_fit
from gencallbacks import GeneralizationCallback
from gencallbacks.models import MLP

_INPUTS, _EPOCHS = 40, 10
_UNITS = ("s", "MB", "s", "MB")
# The rows of a table, and the widths of an MLP's hidden layers. The first network has 3 layers and 22,000 weights.
_SIZES = {
    "base": (8000, [128] * 2),
    "pool": (80_000, [128] * 2),
    "parameters": (8000, [450] * 2),
    "layers": (8000, [128] * 29),
}


def cost(rows: int, widths: list[int], out: Path | None) -> tuple[float, float]:
    """The seconds and the peak megabytes of a fit, with a study if there is an `out`."""
    torch.manual_seed(0)
    x = torch.randn(rows + 2000, _INPUTS)
    y = (x @ torch.randn(_INPUTS, 3) + 3 * torch.randn(len(x), 3)).argmax(dim=1)
    train, test = (DataLoader(TensorDataset(x[side], y[side]), 128, True) for side in (slice(rows), slice(rows, None)))
    options = {"out": out, "test_loader": test, "match": "epochs", "strict": True}
    callbacks = [] if out is None else [GeneralizationCallback(**options)]
    with watching_memory() as peak:
        seconds = seconds_to_fit(partial(MLP, _INPUTS, widths, 3), train, max_epochs=_EPOCHS, callbacks=callbacks)
    return seconds, peak.together


def growth(data: Path, scratch: Path) -> Rows:
    for name, size in _SIZES.items():
        (fit, fit_memory), (both, memory) = fresh(cost, *size, None), fresh(cost, *size, scratch / f"growth-{name}")
        if name == "base":
            first = fit, fit_memory, both - fit, memory
        found = fit, fit_memory, both - fit, memory
        shown = [
            f"{now:.0f} {unit} ({now / then:.2f} times)" for now, then, unit in zip(found, first, _UNITS, strict=True)
        ]
        what = "the base" if name == "base" else f"ten times the {name}"
        yield f"growth, {what}", f"the fit: {shown[0]}, {shown[1]}; the study: {shown[2]}, {shown[3]}"
