"""format-1-report.json is what `gencallbacks report` of version 0.1.0 wrote for tests/store/format-1."""

import json
import re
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

# What differs from the release on purpose, as patterns of paths. Everything else must stay as it was.
PAIRED_GAP = [
    r"(/curve/\d)?/(gap|train_loss|heldout_loss)/(value|low|high)",
    r"(/curve/\d)?/bounds/(?!transport_loss)\w+/gap",
    r"/contraction/critical_eta/(value|low|high)",
    r"/bounds/(e_cmi|variance|binary_js)/(value|high|inputs/train_loss|inputs/second_moment)",
]
REWORDED = [
    r"/model_gap/note",
    r"(/curve/3)?/gap/note",
    r"(/contraction|/curve/\d)/(eta|safe_eta)/note",
    r"(/layers/\d|/curve/\d)?/transport/(lower|clouds)/note",
    r"(/curve/\d)?/bounds/(contraction|no_contraction|loss_information|transport_loss|f_cmi)/note",
]
# These were "ok" with an interval that includes 0, or rest on an estimate that was.
NOW_NOISE = [
    *(
        f"{at}/{key}"
        for at in ("", "/curve/2", "/curve/3")
        for key in ("information_in_loss", "bounds/loss_information")
    ),
    *("/layers/1/transport/lower", "/bounds/e_cmi", "/bounds/variance", "/bounds/binary_js"),
]
# With I_loss as noise, a formula has to reach the upper end of the loss-difference bound.
NOW_UNPROVEN = ["/bounds/contraction_assumed", "/curve/2/bounds/contraction"]
CORRECTED = [
    *PAIRED_GAP,
    *REWORDED,
    *(f"{path}/(status|note)" for path in (*NOW_NOISE, *NOW_UNPROVEN)),
    "/contraction/safe_eta/value",
]


def differences(new, old, path=""):
    """The new values that differ, by path. Every old key must be there, in its order and with its type."""
    if isinstance(old, dict):
        assert [key for key in new if key in old] == list(old), path
        parts = [differences(new[key], old[key], f"{path}/{key}") for key in old]
    elif isinstance(old, list):
        parts = [differences(*pair, f"{path}/{index}") for index, pair in enumerate(zip(new, old, strict=True))]
    else:
        assert type(new) is type(old), path
        # Floats differ in their last bits between processors, and older SciPy has Student's quantile to eight digits.
        same = new == (pytest.approx(old, rel=1e-7, abs=1e-12) if isinstance(old, float) else old)
        return {} if same else {path: new}
    return {key: value for part in parts for key, value in part.items()}


@pytest.fixture(scope="module")
def again(tmp_path_factory):
    study = shutil.copytree(FORMAT_1, tmp_path_factory.mktemp("released") / "study")
    main(["report", str(study)])
    return study / "report.json"


@pytest.fixture(scope="module")
def changed(again):
    return differences(json.loads(again.read_text()), json.loads(RELEASED.read_text()))


def test_a_new_analysis_gives_every_value_and_note_of_the_release_but_those_that_were_corrected(changed):
    assert [path for path in changed if not any(re.fullmatch(pattern, path) for pattern in CORRECTED)] == []
    assert [pattern for pattern in CORRECTED if not any(re.fullmatch(pattern, path) for path in changed)] == []


def test_the_corrected_statuses_and_numbers_stay_as_they_are(changed):
    statuses = {path.removesuffix("/status"): new for path, new in changed.items() if path.endswith("/status")}
    assert statuses == {**dict.fromkeys(NOW_NOISE, "noise"), **dict.fromkeys(NOW_UNPROVEN, "unproven")}
    numbers = {
        "/gap/value": 0.174383,
        "/gap/low": 0.067340,
        "/gap/high": 0.281425,
        "/train_loss/value": 0.194444,
        "/heldout_loss/value": 0.368827,
        "/curve/0/gap/value": 0.049383,
        "/contraction/safe_eta/value": 1.0,
        "/contraction/critical_eta/value": 0.456608,
        "/bounds/transport_weights/gap": 0.162741,
        "/bounds/e_cmi/value": 0.294865,
        "/bounds/variance/value": 0.265967,
        "/bounds/binary_js/value": 0.156985,
    }
    assert {path: changed[path] for path in numbers} == pytest.approx(numbers, abs=1e-6)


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
    assert all(text in printed for text in ("of unseen examples wrong", "contraction"))
    assert not any(text in printed for text in ("f_cmi", "transport_loss"))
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
