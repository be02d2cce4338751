"""`data.Features`, and the pretrained networks that it shares with `models.Pretrained`."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from gencallbacks import SetupError
from gencallbacks.data import Features, Images
from gencallbacks.models import Pretrained
from tests.support.pretrained import NETWORK, skip_without_weights


@pytest.fixture(autouse=True)
def _images():
    rng = np.random.default_rng(0)
    for split, count in (("train", 30), ("test", 6)):
        for index in range(count):
            (folder := Path("images", split, "ab"[index % 2])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(folder / f"{index}.png")


def sets(kind, **options):
    data = kind(source="folder", root="images", image_size=8, **options)
    data.setup("fit")
    return data.train_dataloader().dataset, data.test_dataloader().dataset


@pytest.mark.parametrize(("size", "kept"), [(20, 20), (None, 27)])
def test_pixels_are_centred_on_images_that_are_neither_trained_nor_tested_on(size, kept):
    (images, test_images), (train, test) = sets(Images), sets(Features, size=size)
    pixels, labels = images.tensors[0].flatten(1), images.tensors[1]
    centre = pixels[kept:].mean(dim=0)
    torch.testing.assert_close(train.tensors, (pixels[:kept] - centre, labels[:kept]))
    torch.testing.assert_close(test.tensors[0], test_images.tensors[0].flatten(1) - centre)
    assert (train.classes, list(train._drawn)) == (["a", "b"], list(images._drawn[:kept]))


def test_a_size_that_leaves_no_image_for_the_centre_is_refused():
    with pytest.raises(SetupError, match="only 30 training images, and some must be left over"):
        sets(Features, size=30)


@pytest.mark.slow
def test_a_networks_features_are_those_of_each_image_alone():
    skip_without_weights()
    import timm

    network = timm.create_model(NETWORK, pretrained=True, num_classes=0).eval()
    with torch.no_grad():
        images = torch.nn.functional.interpolate(sets(Images)[0].tensors[0], 32, mode="bilinear")
        alone = torch.cat([network(image[None]) for image in images])
    found = sets(Features, network=NETWORK, side=32, size=20)[0].tensors[0]
    torch.testing.assert_close(found, alone[:20] - alone[20:].mean(dim=0), atol=1e-3, rtol=1e-3)


def test_without_timm_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(SetupError, match=r"\[timm\]"):
        Pretrained()


@pytest.mark.slow
def test_a_network_that_timm_does_not_have_is_named():
    pytest.importorskip("timm")
    with pytest.raises(SetupError, match="cannot load the `network` 'resnet_18'"):
        Pretrained(network="resnet_18")
