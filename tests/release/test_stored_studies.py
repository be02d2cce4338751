"""Studies that the release stored must open, resume and extend, and must still tell other learners apart."""

import importlib.util
import io
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import gencallbacks
from tests.release import user_script

pytestmark = pytest.mark.slow

RELEASE = "24d979a"
SCRIPT = Path(user_script.__file__)
FINISHED = [name for name in user_script.STUDIES if not name.startswith("launcher")]
INSTALLED = ["callback", "config"]
# Importing torch takes longer than the studies, so one process serves each copy of the package in turn.
DRIVER = """
import json, os, runpy, sys

script, runs, jobs = sys.argv[1:]
for package, folder, names in json.loads(jobs):
    for name in [name for name in sys.modules if name.split(".")[0] == "gencallbacks"]:
        del sys.modules[name]
    sys.path.insert(0, package)
    os.chdir(folder)
    sys.argv = [script, runs, *names]
    runpy.run_path(script, run_name="__main__")
"""


def run_script(runs, *jobs):
    """Runs the script in another process. A job is (where its gencallbacks lies, a working folder, study names)."""
    command = [sys.executable, "-c", DRIVER, SCRIPT, str(runs), json.dumps(jobs, default=str)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for package, folder, _ in jobs:
        assert Path((folder / "package.txt").read_text()).samefile(package)


@pytest.fixture(scope="session")
def stored_by_the_release(tmp_path_factory):
    """The working folders of a checkout and of an installed copy, whose fingerprints differ. Tests copy them."""
    command = ["git", "archive", "--format=zip", RELEASE, "gencallbacks"]
    try:
        archive = subprocess.run(command, cwd=SCRIPT.parents[2], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"the release's code comes from commit {RELEASE}, and there is no git history with it here")
    root = tmp_path_factory.mktemp("release")
    jobs = [
        (root / "repository", root / "checkout", list(user_script.STUDIES)),
        (root / "site-packages", root / "installed", INSTALLED),
    ]
    for package, folder, _ in jobs:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(package)
        folder.mkdir()
    run_script(4, *jobs)
    return root


@pytest.fixture
def stored(stored_by_the_release, tmp_path):
    """Puts a copy of the named study in the working folder, and gives its `out`."""
    folder = stored_by_the_release / "checkout"
    return lambda name: only_study(shutil.copytree(folder / name, tmp_path, dirs_exist_ok=True))


@pytest.fixture(scope="session")
def fresh(tmp_path_factory):
    """Gives the findings of a new study of six runs by today's code."""
    made = {}

    def findings_of(make):
        if make not in made:
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(folder := tmp_path_factory.mktemp("fresh"))
                make(6)
            made[make] = findings(only_study(folder))
        return made[make]

    return findings_of


def studies(folder):
    return sorted([*folder.glob("out"), *(each for each in folder.glob("generalization/*") if each.is_dir())])


def only_study(folder):
    (out,) = studies(folder)
    return out


def files(out, pattern="runs/*.safetensors"):
    found = (file for file in out.glob(pattern) if file.is_file())
    return {str(file.relative_to(out)): (file.stat().st_mtime_ns, file.read_bytes()) for file in found}


def findings(out):
    """The report, but for what tells which version began the study and what was left to train."""
    report = json.loads((out / "report.json").read_text())
    # The release's runs do not keep the weights that it would take to measure this on them.
    for layer in report["layers"]:
        layer.pop("cumulative_information", None)
    # Nor were they scored on the held-out data, so the learning curve rests on the later runs alone.
    report["learning_curve"] = [point["n"] for point in report.get("learning_curve", [])]
    report["gain_from_data"] = report.get("gain_from_data", {}).get("status")
    # Nor do they say how sure they were, or which file an example came from.
    report.pop("wrong_labels", None)
    for example in report["examples"]:
        example.pop("path", None)
    return {key: value for key, value in report.items() if key not in ("fingerprint", "engine_note")}


def assert_grew(out, before, runs):
    now = files(out)
    assert [name for name in before if now.get(name) != before[name]] == []
    assert len(files(out, "runs/run-*.safetensors")) == gencallbacks.load_report(out).runs == runs


def edited_script(folder, monkeypatch, old, new):
    source = SCRIPT.read_text()
    assert source.count(old) == 1
    (folder / "edited.py").write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location("edited", folder / "edited.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "edited", module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("name", FINISHED)
def test_a_stored_study_opens_resumes_and_extends_without_training_a_stored_run(name, stored, fresh, tmp_path):
    out = stored(name)
    assert gencallbacks.load_report(out).gap.value == findings(out)["gap"]["value"]
    (out / "runs/run-002.safetensors").unlink()
    for runs in (4, 6):
        before = files(out)
        user_script.STUDIES[name](runs)
        assert studies(tmp_path) == [out]
        assert_grew(out, before, runs)
    assert findings(out) == fresh(user_script.STUDIES[name.removesuffix("_with_out")])


@pytest.mark.parametrize(
    ("name", "done", "waiting"), [("launcher_with_runs_missing", [0, 1, 2], 0), ("launcher_with_a_run_waiting", [2], 1)]
)
def test_a_launcher_finishes_and_extends_a_stored_study(name, done, waiting, stored, fresh):
    out = stored(name)
    study = gencallbacks.Study(out, user_script.blobs(), 4, checkpoints=0)
    assert [i for i in range(len(study)) if study.done(i)] == done
    assert len(files(out, "waiting/*.safetensors")) == waiting
    for runs in (4, 6):
        before = files(out)
        user_script.launcher(runs)
        assert_grew(out, before, runs)
    assert findings(out) == fresh(user_script.launcher)


def test_upgrading_an_installed_copy_keeps_its_studies(stored_by_the_release, fresh, tmp_path):
    package = tmp_path / "site-packages"
    shutil.copytree(Path(gencallbacks.__file__).parent, package / "gencallbacks")
    folder = shutil.copytree(stored_by_the_release / "installed", tmp_path / "work")
    outs = {name: only_study(folder / name) for name in INSTALLED}
    for out in outs.values():
        (out / "runs/run-002.safetensors").unlink()
    before = {name: files(out) for name, out in outs.items()}
    run_script(6, (package, folder, INSTALLED))
    for name, out in outs.items():
        assert studies(folder / name) == [out]
        assert_grew(out, before[name], 6)
        assert findings(out) == fresh(user_script.STUDIES[name])


def test_the_same_learner_in_another_file_finds_its_study(stored, tmp_path, monkeypatch):
    out = stored("early_stopping")
    script = edited_script(tmp_path, monkeypatch, "\nQUIET = ", "\n# Every later line moves.\nQUIET = ")
    assert script.early_stopping(4, defer=True).out == script.early_stopping(4, defer=True, out=out).out == out


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param("max_epochs=3", "max_epochs=4", id="max_epochs"),
        pytest.param("patience=1", "patience=2", id="patience"),
        pytest.param("twins=2,", "twins=2, match='steps',", id="match"),
        # Neither the initial weights nor the first step show this change.
        pytest.param("label_smoothing=0.125", "label_smoothing=0.25", id="model code"),
    ],
)
def test_another_learner_is_refused_with_out_and_gets_a_new_folder_without(old, new, stored, tmp_path, monkeypatch):
    out = stored("early_stopping")
    script, before = edited_script(tmp_path, monkeypatch, old, new), files(out, "**/*")
    with pytest.raises(ValueError, match="another study"):
        script.early_stopping(4, out=out)
    other = script.early_stopping(4, defer=True).out
    assert other.parent == out.parent
    assert other != out
    assert files(out, "**/*") == before


def test_another_width_of_a_shipped_model_is_refused_with_out_and_gets_a_new_folder_without(stored, tmp_path, capsys):
    out, wider = stored("config"), "--model.init_args.widths=[7]"
    before = files(out, "**/*")
    user_script.config(4, wider, f"--generalization.out={out}", status=2)
    assert "another study" in capsys.readouterr().err
    user_script.config(4, wider)
    assert len(studies(tmp_path)) == 2
    assert files(out, "**/*") == before


def test_another_estimator_is_refused_with_out_and_gets_a_new_folder_without(stored, tmp_path):
    out = stored("estimator")
    before = files(out, "**/*")
    with pytest.raises(ValueError, match="another study"):
        user_script.estimator(4, C=0.5, out=out)
    user_script.estimator(4, C=0.5)
    assert len(studies(tmp_path)) == 2
    assert files(out, "**/*") == before


def test_a_launcher_with_other_max_epochs_is_refused(stored):
    out = stored("launcher_with_runs_missing")
    before = files(out)
    with pytest.raises(ValueError, match="another study"):
        user_script.launcher(4, max_epochs=3)
    assert files(out) == before
