import json
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
from lightning.pytorch.loggers import WandbLogger

from gencallbacks._study import publish
from tests.support.training import Net, loader, measure, seeded


class Chatty(Net):
    def on_train_end(self):
        wandb.log({"ended": 1})


@pytest.fixture
def logger(tmp_path):
    yield WandbLogger(save_dir=tmp_path, offline=True, project="test")
    wandb.finish()
    wandb.teardown()


def history():
    (file,) = Path("wandb").glob("offline-run-*/*.wandb")
    output = subprocess.run(
        [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file], capture_output=True, check=True
    )
    records = [json.loads(line) for line in output.stdout.splitlines()]
    return [record["history"]["item"] for record in records if "history" in record]


def test_the_figures_and_the_layer_table_go_to_the_users_own_run(logger):
    options = {"logger": logger, "max_epochs": 20, "log_every_n_steps": 100}
    report = measure(seeded(Chatty), loader(200), runs=8, trainer=options).report
    assert wandb.run is logger.experiment
    assert logger.experiment.summary["generalization/bounds/contraction_status"] == report.bounds["contraction"].status
    logger.experiment.log({"afterwards": 1})
    wandb.finish()

    rows = history()
    (ours,) = [row for row in rows if "generalization/gap" in row]
    assert ours["generalization/gap"] == report.gap.value
    assert ours["generalization/information"] == report.information.value
    assert ours["generalization/bounds/contraction"] == report.bounds["contraction"].value
    assert [row["trainer/global_step"] for row in rows if "train_loss" in row] == [99, 199]
    assert sum("ended" in row for row in rows) == sum("afterwards" in row for row in rows) == 1
    (file,) = Path("wandb").glob("offline-run-*/files/media/table/generalization/layers*.json")
    table = json.loads(file.read_text())
    assert [row[:2] for row in table["data"]] == [[layer.name, layer.information.value] for layer in report.layers]


def test_a_failure_of_wandb_costs_no_result(logger, monkeypatch):
    monkeypatch.setattr(publish, "log_report", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="W&B did not take it"):
        assert measure(trainer={"logger": logger}).report.runs == 4
