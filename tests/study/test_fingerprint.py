"""Version 3 of the fingerprint sees more than version 2, and keeps that version's studies where they are its own."""

import itertools
import os
import re
import shutil
import threading
import uuid
from collections import deque
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from operator import itemgetter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch import nn

from gencallbacks import SetupError, measure_learner
from gencallbacks._store.store import Store
from gencallbacks._study import fingerprint
from gencallbacks._study.fingerprint import digest
from tests.support.history import VERSION_2, run_under
from tests.support.training import Net, files_of, measure, seeded

X = np.random.default_rng(0).normal(size=(80, 2))


@dataclass(slots=True)
class Slotted:
    value: int


class Private:
    __slots__ = ("__dict__", "__value", "unset")

    def __init__(self, value):
        self.__value = value


SETTINGS = {
    "slice": lambda k: slice(0, k),
    "slots": Slotted,
    "private slots": Private,
    "date": lambda k: date(2020, 1, k),
    "pattern": lambda k: re.compile("a" * k),
    "getter": itemgetter,
    "decimal": Decimal,
    "window": lambda k: deque(maxlen=k),
    "values of a frame": lambda k: pd.DataFrame({"a": [k]}),
    "columns": lambda k: pd.DataFrame({f"a{k}": [0]}),
    "index": lambda k: pd.DataFrame({"a": [0]}, index=[k]),
    "name": lambda k: pd.Series([0], name=k),
    "dtype": lambda k: pd.DataFrame({"a": ["x"]}, dtype=[object, "category"][k - 1]),
    "categories": lambda k: pd.Series(pd.Categorical(["a"], ["a", "b"][:: (-1) ** k], ordered=True)),
    "fields": lambda k: np.zeros(1, [(f"a{k}", float)]),
}


def holding(value):
    module = nn.Identity()
    module.setting = value
    return module


@pytest.mark.parametrize("make", SETTINGS.values(), ids=SETTINGS)
def test_a_setting_that_version_2_overlooked_counts(make):
    first, again, other = (digest(holding(make(k))) for k in (1, 1, 2))
    assert first.value == again.value != other.value


@pytest.mark.parametrize("name", ["slice", "date", "getter", "columns"])
def test_it_counts_as_a_closure_and_as_an_attribute_of_a_class(name):
    def closure(value):
        return digest(lambda: value).value

    def attribute(value):
        return digest(type("Model", (), {"setting": value})).value

    for part in (closure, attribute):
        assert part(SETTINGS[name](1)) == part(SETTINGS[name](1)) != part(SETTINGS[name](2))


def test_of_a_global_with_slots_only_the_named_ones_count():
    def named(config):
        return digest(lambda: config.value).value

    def unnamed(config):
        return digest(lambda: config.other).value

    assert named(Slotted(1)) != named(Slotted(2))
    assert unnamed(Slotted(1)) == unnamed(Slotted(2))


def test_what_is_no_setting_leaves_the_digest_of_version_2():
    incidental = [uuid.uuid4(), datetime(2020, 1, 1, microsecond=1), np.random.default_rng(), np.random.RandomState()]
    incidental += [torch.Generator(), torch.device("cpu"), threading.Lock(), itertools.count(), object(), ...]
    part = digest(holding([*incidental, torch.relu, np.exp, {1}, Net(), torch.jit.script(nn.Linear(1, 1))]))
    assert part.value == part.in_version_2


@pytest.mark.parametrize("make", [lambda k: [{f"a{k}": 0}], lambda k: [Private(k)], SETTINGS["fields"]])
def test_the_names_and_slots_in_a_plain_learners_examples_count(make):
    first, again, other = (fingerprint.with_labels("values", [make(k)]).value for k in (1, 1, 2))
    assert first == again != other
    assert fingerprint.with_labels("values", [X, [1, 2]]).value == "values"


def by_name(columns=("id", "age"), **options):
    model = make_pipeline(make_column_transformer(("passthrough", ["age"])), LogisticRegression())
    return measure_learner(model, pd.DataFrame(X, columns=columns), X[:, 0] > 0, **{"runs": 4, **options})


def by_position(columns=slice(1, 2), **options):
    model = make_pipeline(make_column_transformer(("passthrough", columns)), LogisticRegression())
    return measure_learner(model, X, X[:, 0] > 0, **{"runs": 4, **options})


def erratic(**options):
    def fit(table):
        return table.mean() + os.urandom(1)[0] + os.urandom(1)[0] / 256

    return measure_learner(fit, pd.DataFrame(X), loss=lambda mean, table: (table - mean)[0], **{"runs": 4, **options})


class Windowed(Net):
    """The window acts only after the first step, whose loss is in the fingerprint."""

    def __init__(self, window):
        super().__init__()
        self.window = window

    def on_train_epoch_end(self):
        self.net[0].bias.data[self.window] = 0


def windowed(window=slice(2), **options):
    return measure(seeded(Windowed, window), **options).report


def plain(**options):
    return measure(**options).report


def test_renamed_columns_get_their_own_study():
    assert by_name().heldout_loss.value > 0.3 > 0.1 > by_name(["age", "id"]).heldout_loss.value


@pytest.fixture(scope="session")
def stored_by_version_2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version-2")
    script = """
from tests.study.test_fingerprint import *
for study in (by_name, by_position, erratic, windowed, plain):
    os.mkdir(study.__name__), os.chdir(study.__name__), study(), os.chdir("..")
"""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run_under(VERSION_2, script)
    return folder


@pytest.fixture
def stored(stored_by_version_2):
    """Puts a study of version 2 into the working folder, and gives its path."""

    def place(study):
        shutil.copytree(stored_by_version_2 / study.__name__, ".", dirs_exist_ok=True)
        (out,) = folders()
        assert Store(out).manifest.fingerprint_version == 2
        return out

    return place


def folders():
    return list(Path("generalization").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("study", [by_name, by_position, erratic, windowed, plain])
def test_a_study_of_version_2_is_found_and_extended(study, stored):
    out = stored(study)
    before = files_of(out / "runs")
    assert [study(runs=5).runs, study(runs=6, out=out).runs, folders()] == [5, 6, [out]]
    assert before.items() < files_of(out / "runs").items()


@pytest.mark.slow
@pytest.mark.parametrize(("study", "changed"), [(by_name, ["age", "id"]), (by_position, slice(0, 1))])
def test_a_changed_plain_learner_does_not_get_a_study_of_version_2(study, changed, stored):
    out = stored(study)
    before = files_of(out)
    with pytest.raises(SetupError, match="another study"):
        study(changed, out=out)
    for _ in range(2):
        assert study(changed).heldout_loss.value < 0.1
    assert (len(folders()), files_of(out)) == (2, before)
    assert study().heldout_loss.value > 0.3
    assert len(folders()) == 2


@pytest.mark.slow
def test_once_resumed_a_study_of_version_2_is_held_to_what_version_3_sees(stored):
    out = stored(windowed)
    windowed()
    with pytest.raises(SetupError, match="differs in its module"):
        windowed(slice(3), out=out)
    windowed(slice(3))
    assert len(folders()) == 2
