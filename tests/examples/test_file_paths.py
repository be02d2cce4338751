from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset
from torchvision.datasets import ImageFolder

from gencallbacks._examples.file_paths import file_paths


@pytest.fixture
def folder():
    """Six images, whose brightness is the number in their name."""
    for number in range(6):
        Path(f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), number).save(f"images/{number % 2}/{number}.png")
    return ImageFolder("images")


class Wrapper(Dataset):
    def __init__(self, subset, step=1):
        self.subset, self.step = subset, step

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        return self.subset[range(len(self))[:: self.step][index]]


class Listed(Dataset):
    def __init__(self, files):
        self.captions, self.files = ["a cat"] * len(files), files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return Image.open(self.files[index]).convert("RGB"), 0


def paths_of(dataset):
    indices = np.arange(len(dataset))[::-1]
    return file_paths(dataset, indices, np.array([dataset[int(index)][1] for index in indices]))[::-1]


@pytest.mark.parametrize(
    "build",
    [
        lambda folder: folder,
        lambda folder: Subset(Subset(folder, [5, 0, 3, 1]), [2, 0]),
        lambda folder: Subset(ConcatDataset([Subset(folder, [4, 1]), folder]), [7, 0, 2, 1]),
        lambda folder: Wrapper(Subset(folder, [5, 0, 3])),
        lambda folder: Listed(sorted(Path("images").rglob("*.png"), reverse=True)),
        lambda folder: Listed(np.array([path for path, _ in folder.samples])),
    ],
    ids=["folder", "subsets", "concatenated", "wrapped", "list", "array"],
)
def test_each_path_is_that_of_the_file_which_the_example_is_read_from(folder, build):
    dataset = build(folder)
    numbers = [dataset[index][0].getpixel((0, 0))[0] for index in range(len(dataset))]
    assert paths_of(dataset) == [str(Path(f"images/{number % 2}/{number}.png").absolute()) for number in numbers]


def test_a_wrapper_that_reorders_its_examples_gives_no_paths(folder):
    assert paths_of(Wrapper(folder, step=-1)) == [""] * 6


def test_texts_are_no_paths_and_only_a_part_with_files_has_any(folder):
    texts = Wrapper([("a review", 0), ("word " * 2000, 1), ("a\0b", 1)])
    assert [bool(path) for path in paths_of(ConcatDataset([texts, folder]))] == [False] * 3 + [True] * 6


def test_a_list_whose_classes_contradict_the_labels_gives_no_paths(folder):
    class Backwards(ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(-1 - index)

    assert paths_of(Backwards("images")) == [""] * 6
    assert paths_of(ImageFolder("images", target_transform=lambda label: 1 - label)) == paths_of(folder)
