"""How many runs do our bound and f-CMI need? One study of 32 runs per data set, analysed on its first 4 to 32."""

from pathlib import Path

from experiments.tables import Row, curves, markdown, run_config, where
from gencallbacks import bounds
from gencallbacks._analyse.analysis import analyse
from gencallbacks._show.panel import Panel
from gencallbacks._store.store import Store

CELLS = [{"config": "mnist"}, {"config": "cifar10"}]
COLUMNS = ("gap", "contraction", "contraction_null", "loss_information", "loss_information_null", "f_cmi", "f_cmi_null")


def measure(config: str, data: Path, folder: Path) -> list[Row]:
    options = {"runs": 32, "twins": 0, "repeats": 0, "checkpoints": 0, "out": folder}
    run_config(
        config, data, "--data.test_size=1000", *(f"--generalization.{key}={value}" for key, value in options.items())
    )
    rows = []
    for runs in (4, 8, 16, 32):
        report = analyse(Store(folder), first_runs=runs)
        row = {"config": config, "runs": runs, "gap": report.gap.value, "f_cmi_null": report.bounds["f_cmi"].null}
        for key, known in (("contraction", report.information), ("loss_information", report.information_in_loss)):
            given = report.bounds[key].inputs
            row[f"{key}_null"] = bounds.contraction(
                H=given["H"], eta=given["eta"], K=1, R=2, information=known.null, n=report.n
            )
        rows.append({**row, **{key: report.bounds[key].value for key in ("contraction", "loss_information", "f_cmi")}})
    return rows


def summarise(rows: list[Row]) -> None:
    markdown(["data", "runs", *COLUMNS], ([row[name] for name in ("config", "runs", *COLUMNS)] for row in rows))


def draw(rows: list[Row]) -> list[Panel]:
    lines = {cell["config"]: {name: (where(rows, **cell), name) for name in COLUMNS} for cell in CELLS}
    return [curves(f"runs-needed-{config}", each, "runs", "0-1 error", log_x=True) for config, each in lines.items()]
