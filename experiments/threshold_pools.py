"""The threshold learner as a LightningModule, through the callback and averaged over pools.

Usage: python experiments/threshold_pools.py [POOLS] [OUT]. With OUT it resumes from the pools stored there.
"""

import contextlib
import io
import logging
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytorch_lightning as pl

from gencallbacks import GeneralizationCallback, load_report
from gencallbacks._analyse.threshold import exact_transport
from gencallbacks.data import ThresholdData
from gencallbacks.models import Threshold


@dataclass(frozen=True)
class Mean:
    mean: float
    error: float


def over_pools(pools: int, n: int, a: float, runs: int, twins: int, out: str | None = None) -> dict[str, Mean]:
    figures: dict[str, list[float]] = {"transport": [], "gap": []}
    with tempfile.TemporaryDirectory() as scratch:
        for pool in range(pools):
            folder = Path(out or scratch) / f"pool-{pool}"
            if not (folder / "report.json").exists():
                callback = GeneralizationCallback(
                    runs=runs, twins=twins, seed=pool, out=folder, loss_range=(0, 1), strict=True
                )
                quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
                trainer = pl.Trainer(
                    max_epochs=1, accelerator="cpu", callbacks=[callback], enable_model_summary=False, **quiet
                )
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    trainer.fit(Threshold(), ThresholdData(a=a, size=2 * n, seed=pool))
            report = load_report(folder)
            # A report withholds a cost where no twin moved. In a mean over pools, those twins count as 0.
            figures["transport"].append(report.transport.upper.value or 0.0)
            figures["gap"].append(report.gap.value or 0.0)
    return {name: Mean(float(np.mean(v)), float(np.std(v, ddof=1) / np.sqrt(pools))) for name, v in figures.items()}


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    pools = int(sys.argv[1]) if sys.argv[1:] else 300
    found = over_pools(pools, n=10, a=0.6, runs=8, twins=16, out=sys.argv[2] if sys.argv[2:] else None)
    for name, exact in (("transport", exact_transport(10, 0.6)), ("gap", exact_transport(10, 0.6) / 2)):
        mean, error = found[name].mean, found[name].error
        distance = (mean - exact) / error
        print(f"{name:10}{mean:.5f} +- {error:.5f} ({error / exact:.1%}), exact {exact:.5f}, {distance:+.1f} errors")
