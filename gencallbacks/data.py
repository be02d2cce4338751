"""The datamodules that the shipped configs name."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks._builtin.pretrained import features_of, pretrained_network
from gencallbacks._errors import SetupError
from gencallbacks._validation import as_utf8, is_number, local_path, number_between, whole_number, whole_numbers

__all__ = ["Features", "Images", "ThresholdData"]

# Fixed, so that no statistic of a held-out example reaches a run.
_MEAN_AND_STD = {"mnist": (0.1307, 0.3081), "cifar10": (0.5, 0.25), "cifar100": (0.5, 0.25), "folder": (0.5, 0.25)}
_MOST_SEED = 2**32 - 1
_CENTRE_IMAGES = 500


class _Labelled(Protocol):
    """One of torchvision's datasets of images. Only one that is read from folders has `samples`."""

    classes: list[str]
    targets: Sequence[int]
    samples: list[tuple[str, int]]

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[object, int]: ...


class Images(pl.LightningDataModule):
    """Labelled images, standardised and held in memory.

    Args:
        source: One of torchvision's datasets, or "folder".
        root: Where torchvision keeps the dataset. For "folder": a folder with one subfolder per class, or with
            a `train` folder of that kind and, to hold out, a `test` or `val` folder. Hidden files are skipped.
        size: How many training images to draw at random. By default all.
        batch_size: The size of a training batch.
        image_size: For "folder": the side to which images are scaled and cropped.
        download: Whether torchvision may download a missing dataset.
        test_size: How many test images to draw at random. By default all.
        classes: Keep only these classes, numbered anew in this order.
        label_noise: The share of labels that are drawn again at random, in the test set too.
        seed: Fixes which images are drawn, and the noise.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> for colour in ("red", "blue"):
        ...     Path("pictures", colour).mkdir(parents=True)
        ...     Image.new("RGB", (40, 40), colour).save(f"pictures/{colour}/1.png")
        >>> images = Images("folder", "pictures", image_size=8)
        >>> images.setup("fit")
        >>> next(iter(images.train_dataloader()))[0].shape
        torch.Size([2, 3, 8, 8])
    """

    def __init__(
        self,
        source: Literal["mnist", "cifar10", "cifar100", "folder"] = "mnist",
        root: str = "data",
        size: int | None = None,
        batch_size: int = 64,
        image_size: int = 32,
        download: bool = True,
        *,
        test_size: int | None = None,
        classes: list[int] | None = None,
        label_noise: float = 0.0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(source, str) or source not in _MEAN_AND_STD:
            raise SetupError(f"`source` must be one of {', '.join(_MEAN_AND_STD)}, not {source!r}.")
        label_noise = number_between("label_noise", label_noise, 0, 1)
        classes = None if classes is None else list(whole_numbers("classes", classes, 0))
        self.save_hyperparameters(ignore=["root", "download"], logger=False)
        self._test_size = None if test_size is None else whole_number("test_size", test_size, 2)
        self._classes, self._noise, self._seed = classes, label_noise, whole_number("seed", seed, 0, most=_MOST_SEED)
        self._source, self._root, self._download = source, local_path("root", root), download
        self._size = None if size is None else whole_number("size", size, 2)
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._image_size = whole_number("image_size", image_size, 1)
        self._train: TensorDataset | None = None
        self._test: TensorDataset | None = None

    def setup(self, stage: str) -> None:
        if self._train is not None:
            return
        train, test = self._folders() if self._source == "folder" else (self._official(True), self._official(False))
        self._train, self._test = self._drawn_from(train, test)

    def train_dataloader(self) -> DataLoader | None:
        return None if self._train is None else DataLoader(self._train, self._batch_size, shuffle=True)

    def test_dataloader(self) -> DataLoader | None:
        return None if self._test is None else DataLoader(self._test, self._batch_size)

    def _drawn_from(self, train: _Labelled, test: _Labelled | None) -> tuple[TensorDataset, TensorDataset | None]:
        drawn = self._in_memory(train, self._size)
        if self._size is not None and self._size > len(drawn):
            raise SetupError(
                f"`size` is {self._size}, but {self._root} has only {len(drawn)} training images. Lower it."
            )
        return drawn, None if test is None else self._in_memory(test, self._test_size)

    def _official(self, train: bool) -> _Labelled:
        from torchvision import datasets

        kind = {"mnist": datasets.MNIST, "cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}[self._source]
        try:
            return kind(str(self._root), train=train, download=self._download)
        except (RuntimeError, OSError) as error:
            tried = (
                f"and the download failed ({str(error).splitlines()[0]})" if self._download else "and `download` is off"
            )
            raise SetupError(
                f"{kind.__name__} is not in {self._root}, {tried}. Set `root` to a folder that has it, or use "
                "`source: folder` for image files."
            ) from error

    def _folders(self) -> tuple[_Labelled, _Labelled | None]:
        from gencallbacks._builtin.image_folders import read_folders

        return read_folders(self._root, self._image_size)

    def _in_memory(self, dataset: _Labelled, size: int | None) -> TensorDataset:
        kept, targets = self._classes or list(range(len(dataset.classes))), np.asarray(dataset.targets)
        if len(set(kept)) < len(kept) or not set(kept) <= set(range(len(dataset.classes))):
            raise SetupError(f"`classes` must be distinct numbers from 0 to {len(dataset.classes) - 1}, not {kept}.")
        rng = np.random.RandomState(self._seed)
        indices = rng.permutation(len(dataset))
        indices = indices[np.isin(targets[indices], kept)][:size]
        labels = np.array([kept.index(target) for target in targets[indices]])
        labels = np.where(rng.random(len(labels)) < self._noise, rng.randint(len(kept), size=len(labels)), labels)
        images = [np.atleast_3d(np.asarray(dataset[index][0])) for index in indices]
        mean, std = _MEAN_AND_STD[self._source]
        pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous().float()
        drawn = TensorDataset(pixels.div_(255).sub_(mean).div_(std), torch.tensor(labels, dtype=torch.int64))
        # A report names examples by these.
        vars(drawn).update(classes=[as_utf8(dataset.classes[index]) for index in kept], _drawn=indices)
        if self._source == "folder":
            vars(drawn)["_paths"] = [dataset.samples[index][0] for index in indices]
        return drawn


class Features(Images):
    """Images as centred vectors, computed once: their pixels, or what a frozen pretrained network makes of them.

    The centre is the mean of up to 500 further training images, so it knows no example that is trained or tested on.
    Without a `size`, a tenth of the training images, and at most 500, are set aside for it.

    Args:
        network: The network's name in timm, which needs the extra `[timm]`. By default the pixels are the features.
        side: The side to which images are scaled before they enter the network.
        **images: The arguments of `Images`.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> for colour in ("red", "blue"):
        ...     Path("pictures", colour).mkdir(parents=True)
        ...     Image.new("RGB", (40, 40), colour).save(f"pictures/{colour}/1.png")
        >>> features = Features(source="folder", root="pictures", image_size=8)
        >>> features.setup("fit")
        >>> next(iter(features.train_dataloader()))[0].shape  # the other image gives the centre
        torch.Size([1, 192])
    """

    def __init__(self, *, network: str | None = None, side: int = 64, **images: Any) -> None:
        super().__init__(**images)
        self._network, self._side = network, whole_number("side", side, 1)

    def _drawn_from(self, train: _Labelled, test: _Labelled | None) -> tuple[TensorDataset, TensorDataset | None]:
        drawn = self._in_memory(train, None if self._size is None else self._size + _CENTRE_IMAGES)
        size = self._size or len(drawn) - min(math.ceil(len(drawn) / 10), _CENTRE_IMAGES)
        if not 0 < size < len(drawn):
            raise SetupError(
                f"`size` is {size}, but {self._root} has only {len(drawn)} training images, and some must be left "
                "over to centre the features. Lower it."
            )
        network = None if self._network is None else pretrained_network(self._network, classes=0)

        def vectors(images: torch.Tensor) -> torch.Tensor:
            return images.flatten(1) if network is None else features_of(network, images, self._side)

        centre = vectors(drawn.tensors[0][size:]).mean(dim=0)

        def centred(dataset: TensorDataset, count: int | None = None) -> TensorDataset:
            images, labels = (tensor[:count] for tensor in dataset.tensors)
            names = {key: each[:count] for key, each in vars(dataset).items() if key in ("_drawn", "_paths")}
            vars(dataset).update(tensors=(vectors(images) - centre, labels), **names)
            return dataset

        return centred(drawn, size), None if test is None else centred(self._in_memory(test, self._test_size))


class ThresholdData(pl.LightningDataModule):
    """x uniform on [0, 1] and y = 1[x >= a], for `models.Threshold`.

    Args:
        a: The true threshold.
        size: The number of training examples. The test set has 10,000.
        seed: Fixes the examples.

    Example:
        >>> x, y = next(iter(ThresholdData(a=0.5, size=20).train_dataloader()))
        >>> len(x), bool(((x >= 0.5) == y).all())
        (20, True)
    """

    def __init__(self, a: float = 0.6, size: int = 20, seed: int = 0) -> None:
        super().__init__()
        if not (is_number(a) and 0 < a < 1):
            raise SetupError(f"`a` must lie strictly between 0 and 1, not {a!r}.")
        # These are the seeds that torch takes.
        seed = whole_number("seed", seed, -(2**63), most=2**64 - 1)
        x = torch.rand(whole_number("size", size, 2) + 10_000, generator=torch.Generator().manual_seed(seed))
        self._train, self._test = (TensorDataset(part, (part >= a).long()) for part in (x[:size], x[size:]))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self._train, batch_size=1000, shuffle=True)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self._test, batch_size=1000)
