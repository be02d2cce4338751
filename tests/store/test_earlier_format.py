"""A study of an earlier format cannot go on. No start changes its folder, and a default folder is never that one."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from gencallbacks import GeneralizationCallback, SetupError, Study, load_report, measure_learner, measure_model
from gencallbacks._cli.main import main
from gencallbacks._state.weights import state_of
from gencallbacks._store.arrays import checksum
from gencallbacks._store.identity import study_name
from tests.support.reports import QUICK_TOY
from tests.support.stores import RELEASED
from tests.support.training import blobs, files_of, fit, loader, measure, seeded, small, strict_json

TOY = ["run", "toy", "--generalization.runs=4", "--generalization.twins=0", *QUICK_TOY]
REFUSAL = r"Another version .* opens with `gencallbacks report .*old`, but it cannot go on.* choose another `out`"
OLD = ["format-1", "8f25220/callback", "8f25220/cut-short", "8f25220/runs-0"]


def callback(out=None):
    measure(out=out)


def model_alone(out=None):
    fit(module := seeded(), [GeneralizationCallback(runs=0, out=out, strict=True)], val=loader(seed=1))
    return module


def trained_model(out=None):
    measure_model(module := seeded(), loader(), loader(seed=1), out=out)
    return module


def learner(out=None):
    measure_learner(np.mean, np.arange(20.0), loss=lambda mean, x: (x - mean) ** 2, runs=4, out=out)


def launcher(out):
    Study(out, blobs(), runs=4)


def config():
    main(TOY)


def everything_in(folder):
    """Each file's bytes and time, and each folder's time, which even a file that is removed again changes."""
    return files_of(folder), {path: path.stat().st_mtime_ns for path in (Path(folder), *Path(folder).rglob("*"))}


def placed(name, folder="old"):
    shutil.copytree(RELEASED[name], folder)
    return everything_in(folder)


@pytest.mark.parametrize("name", OLD)
@pytest.mark.parametrize("start", [callback, model_alone, trained_model, learner, launcher])
def test_a_start_in_its_folder_is_refused_and_changes_nothing(start, name):
    before = placed(name)
    with pytest.raises(SetupError, match=REFUSAL):
        start("old")
    assert everything_in("old") == before


@pytest.mark.parametrize("name", ["8f25220/config", "8f25220/runs-0"])
def test_a_config_in_its_folder_is_refused_and_changes_nothing(name, capsys):
    before = placed(name)
    with pytest.raises(SystemExit, match="2"):
        main([*TOY, "--generalization.out=old"])
    assert "but it cannot go on" in " ".join(capsys.readouterr().err.split())
    assert everything_in("old") == before


@pytest.mark.parametrize("runs", [0, 4])
def test_a_fit_with_nothing_left_to_train_is_refused_too(runs):
    fit(seeded(), []).save_checkpoint("finished.ckpt")
    before = placed("8f25220/callback")
    with pytest.raises(SetupError, match=REFUSAL):
        fit(seeded(), [small(runs=runs, out="old", strict=False)], val=loader(seed=1), ckpt_path="finished.ckpt")
    assert everything_in("old") == before


@pytest.mark.parametrize("start", [callback, model_alone, trained_model, learner, config])
def test_without_out_a_script_starts_a_new_study_beside_the_one_that_it_stored_in_format_1(start):
    module = start()
    (new,) = Path("generalization").iterdir()
    # The names that format 1 gave to this script's folder.
    if module is None:
        old, name = new.with_name(study_name(load_report(new).fingerprint)), "8f25220/callback"
    else:
        old, name = new.with_name(f"model-{checksum(state_of(module))[:16]}"), "8f25220/runs-0"
    shutil.rmtree(new)
    before = placed(name, old)
    start()
    assert set(Path("generalization").iterdir()) == {old, new}
    assert {strict_json(file)["format"] for file in new.glob("*.json")} == {2}
    assert everything_in(old) == before


def test_a_sweep_says_that_a_point_cannot_go_on_and_starts_it_anew_once(capsys):
    def sweep():
        main([*TOY, "--sweep.grid={data.a: [0.5]}"])
        return " ".join("".join(capsys.readouterr()).split())

    sweep()
    (old,) = Path("sweep/studies").iterdir()
    shutil.rmtree(old)
    before = placed("8f25220/toy", old)
    said = sweep()
    assert all(words in said for words in ("Another version", "`gencallbacks report", "cannot go on", "starts anew"))
    new = f"{old}-2"
    assert load_report(new).finished
    finished = files_of(new)
    assert "Another version" not in sweep()
    assert (everything_in(old), files_of(new)) == (before, finished)


def test_a_report_on_a_model_that_a_later_version_stored_is_not_replaced():
    trained_model("out")
    Path("out/request.json").write_text('{"format": 3, "runs": 0}')
    with pytest.raises(SetupError, match=r"format 3.*Upgrade"):
        trained_model("out")
