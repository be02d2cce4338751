"""MNIST with 30% of its labels drawn again: do the held-out scores find the wrong ones?"""

from pathlib import Path

from sklearn.metrics import roc_auc_score
from torchvision.datasets import MNIST

from experiments.tables import Row, curves, markdown, run_config
from gencallbacks import load_report
from gencallbacks._show.panel import Panel

CELLS: list[dict] = [{}]


def measure(data: Path, folder: Path, *overrides: str) -> list[Row]:
    noisy = ["--data.label_noise=0.3", "--data.test_size=1000", "--trainer.max_epochs=30", "--generalization.repeats=0"]
    run_config("mnist", data, *noisy, *overrides, f"--generalization.out={folder}")
    report, truth = load_report(folder), MNIST(str(data))
    scored = [example for example in report.examples if example.heldout_score is not None]
    wrong = [example.label != truth.classes[truth.targets[example.source_index]] for example in scored]
    rows = [{"epoch": m.epoch, "gap": m.gap.value, "information": m.information.value} for m in report.curve]
    rows[-1].update(auroc=float(roc_auc_score(wrong, [-e.heldout_score for e in scored])), wrong=sum(wrong))
    return rows


def summarise(rows: list[Row]) -> None:
    markdown(list(rows[-1]), (row.values() for row in rows))


def draw(rows: list[Row]) -> list[Panel]:
    scaled = [{**row, "per pair": row["information"] / 2000} for row in rows]
    return [
        curves(
            "mislabelled",
            {"gap": (scaled, "gap"), "information": (scaled, "per pair")},
            "epoch",
            "0-1 error; nats per pair",
        )
    ]
