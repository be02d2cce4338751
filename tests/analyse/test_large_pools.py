"""With very many examples, report.json lists a few, and a second file has them all."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest

from gencallbacks import GeneralizationWarning, SetupError, load_report
from gencallbacks._analyse.analysis import analyse, write_report
from gencallbacks._show.page import page
from gencallbacks._store.store import Store
from gencallbacks._study.publish import save_report
from tests.support.stores import FORMAT_1


@pytest.fixture(scope="module")
def report():
    found = analyse(Store(FORMAT_1))
    odd = replace(found.examples[0], label='="\n "examples": [], \udcff', loss_with=None, picture="AAAA")
    return replace(found, examples=[odd, *found.examples[1:]], settings={"examples": 128})


@pytest.fixture
def store(tmp_path, report, monkeypatch):
    monkeypatch.setattr("gencallbacks._report_file.MOST_LISTED", len(report.examples) - 1)
    save_report(store := Store(shutil.copytree(FORMAT_1, tmp_path / "study")), report)
    return store


def test_up_to_the_limit_report_json_is_the_whole_report(tmp_path, report, monkeypatch):
    monkeypatch.setattr("gencallbacks._report_file.MOST_LISTED", len(report.examples))
    write_report(Store(tmp_path), report)
    assert [file.name for file in tmp_path.iterdir()] == ["report.json"]
    assert json.loads((tmp_path / "report.json").read_text()) == report.to_dict()


def test_a_large_report_comes_back_whole(store, report):
    loaded = load_report(store.path)
    assert loaded == report == pickle.loads(pickle.dumps(loaded))
    assert repr(loaded.examples) == repr(report.examples)


def test_its_json_has_every_key_and_says_where_the_other_examples_are(store, report):
    content, whole = json.loads((store.path / "report.json").read_text()), report.to_dict()
    entry = content.pop("all_examples")
    assert 24 <= len(content["examples"]) <= 49 < entry["count"] == len(report.examples)
    assert content == {**whole, "examples": [whole["examples"][row] for row in entry["rows"]]}
    columns = json.loads((store.path / entry["file"]).read_text())
    assert columns["memorisation"] == [example.memorisation for example in report.examples]


def test_copied_alone_it_has_every_figure_and_names_what_is_missing(store, report, tmp_path):
    with pytest.warns(GeneralizationWarning, match=r"report-examples\.json is missing.* of its 128 examples"):
        alone = load_report(shutil.copy(store.path / "report.json", tmp_path / "copy.json"))
    assert replace(alone, examples=report.examples) == report
    assert "Which labels are probably wrong?" in page(alone)


def test_examples_of_another_report_are_not_taken(store, report):
    file = store.path / "report-examples.json"
    file.write_text(file.read_text().replace('"runs_with":[', '"runs_with":[1'))
    with pytest.warns(GeneralizationWarning, match="belongs to another report"):
        assert all(example in report.examples for example in load_report(store.path).examples)


def test_its_pictures_are_not_lost_to_a_poorer_report(store, report):
    (store.path / "pictures.safetensors").unlink(missing_ok=True)
    with pytest.raises(SetupError, match=r"pictures\.safetensors"):
        save_report(store, report)
