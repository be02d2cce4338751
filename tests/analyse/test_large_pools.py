"""report.json is written some examples at a time, and its pictures are read without the other examples."""

import json
import shutil
from dataclasses import replace

import pytest

from gencallbacks import SetupError, load_report
from gencallbacks._analyse.analysis import analyse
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
    monkeypatch.setattr("gencallbacks._report_file._AT_ONCE", 50)
    save_report(store := Store(shutil.copytree(FORMAT_1, tmp_path / "study")), report)
    return store


def test_report_json_is_the_whole_report(store, report):
    assert json.loads((store.path / "report.json").read_text()) == report.to_dict()
    assert load_report(store.path) == report


def test_its_pictures_are_not_lost_to_a_poorer_report(store, report):
    (store.path / "pictures.safetensors").unlink(missing_ok=True)
    with pytest.raises(SetupError, match=r"pictures\.safetensors"):
        save_report(store, report)
