"""The planted, funnel and blind learners through the callback, beside their true values.

Usage: python -m experiments.known_answers
"""

import contextlib
import io
import logging
import tempfile
import warnings
from typing import Any

import lightning.pytorch as L
import numpy as np
import torch

from experiments import learners
from gencallbacks import GeneralizationCallback


def report_of(module: Any, data: Any, epochs: int, runs: int = 4, **options: Any) -> Any:
    silence = io.StringIO()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(silence), contextlib.redirect_stderr(silence):
        callback = GeneralizationCallback(runs=runs, twins=1, strict=True, out=out, **options)
        L.Trainer(callbacks=[callback], max_epochs=epochs, **learners.QUIET).fit(module, data)
        return callback.report


def seeded(kind: type) -> Any:
    torch.manual_seed(0)
    return kind()


def main() -> None:
    torch.manual_seed(0)
    losses = {"loss_fn": learners.planted_loss, "loss_range": (0, 16)}
    planted = report_of(learners.Planted(2000), learners.indices(2000), runs=32, epochs=1, **losses)
    in_weights, in_loss = (1000 * learners.channel_capacity(learners.PLANTED / np.sqrt(v)) for v in (2, 6))
    rows = [(layer.name, layer.information, in_weights * (i == 1)) for i, layer in enumerate(planted.layers)]
    rows += [("network", planted.information, in_weights), ("loss", planted.information_in_loss, in_loss)]
    for name, found, truth in rows:
        print(f"planted, {name}: {found.value:.1f} nats ({found.status}), true {truth:.1f}")

    funnel = report_of(seeded(learners.Funnel), learners.bits(2000), epochs=1)
    for layer, truth in zip(funnel.layers, (5 / 6, 4 / 5, 3 / 4), strict=True):
        print(f"funnel, {layer.name}: eta {layer.eta.value:.3f}, true {truth:.3f}")

    blind = report_of(seeded(learners.Blind), learners.blobs(600), epochs=2, runs=16)
    for name, found in {"information": blind.information, **blind.bounds}.items():
        print(f"blind, {name}: {found.status}")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    main()
