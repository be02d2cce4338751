"""Learners with closed forms through the callback, beside their true values.

Usage: python -m experiments.known_answers
"""

import contextlib
import io
import logging
import tempfile
import warnings
from typing import Any

import lightning.pytorch as L
import torch

from experiments import learners, planted
from experiments.tables import markdown
from gencallbacks import GeneralizationCallback


def report_of(module: Any, data: Any, epochs: int, runs: int = 4, **options: Any) -> Any:
    silence = io.StringIO()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(silence), contextlib.redirect_stderr(silence):
        callback = GeneralizationCallback(
            match="epochs", **{"runs": runs, "twins": 1, "strict": True, "out": out, **options}
        )
        L.Trainer(callbacks=[callback], max_epochs=epochs, **learners.QUIET).fit(module, data)
        return callback.report


def seeded(kind: Any) -> Any:
    torch.manual_seed(0)
    return kind()


def main() -> None:
    rows, whole = [], {"runs": 16, "twins": 0, "checkpoints": 0, "probe_pairs": 1000}
    for name, known in planted.KNOWN.items():
        report = report_of(seeded(known.module), known.data(), epochs=1, **whole)
        found = [report.information, *(layer.information for layer in report.layers)]
        columns = (
            known.truth,
            [each.value / report.n for each in found],
            [each.out_of_fold / report.n for each in found],
            [layer.eta.value for layer in report.layers],
        )
        rows.append([name, *(", ".join(f"{value:.3f}" for value in column) for column in columns)])
    markdown(["Learner", "Closed form, i_0 to i_H", "kNN", "Out of fold", "Each layer's eta"], rows)

    report = report_of(planted.Seesaw(2000), planted.numbers(2000), epochs=1, **{**whole, "twins": 32})
    cost, gap = report.transport.predictions, report.bounds["transport_predictions"].gap
    found = [cost.lower.value, cost.plug_in.value, cost.twins.value, gap]
    markdown(["True cost", "Lower", "Plug-in", "Twins", "Gap of the soft error"], [[planted.MOVE, *found]])

    blind = report_of(seeded(learners.Blind), learners.blobs(600), epochs=2, runs=16)
    for name, each in {"information": blind.information, "eta": blind.contraction.eta, **blind.bounds}.items():
        print(f"blind, {name}: {each.status}")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    main()
