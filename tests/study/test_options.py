import inspect

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf

from gencallbacks import GeneralizationCallback, SetupError, data, models
from gencallbacks._study.fingerprint import digest
from gencallbacks._study.options import Options
from gencallbacks._study.readable_settings import scalar_values
from tests.support.training import fit, loader, measure, seeded, small

LISTS = {"checkpoints": [1, 3], "eta": [0.5, 0.25], "loss_range": [0, 2], "copy_callbacks": ["A"], "layers": ["a", "b"]}


def options(**given):
    return Options.of({"runs": 4, "n": None, "twins": 0, "repeats": 0, "seed": 0, **given})


@pytest.mark.parametrize("container", [OmegaConf.create, np.array, pd.Series])
def test_lists_of_other_libraries_become_the_plain_ones(container):
    assert repr(options(**{name: container(value) for name, value in LISTS.items()})) == repr(options(**LISTS))


def test_single_values_of_numpy_and_torch_are_taken():
    found = options(eta=torch.tensor(0.5), strict=np.True_, checkpoints=np.array(2), copy_callbacks=None)
    assert repr(found) == repr(options(eta=0.5, strict=True, checkpoints=2))


def test_loaders_that_hydra_has_instantiated_are_several_loaders():
    loaders = [loader(), loader()]
    assert options(test_loader=OmegaConf.create(loaders, flags={"allow_objects": True})).test_loader == loaders


def test_a_study_from_a_hydra_config_is_the_study_from_plain_values():
    def study(config):
        torch.manual_seed(0)
        return measure(models.MLP(**config["model"]), engine="lightning", trainer={"namespace": pl}, **config["study"])

    config = {
        "model": {"inputs": 8, "widths": [6, 5], "classes": 3},
        "study": {"checkpoints": [1], "eta": [0.5, 0.9], "layers": {"body": ["net.1", "net.3"], "head": "net.5"}},
    }
    first = study(config)
    report, second = first.report, study(OmegaConf.create(config))
    assert second.out == first.out
    assert second.report.settings == report.settings
    assert report.settings["model.widths"] == "[6, 5]"


@pytest.mark.parametrize("kind", [models.MLP, models.CNN])
def test_a_model_has_one_fingerprint_whatever_its_numbers_come_in(kind):
    given = kind(widths=np.array([4, 2]), classes=np.int64(3), lr=np.float64(0.1))
    assert digest(given) == digest(kind(widths=[4, 2], classes=3, lr=0.1))


def test_hyperparameters_are_readable_whatever_they_come_in():
    given = {"a": OmegaConf.create([1, 2]), "b": np.arange(2), "c": np.float32(0.5), "d": OmegaConf.create(["???"])}
    assert scalar_values(given) == {"a": "[1, 2]", "b": "[0, 1]", "c": 0.5}


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (GeneralizationCallback, "copy_callbacks", 3),
        (GeneralizationCallback, "copy_callbacks", GeneralizationCallback),
        (GeneralizationCallback, "checkpoints", np.array([0.5])),
        (GeneralizationCallback, "eta", {0.5: 1}),
        (GeneralizationCallback, "loss_range", (0, 10**400)),
        (GeneralizationCallback, "twins", 10**12),
        (models.MLP, "widths", 8),
        (models.MLP, "widths", [8, 0]),
        (models.MLP, "dropout", 2),
        (models.CNN, "weight_decay", float("nan")),
        (models.BatchNormCNN, "lr", None),
        (data.Images, "label_noise", None),
        (data.Images, "classes", "01"),
        (data.ThresholdData, "a", None),
        (data.ThresholdData, "seed", 2**64),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_cannot_work_is_refused_by_its_name(kind, name, value):
    with pytest.raises(SetupError, match=f"`{name}"):
        kind(**{name: value})


def test_each_argument_is_an_attribute_that_is_read_when_the_fit_starts():
    callback = small(twins=0)
    arguments = inspect.signature(GeneralizationCallback).parameters
    assert all(hasattr(callback, name) for name in arguments)
    assert (callback.runs, callback.max_time) == (4, "1h")
    callback.runs = 5
    fit(seeded(), [callback])
    assert callback.report.runs == 5
    callback.runs = 1
    with pytest.raises(ValueError, match="`runs` must be"):
        fit(seeded(), [callback])
