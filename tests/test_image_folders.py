import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

from gencallbacks import GeneralizationWarning, SetupError
from gencallbacks.data import Images

pytestmark = pytest.mark.filterwarnings("error::gencallbacks.GeneralizationWarning")
RAMP = np.tile(np.arange(0, 256, 32, dtype=np.uint8), (8, 1))


def fill(folder, classes=("cat", "dog"), count=2):
    rng = np.random.default_rng(count)
    for name in classes:
        Path(folder, name).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(rng.integers(256, size=(9, 12, 3), dtype=np.uint8)).save(Path(folder, name, f"{index}.jpg"))


def read(root="images"):
    """The training set and the held-out one, or None."""
    data = Images("folder", root, image_size=8)
    data.setup("fit")
    return data.train_dataloader().dataset, getattr(data.test_dataloader(), "dataset", None)


def pixels_of(image, name, **options):
    """The image as it is trained on, [channel, 8, 8] from 0 to 255."""
    Path("images/only").mkdir(parents=True)
    image.save(f"images/only/{name}", **options)
    return (read()[0][0][0].numpy() * 0.25 + 0.5) * 255


def test_ordinary_images_give_exactly_the_tensors_of_torchvisions_reader():
    fill("images")
    colours = Image.fromarray(np.random.default_rng(0).integers(256, size=(11, 9, 4), dtype=np.uint8))
    Path("images/cat/nested").mkdir()
    for mode, kind in {"RGBA": "png", "P": "png", "LA": "PNG", "L": "pgm", "1": "bmp", "CMYK": "tif"}.items():
        colours.convert(mode).save(f"images/cat/nested/{mode}.{kind}")
    for mode in "IF":
        colours.convert("L").convert(mode).save(f"images/dog/{mode}.tif")
    theirs = datasets.ImageFolder("images", transforms.Compose([transforms.Resize(8), transforms.CenterCrop(8)]))
    order = np.random.RandomState(0).permutation(12)
    expected = torch.tensor(np.stack([theirs[index][0] for index in order])).permute(0, 3, 1, 2).float()
    x, y = read()[0].tensors
    assert torch.equal(x, (expected / 255 - 0.5) / 0.25)
    assert y.tolist() == [theirs.targets[index] for index in order]


def test_hidden_clutter_changes_nothing_even_in_a_hidden_root():
    fill(".cache/images/train")
    clean = read(".cache/images")[0]
    for folder in (".ipynb_checkpoints", "__MACOSX", "cat/.ipynb_checkpoints", "cat/@eaDir", "../__MACOSX/train"):
        fill(f".cache/images/train/{folder}", ["cat"])
    Path(".cache/images/train/cat/._0.jpg").write_bytes(b"\0\5\26\7")
    cluttered = read(".cache/images")[0]
    assert cluttered.classes == ["cat", "dog"]
    assert all(map(torch.equal, cluttered.tensors, clean.tensors))


@pytest.mark.parametrize(
    "splits",
    [
        ("train", "val"),
        ("train", "Validation"),
        ("Train", "Test"),
        ("training", "testing", "val"),
        ("training_set", "test_set"),
        ("train", "test", "valid", "training"),
    ],
    ids="-".join,
)
def test_splits_are_known_by_their_usual_names_and_a_test_set_comes_first(splits):
    for count, split in enumerate(splits, 1):
        fill(f"images/{split}", count=count)
    train, heldout = read()
    assert (train.classes, len(train), len(heldout)) == (["cat", "dog"], 2, 4)


@pytest.mark.parametrize("classes", [["bus", "train"], ["invalid", "valid"]])
def test_a_class_may_have_the_name_of_a_split(classes):
    fill("images", classes)
    assert read()[0].classes == classes


def test_an_unlabelled_test_folder_gives_way_to_the_validation_set():
    fill("images/train")
    fill("images/val", count=3)
    fill("images", ["test"])
    with pytest.warns(GeneralizationWarning, match="test is not used"):
        assert len(read()[1]) == 6


def test_a_validation_set_with_other_classes_is_never_scored_under_the_wrong_labels():
    fill("images/train")
    fill("images/val", ["dog"])
    with pytest.warns(GeneralizationWarning, match="val is not used"):
        assert read()[1] is None


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train", "test"], "no training folder"),
        (["val/cat", "val/dog"], "no training folder"),
        (["Train/cat", "Train/dog", "Test/cat"], "only one has 'dog'"),
        ([".hidden"], "no subfolder"),
    ],
)
def test_a_layout_without_classes_to_learn_is_refused(folders, message):
    fill("images", folders)
    with pytest.raises(SetupError, match=message):
        read()


def test_splits_with_unknown_names_are_pointed_out():
    fill("images/apprentissage")
    fill("images/essai")
    with pytest.warns(GeneralizationWarning, match="each has the subfolders cat, dog"):
        read()


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.tif"])
def test_a_photo_is_turned_upright(name):
    (exif := Image.Exif())[274] = 6
    sideways = Image.fromarray(RAMP).transpose(Image.Transpose.ROTATE_90)
    assert np.abs(pixels_of(sideways, name, exif=exif) - RAMP).max() < 8


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (RAMP.astype(np.uint16) * 257, "16.png"),
        (RAMP.astype(np.uint16) * 257, "16.tif"),
        ((RAMP.astype(np.uint16) * 257).astype(">u2"), "big-endian.tif"),
        (RAMP.astype(np.int32) * 257, "32.tif"),
        (RAMP.astype(np.int32) * 257, "16.pgm"),
        (RAMP.astype(np.float32) / 255, "float.tif"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_deep_images_are_scaled_and_not_cut_off(values, name):
    assert np.abs(pixels_of(Image.fromarray(values), name) - RAMP).max() < 1e-3


def test_a_dark_16_bit_image_keeps_its_detail():
    assert np.abs(pixels_of(Image.fromarray(RAMP.astype(np.uint16)), "dark.png") * 257 - RAMP).max() < 0.1


def test_a_lab_image_is_converted_to_its_colours():
    assert np.abs(pixels_of(Image.fromarray(RAMP).convert("RGB").convert("LAB"), "lab.tif") - RAMP).max() < 3


def test_a_black_drawing_on_a_transparent_ground_stays_visible():
    drawing = Image.new("RGBA", (8, 8))
    drawing.putalpha(Image.fromarray(RAMP))
    assert np.abs(pixels_of(drawing, "glyph.png") - 128 * (1 - RAMP / 255)).max() < 1


def test_values_without_a_known_white_are_refused_by_name():
    with pytest.raises(SetupError, match=r"scan\.tif .*from -1000 to -776"):
        pixels_of(Image.fromarray(RAMP.astype(np.float32) - 1000), "scan.tif")


@pytest.mark.parametrize("size", [0, 30, 650])
def test_a_broken_file_is_named(size):
    fill("images")
    os.truncate("images/dog/1.jpg", size)
    with pytest.raises(SetupError, match=r"The image \S*dog.1\.jpg cannot be read"):
        read()
