"""What the fingerprint sees of values that are not in an object's `__dict__`."""

import re
import threading
import uuid
from collections import deque
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from operator import itemgetter

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch import nn

from gencallbacks import measure_learner
from gencallbacks._study import fingerprint
from gencallbacks._study.fingerprint import digest
from tests.support.training import Net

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
def test_a_setting_outside_of_the_dict_counts(make):
    first, again, other = (digest(holding(make(k))) for k in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("name", ["slice", "date", "getter", "columns"])
def test_it_counts_as_a_closure_and_as_an_attribute_of_a_class(name):
    def closure(value):
        return digest(lambda: value)

    def attribute(value):
        return digest(type("Model", (), {"setting": value}))

    for part in (closure, attribute):
        assert part(SETTINGS[name](1)) == part(SETTINGS[name](1)) != part(SETTINGS[name](2))


def test_a_vocabulary_is_hashed_by_one_pickler(monkeypatch):
    words = [*map(str, range(3000)), *enumerate("abc")]
    monkeypatch.setattr(fingerprint, "digest", None)
    assert digest(set(words)) == digest({*words[1:], words[0]}) != digest(set(words[1:]))


def test_a_setting_counts_at_any_depth():
    def nested(value):
        for _ in range(40):
            value = {"inner": Slotted(value)}
        return digest(holding(value))

    assert nested(1) == nested(1) != nested(2)


def test_what_is_no_setting_does_not_count():
    def part(k):
        incidental = [uuid.uuid4(), datetime(2020, 1, k, microsecond=1), np.random.default_rng(k)]
        incidental += [np.random.RandomState(k), torch.Generator().manual_seed(k), torch.device("cpu", k)]
        incidental += [threading.Lock(), object(), ...]
        return digest(holding([*incidental, torch.relu, np.exp, {1}, Net()]))

    assert part(1) == part(2)


@pytest.mark.parametrize("make", [lambda k: [{f"a{k}": 0}], lambda k: [Private(k)], SETTINGS["fields"]])
def test_the_names_and_slots_in_examples_count(make):
    first, again, other = (digest(make(k)) for k in (1, 1, 2))
    assert first == again != other


def by_name(columns=("id", "age"), **options):
    model = make_pipeline(make_column_transformer(("passthrough", ["age"])), LogisticRegression())
    return measure_learner(model, pd.DataFrame(X, columns=columns), X[:, 0] > 0, **{"runs": 4, **options})


def by_position(columns=slice(1, 2), **options):
    model = make_pipeline(make_column_transformer(("passthrough", columns)), LogisticRegression())
    return measure_learner(model, X, X[:, 0] > 0, **{"runs": 4, **options})


def test_renamed_columns_get_their_own_study():
    assert by_name().heldout_loss.value > 0.3 > 0.1 > by_name(["age", "id"]).heldout_loss.value


def test_a_slice_of_columns_gets_its_own_study():
    assert by_position().heldout_loss.value > 0.3 > 0.1 > by_position(slice(0, 1)).heldout_loss.value
