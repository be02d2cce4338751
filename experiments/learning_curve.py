"""Is the predicted error right? One study with `learning_curve=True` on N examples, and three models trained on 2N."""

from pathlib import Path
from statistics import fmean, stdev

from experiments.tables import Row, markdown, run_config
from gencallbacks import load_report

CELLS = [{"config": config, "size": size} for config in ("mnist", "cifar10") for size in (1000, 2000, 4000)]
# They differ in their examples and initial weights from each other, and from the study.
SEEDS = (1, 2, 3)
_STUDY = {"runs": 8, "twins": 0, "repeats": 0, "checkpoints": 0, "probe_pairs": 50, "learning_curve": "true"}


def measure(config: str, size: int, data: Path, folder: Path) -> list[Row]:
    options = (f"--generalization.{key}={value}" for key, value in {**_STUDY, "out": folder / "study"}.items())
    run_config(config, data, f"--data.size={size}", *options)
    *_, last, predicted = (point.heldout_loss for point in load_report(folder / "study").learning_curve)
    errors = [_error(config, 2 * size, seed, data, folder / str(seed)) for seed in SEEDS]
    found = {"error_at_N": last.value, "predicted": predicted.value, "low": predicted.low, "high": predicted.high}
    return [{"config": config, "N": size, **found, "measured": fmean(errors), "measured_sd": stdev(errors)}]


def _error(config: str, size: int, seed: int, data: Path, out: Path) -> float | None:
    """One model's error on the test set."""
    choices = {"seed_everything": seed, "data.seed": seed, "data.size": size, "generalization.runs": 0}
    run_config(config, data, *(f"--{key}={value}" for key, value in choices.items()), f"--generalization.out={out}")
    return load_report(out).model_gap.heldout_loss


def summarise(rows: list[Row]) -> None:
    shares = ("error_at_N", "predicted", "low", "high", "measured", "measured_sd")
    cells = ([row["config"], row["N"], *(f"{row[key]:.2%}" for key in shares)] for row in rows)
    markdown(["data", "N", *shares], cells)
