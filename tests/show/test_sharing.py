"""What reaches W&B, TensorBoard, a CSV logger and a page, searched for in the bytes that they wrote."""

import base64
import io
import json
import re
import shutil
from functools import cache
from inspect import signature
from pathlib import Path

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gencallbacks import load_report
from gencallbacks._cli.main import main
from tests.show.planted import CLASSES, ERROR, FILES, FOLDER, LOGGED, PRINTED, SETTINGS, UNREAD
from tests.support.processes import Script
from tests.support.training import Net, loader, measure

pytestmark = pytest.mark.slow
OF_EXAMPLES = [CLASSES[2], FILES, ERROR, "heldout_prediction"]
PRIVATE = [*UNREAD, *SETTINGS, *CLASSES, *OF_EXAMPLES, FOLDER]


def python(*arguments, cwd):
    """Runs Python with all of W&B's folders in `sent`, and gives what it printed."""
    folders = {f"WANDB_{name}DIR": str(cwd / "sent") for name in ("", "CACHE_", "DATA_", "CONFIG_")}
    return Script(*arguments, cwd=cwd, COLUMNS="1000", **folders).printed()


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Gives the folder in which the script ran, and what it printed."""

    @cache
    def run(runs, share_examples):
        folder = tmp_path_factory.mktemp("script")
        return folder, python("-m", "tests.show.planted", str(runs), str(share_examples), cwd=folder)

    return run


def forms(text):
    """A text's bytes, and the part of their base64 that does not depend on what is around them, at each offset."""
    plain = text.encode()
    return [plain, *(base64.b64encode(bytes(offset) + plain)[4:-4] for offset in range(3) if len(plain) > 11)]


def found_in(place, needles):
    contents = [file.read_bytes() for file in [place, *place.rglob("*")] if file.is_file()]
    assert contents
    return {each for each in needles if any(form in content for form in forms(each) for content in contents)}


def pictures_in(folder):
    """The PNG files that are as small as a scan, whether they lie in the folder or in a file there as base64."""
    files = [file.read_bytes() for file in folder.rglob("*") if file.is_file()]
    pictures = [content for content in files if content.startswith(b"\x89PNG")]
    pictures += [base64.b64decode(each) for file in files for each in re.findall(rb"iVBORw0KGgo[\w+/]+=*", file)]
    return [each for each in pictures if Image.open(io.BytesIO(each)).size == (8, 8)]


def class_chart(folder):
    events = EventAccumulator(str(folder / "sent/board/lightning_logs/version_0")).Reload()
    return events.Images("generalization/charts/error_by_class")[0].encoded_image_string


@pytest.mark.parametrize("runs", [8, 0])
def test_no_logger_gets_anything_private_by_default(planted, runs):
    folder, printed = planted(runs, False)
    on_disk = [*SETTINGS, *(OF_EXAMPLES if runs else [ERROR])]
    assert found_in(folder / FOLDER, on_disk) == set(on_disk)
    assert all(each in " ".join(printed.split()) for each in (ERROR, FOLDER, "Refusing did not take it"))
    assert "W&B did not take it" not in printed

    assert found_in(folder / "sent", PRIVATE) == set()
    assert not pictures_in(folder / "sent")
    (run,) = (folder / "sent").glob("wandb/offline-run-*/*.wandb")
    assert found_in(run, [LOGGED, PRINTED, "generalization/model/gap"]) == {LOGGED, PRINTED, "generalization/model/gap"}
    assert found_in(folder / "sent/artifacts", ["<!doctype html>", LOGGED]) == {"<!doctype html>", LOGGED}
    assert all(found_in(folder / "sent" / name, ["generalization/model/gap"]) for name in ("board", "csv"))


def test_share_examples_sends_the_examples_and_still_no_setting(planted):
    folder, _ = planted(8, True)
    assert found_in(folder / "sent", PRIVATE) == {*CLASSES, *OF_EXAMPLES}
    assert pictures_in(folder / "sent/wandb")
    assert pictures_in(folder / "sent/artifacts")
    assert found_in(folder / "sent/board", PRIVATE) == {CLASSES[2]}
    # A chart is pixels, which cannot be searched. The two studies are equal but for the names on it.
    assert class_chart(folder) != class_chart(planted(8, False)[0])


@pytest.mark.parametrize(("stored_with", "flags"), [(True, []), (False, ["--share-examples"])])
def test_only_its_flag_makes_the_report_command_share_examples(planted, tmp_path, stored_with, flags):
    study = shutil.copytree(planted(8, stored_with)[0] / FOLDER / "sound", tmp_path / FOLDER)
    (tmp_path / "sent").mkdir()
    python("-m", "gencallbacks", "report", str(study), "--wandb", *flags, cwd=tmp_path)
    expected = {*CLASSES, FILES, "heldout_prediction", FOLDER} if flags else set()
    assert found_in(tmp_path / "sent", [*PRIVATE, LOGGED]) == {*expected, LOGGED}
    assert bool(pictures_in(tmp_path / "sent")) == bool(flags)


def test_the_flag_is_refused_where_nothing_is_logged(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", "study", "--share-examples"])
    assert "Add `--wandb`" in capsys.readouterr().err


def test_the_page_has_only_the_settings_that_lightning_logs(planted):
    study = planted(8, False)[0] / FOLDER / "sound"
    assert found_in(study / "report.html", [*UNREAD, *SETTINGS, LOGGED]) == {LOGGED}
    assert load_report(study).logged_settings == {"model.title": LOGGED}


class Logging(Net):
    def __init__(self, lr=0.02, pin=0):
        super().__init__(lr)
        self.save_hyperparameters("lr")
        self.pin = pin


@pytest.mark.skipif("enable_autolog_hparams" not in signature(Trainer).parameters, reason="it always logs them")
def test_a_trainer_that_logs_no_hyperparameters_shares_none():
    trainer = {"logger": CSVLogger("csv"), "enable_autolog_hparams": False}
    report = measure(Logging(), val=loader(seed=1), runs=0, twins=0, trainer=trainer).report
    assert (report.settings["model.lr"], report.logged_settings) == (0.02, {})


def test_compare_prints_every_setting_and_its_page_has_letters_for_those_that_are_not_logged(capsys):
    settings = [(0.0123, 73519046), (0.0123, 90210555), (0.0456, 90210555)]
    folders = [str(measure(Logging(*each), val=loader(seed=1), runs=0, twins=0).out) for each in settings]
    capsys.readouterr()
    main(["compare", *folders])
    assert "73519046" in capsys.readouterr().out
    shown = ["lr=0.0123, pin=A", "lr=0.0456, pin=B"]
    assert found_in(Path("compare.html"), ["73519046", "90210555", *shown]) == set(shown)


SWEEP = """
model: {class_path: tests.show.test_sharing.Logging}
data: {class_path: tests.support.training.Blobs}
trainer: {max_epochs: 1, accelerator: cpu, logger: {class_path: WandbLogger, init_args: {save_dir: sent}}}
generalization: {runs: 4, twins: 0, checkpoints: 0, engine: lightning}
sweep: {out: trial_acme, grid: [{model.lr: [0.0123], model.pin: [73519046, 90210555]}]}
"""


def test_a_sweep_sends_the_values_that_are_not_logged_only_if_asked(tmp_path):
    Path("sweep.yaml").write_text(SWEEP)
    pins = {"73519046", "90210555"}
    for share, expected in ((False, ["A", "B"]), (True, sorted(pins))):
        shutil.rmtree("sent", ignore_errors=True)
        Path("sent").mkdir()
        python("-m", "gencallbacks", "run", "sweep.yaml", f"--generalization.share_examples={share}", cwd=tmp_path)
        (file,) = Path("sent").glob("wandb/offline-run-*/files/media/table/generalization/sweep/points_*")
        table = json.loads(file.read_text())
        assert [row[:2] for row in table["data"]] == [["0.0123", each] for each in expected]
        assert found_in(Path("sent"), [*pins, FOLDER]) == (pins if share else set())
        sent = {file.read_bytes() for file in Path("sent").rglob("*.png")}
        on_disk = {file.read_bytes() for file in Path(FOLDER, "figures").glob("*.png")}
        assert len(sent) == len(on_disk) > 0
        assert (sent & on_disk) == (on_disk if share else set())
    assert found_in(Path(FOLDER, "points.csv"), pins) == pins
    assert len(list(Path(FOLDER, "studies").iterdir())) == 2
