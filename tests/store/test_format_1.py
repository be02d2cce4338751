"""format-1/ is a study as a release stored it. Every later version must open it: never write it again."""

import json
import shutil
import subprocess
import sys

import pytest

from gencallbacks import load_report
from gencallbacks._cli.main import main
from gencallbacks._store.store import Store
from tests.support.training import ROOT, strict_json


@pytest.fixture
def study(tmp_path):
    return shutil.copytree(ROOT / "tests/store/format-1", tmp_path / "study")


def keys(content, path=""):
    if isinstance(content, dict):
        return {path}.union(*(keys(value, f"{path}/{key}") for key, value in content.items()))
    return {path}.union(*(keys(value, path) for value in content)) if isinstance(content, list) else {path}


def test_every_record_opens(study):
    store = Store(study)
    pool, records = store.read_all()
    assert sorted(record.job.kind for record in records) == ["repeat"] * 4 + ["run"] * 4 + ["twin"] * 2
    assert {tuple(record.layers) for record in records} == {("net.0", "net.2")}
    assert pool.columns["pool"].shape == (64, 2)
    assert len(store.read_model().train_loss) == 128
    assert store.problems == {}


def test_the_stored_report_loads_whole(study):
    assert keys(load_report(study).to_dict()) >= keys(strict_json(study / "report.json"))


def test_the_stored_report_gets_the_keys_that_the_displays_need(study):
    report = load_report(study)
    assert (report.format, report.classification, report.finished) == (1, True, True)
    assert (report.bounds["contraction"].role, report.curve[0].bounds["no_contraction"].role) == ("headline", "curve")
    assert (report.bounds["e_cmi"].role, report.bounds["e_cmi"].restates_gap) == ("comparison", "yes")


def test_such_a_report_without_a_result_says_why_and_is_not_finished(study):
    stored = strict_json(study / "report.json")
    stored["gap"].update(value=None, low=None, high=None, status="unavailable", note="Missing: it needs 4 runs.")
    (study / "report.json").write_text(json.dumps({**stored, "notes": ["2 of 4 runs are finished."]}))
    report = load_report(study)
    assert (report.finished, report.gap.reason) == (False, "it needs 4 runs.")


def test_the_stored_report_shows_itself_in_a_notebook_without_torch(study):
    code = (
        f"import sys, gencallbacks; view = gencallbacks.load_report({str(study)!r})._repr_html_();"
        "assert 'Generalization: 4 runs' in view and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_without_its_report_a_new_analysis_gives_the_figures_that_the_records_still_allow(study):
    stored = strict_json(study / "report.json")
    (study / "report.json").unlink()
    main(["report", str(study)])
    again = strict_json(study / "report.json")
    assert again.keys() >= stored.keys() - {"examples"}
    assert len(load_report(study).examples) == len(stored["examples"])
    for figure in (
        lambda report: report["model_gap"],
        lambda report: report["transport"]["upper"],
    ):
        assert figure(again)["value"] == pytest.approx(figure(stored)["value"], rel=1e-6)
        assert figure(again)["value"] != 0
    # The release took the plain mean over runs. The gap is now the mean of the column that it stored for each example.
    paired = [each["memorisation"] for each in stored["examples"] if each["memorisation"] is not None]
    assert again["gap"]["value"] == pytest.approx(sum(paired) / len(paired), rel=1e-5)
    for old, new in zip(stored["curve"], again["curve"], strict=True):
        assert old["gap"]["low"] < new["gap"]["value"] < old["gap"]["high"]
    in_loss = stored["information_in_loss"]
    assert in_loss["low"] <= again["information_in_loss"]["value"] <= in_loss["high"]
    for missing in (again["contraction"]["eta"], again["layers"][0]["information"], again["transport"]["lower"]):
        assert (missing["status"], "an earlier version" in missing["reason"]) == ("unavailable", True)
