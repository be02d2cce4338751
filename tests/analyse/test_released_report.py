"""format-1-report.json is what `gencallbacks report` of version 0.1.0 wrote for tests/store/format-1."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gencallbacks import load_report
from gencallbacks._analyse.analysis import analyse, write_report
from gencallbacks._cli.main import main
from gencallbacks._report import quantities
from gencallbacks._show.page import page
from gencallbacks._show.terminal import show
from tests.support.stores import FORMAT_1, errors, simulated

RELEASED = Path(__file__).with_name("format-1-report.json")


def assert_keeps(new, old, path=""):
    """Every old key, in its order, with its value. Floats may differ in their last bits between processors."""
    if isinstance(old, dict):
        assert [key for key in new if key in old] == list(old), path
        for key in old:
            assert_keeps(new[key], old[key], f"{path}/{key}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_keeps(*pair, f"{path}/{index}")
    else:
        assert type(new) is type(old), path
        # Older versions of SciPy compute Student's quantile to eight digits.
        assert new == (pytest.approx(old, rel=1e-7, abs=1e-12) if isinstance(old, float) else old), path


@pytest.fixture(scope="module")
def again(tmp_path_factory):
    study = shutil.copytree(FORMAT_1, tmp_path_factory.mktemp("released") / "study")
    main(["report", str(study)])
    return study / "report.json"


def test_a_new_analysis_gives_every_value_and_note_of_the_release(again):
    assert_keeps(json.loads(again.read_text()), json.loads(RELEASED.read_text()))


def test_a_released_report_gets_the_keys_that_a_new_analysis_writes(again):
    old, new = load_report(RELEASED), load_report(again)
    assert (old.classification, old.finished) == (new.classification, new.finished) == (True, True)
    for found, expected in [(old, new), (old.curve[0], new.curve[0])]:
        for key, bound in found.bounds.items():
            assert (bound.role, bound.restates_gap) == (expected.bounds[key].role, expected.bounds[key].restates_gap)


def test_a_released_report_is_displayed(capsys):
    report = load_report(RELEASED)
    show(report, Path())
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("of unseen examples wrong", "transport_loss"))
    assert "f_cmi" not in printed
    assert "Contraction bound" in page(report)


def test_a_released_report_without_a_result_says_why_and_is_not_finished(tmp_path):
    report = analyse(store := simulated(tmp_path, errors(0.2), runs=2))
    write_report(store, replace(report, notes=["The study stopped at `max_time`, 1 s."]))
    new_keys = ("reason", "role", "restates_gap", "classification", "finished")
    text = (tmp_path / "report.json").read_text()
    old = json.loads(text, object_hook=lambda found: {k: v for k, v in found.items() if k not in new_keys})
    (tmp_path / "report.json").write_text(json.dumps(old))
    loaded = load_report(tmp_path)
    assert dict(quantities(loaded)) == dict(quantities(report))
    assert not loaded.finished
    assert "There is no result yet. It needs 4 finished runs" in page(loaded)


def test_a_report_shows_itself_in_a_notebook_without_torch():
    code = (
        f"import sys, gencallbacks; view = gencallbacks.load_report({str(RELEASED)!r})._repr_html_();"
        "assert view.startswith('<iframe') and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
