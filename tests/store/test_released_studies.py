"""A study that a release stored opens whole in every later version. Only the public interface is used."""

import json
import shutil
from pathlib import Path

import pytest

from gencallbacks import load_report
from gencallbacks._cli.main import main
from tests.support.stores import RELEASED
from tests.support.training import files_of, strict_json

CUT_SHORT = "8f25220/cut-short"


@pytest.fixture(params=RELEASED)
def study(request):
    return Path(shutil.copytree(RELEASED[request.param], "study"))


def leaves(content, path=""):
    """Each plain value in some JSON, by its path."""
    if not isinstance(content, dict | list):
        return {path: content}
    parts = content.items() if isinstance(content, dict) else enumerate(content)
    return {inner: value for key, part in parts for inner, value in leaves(part, f"{path}/{key}").items()}


def figures(report):
    """The numbers in a report, and the status of each quantity that has a value. Its wording is free to change."""
    found = leaves({key: part for key, part in report.items() if key != "format"})
    numbers = {path: value for path, value in found.items() if isinstance(value, int | float)}
    statuses = [f"{path.removesuffix('/value')}/status" for path in numbers if path.endswith("/value")]
    return {**numbers, **{path: found[path] for path in statuses}}


def assert_kept(stored, report):
    found = leaves(report)
    assert stored
    # Floats that are computed again differ in their last bits between processors.
    floats = {path: pytest.approx(value, rel=1e-6, abs=1e-9) for path, value in stored.items() if type(value) is float}
    assert {path: found.get(path, "missing") for path in stored} == {**stored, **floats}


def test_there_is_a_study_from_each_entry_point():
    names = ("callback", "runs-0", "measure-model", "measure-learner", "study", "config", "toy", "cut-short")
    assert {f"8f25220/{name}" for name in names} <= RELEASED.keys()


def test_load_report_gives_every_stored_figure_and_writes_nothing(study):
    before = files_of(study)
    assert_kept(figures(strict_json(study / "report.json")), load_report(study).to_dict())
    assert files_of(study) == before


def test_the_stored_report_shows_itself_in_a_notebook(study):
    assert "<b>Generalization: " in load_report(study)._repr_html_()


def test_the_report_command_writes_the_page_and_leaves_the_records(study):
    before = {name: file for name, file in files_of(study).items() if name.endswith(".safetensors")}
    main(["report", str(study)])
    assert "</html>" in (study / "report.html").read_text(encoding="utf-8")
    assert before.items() <= files_of(study).items()


def test_the_report_command_keeps_every_stored_figure(study):
    stored = strict_json(study / "report.json")
    if not stored.get("finished", True):
        # Runs have been stored since that report, and they change all but the figures of the user's own model.
        stored = {"model": stored["model"]}
    main(["report", str(study)])
    assert_kept(figures(stored), strict_json(study / "report.json"))
    assert_kept(figures(stored), load_report(study).to_dict())


@pytest.mark.parametrize("study", [name for name in RELEASED if name != CUT_SHORT], indirect=True)
def test_the_report_command_leaves_a_finished_report_byte_for_byte(study):
    before = (study / "report.json").read_bytes()
    main(["report", str(study)])
    assert (study / "report.json").read_bytes() == before


@pytest.mark.parametrize("name", ["format-1", "8f25220/callback", "8f25220/study"])
def test_figures_that_meant_something_else_are_marked_and_the_gap_is_not(name):
    report = load_report(RELEASED[name])
    changed = [report.information, report.contraction.eta, report.bounds["contraction"], report.layers[0].information]
    assert [figure.earlier_method for figure in changed] == [figure.value is not None for figure in changed]
    assert report.information.earlier_method
    same = [report.gap, report.information_in_loss, report.transport.upper, report.bounds["loss_information"]]
    assert not any(figure.earlier_method for figure in same)
    assert sum("before 0.2.0" in note for note in report.notes) == 1


def test_a_study_that_was_cut_short_gets_its_runs_analysed_and_keeps_its_models_figures():
    model = load_report(shutil.copytree(RELEASED[CUT_SHORT], "study")).model
    assert model.eta.earlier_method
    main(["report", "study"])
    report = load_report("study")
    assert (report.runs, report.finished, report.gap.status) == (5, False, "ok")
    assert report.model == model
    assert not report.information.earlier_method
    assert sum("before 0.2.0" in note for note in report.notes) == 1
    main(["report", "study"])
    assert load_report("study") == report


@pytest.mark.parametrize("constant", ["--eta=0.5", "--K=2"])
def test_new_constants_are_refused_and_change_nothing(study, constant, capsys):
    before = files_of(study)
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(study), constant])
    assert "take no new constants" in " ".join(capsys.readouterr().err.split())
    assert files_of(study) == before


def test_compare_ranks_a_study_and_leaves_it_as_it_is(study, capsys):
    before = files_of(study)
    main(["compare", str(study), shutil.copytree(study, "copy"), "--json"])
    first, second = json.loads(capsys.readouterr().out)["ranking"]
    assert first["heldout_loss"] == second["heldout_loss"] is not None
    assert "</html>" in Path("compare.html").read_text(encoding="utf-8")
    assert files_of(study) == before
