"""The rows of single examples lie in a columnar file, so report.json does not grow with the pool."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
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
    monkeypatch.setattr("gencallbacks._report.rows._AT_ONCE", 50)
    save_report(store := Store(shutil.copytree(FORMAT_1, tmp_path / "study")), report)
    return store


def test_the_two_files_are_the_whole_report(store, report):
    stored = json.loads((store.path / "report.json").read_text())
    assert stored.pop("rows_digest")
    assert list(stored) == [key for key in report.to_dict() if key != "examples"]
    assert load_report(store.path) == report


def test_report_json_is_as_large_for_any_pool_and_the_examples_behave_as_a_list(store, report):
    small = (store.path / "report.json").stat().st_size
    many = report.examples.take(np.arange(100_000) % len(report.examples))
    (store.path / "report.json").unlink()
    save_report(store, replace(report, examples=many))
    assert (store.path / "report.json").stat().st_size == small
    found, listed = load_report(store.path).examples, list(report.examples)
    assert (len(found), found[0], found[-1], found[1:3]) == (100_000, listed[0], listed[99_999 % 128], listed[1:3])
    assert pandas.DataFrame(found[:5])["index"].tolist() == [each.index for each in listed[:5]]
    with pytest.raises(IndexError):
        found[100_000]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"x")])
def test_without_its_rows_a_report_opens_and_says_so(store, report, damage):
    damage(store.path / "examples.safetensors")
    found = load_report(store.path)
    assert (found.gap, found.examples) == (report.gap, [])
    assert "examples.safetensors is missing or belongs to another report" in found.notes[-1]


def test_its_pictures_are_not_lost_to_a_poorer_report(store, report):
    (store.path / "pictures.safetensors").unlink(missing_ok=True)
    with pytest.raises(SetupError, match=r"pictures\.safetensors"):
        save_report(store, report)
