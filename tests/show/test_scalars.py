import csv
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.reports import pictured


@pytest.mark.slow
def test_tensorboard_and_csv_get_the_scalars_and_tensorboard_the_figures():
    loggers = [TensorBoardLogger("board", version=0), CSVLogger("csv", version=0)]
    report = pictured(trainer={"logger": loggers, "log_every_n_steps": 40}).report
    curve = [(point.epoch, pytest.approx(point.gap.value)) for point in report.curve]

    events = EventAccumulator("board/lightning_logs/version_0").Reload()
    assert [event.value for event in events.Scalars("generalization/gap")] == [pytest.approx(report.gap.value)]
    assert [(event.step, event.value) for event in events.Scalars("generalization/curve/gap")] == curve
    assert [event.step for event in events.Scalars("train_loss")] == [39, 79]
    assert len(events.Tags()["images"]) == 13

    rows = list(csv.DictReader(Path("csv/lightning_logs/version_0/metrics.csv").read_text().splitlines()))
    assert [float(row["generalization/gap"]) for row in rows if row["generalization/gap"]] == [report.gap.value]
    points = [row for row in rows if row["generalization/epoch"]]
    assert [(int(row["generalization/epoch"]), float(row["generalization/curve/gap"])) for row in points] == curve
