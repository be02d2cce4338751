"""Reads folders of images as people keep them: with hidden clutter, any usual names for the splits, and any mode."""

import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torchvision import datasets, transforms
from torchvision.datasets.folder import is_image_file

from gencallbacks._errors import SetupError, first_line, warn

# What operating systems and file servers leave in folders, besides names that begin with a dot.
_CLUTTER = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"})
_SPLIT = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)|(?P<validation>val|valid|validation|dev|eval))"
    r"(?:[ _-]?(?:set|data|images))?",
    re.IGNORECASE,
)
_GREY = (128, 128, 128, 255)


class ClassFolders(datasets.ImageFolder):
    """The visible images in a folder's subfolders, each as an array [side, side, 3] of values from 0 to 255."""

    def __init__(self, root: Path, side: int) -> None:
        def is_wanted(path: str) -> bool:
            return is_image_file(path) and all(map(_is_visible, Path(path).relative_to(root).parts))

        fit = transforms.Compose([transforms.Resize(side), transforms.CenterCrop(side), _as_rgb_array])
        super().__init__(str(root.absolute()), fit, loader=_read_image, is_valid_file=is_wanted)

    def find_classes(self, directory: str) -> tuple[list[str], dict[str, int]]:
        names = _subfolders(Path(directory))
        return names, {name: index for index, name in enumerate(names)}


def read_folders(root: Path, side: int) -> tuple[ClassFolders, ClassFolders | None]:
    """The training images in `root`, and the held-out ones if it has any. Raises `SetupError` for another layout."""
    try:
        train, heldout = _splits(root.absolute())
        return ClassFolders(train, side), None if heldout is None else ClassFolders(heldout, side)
    except OSError as error:
        raise SetupError(
            f"`root` must hold one subfolder of images per class, or `train` with those, and {root} does not: {error}"
        ) from error


def _splits(root: Path) -> tuple[Path, Path | None]:
    """The folder that has the training classes, and the one that has the held-out classes."""
    # Of several names for one split the plainest comes first: `train`, then `Train`, then `training`.
    names = sorted(_subfolders(root), key=lambda name: (len(name), not name.islower()))
    splits = {match.string: match.lastgroup for match in map(_SPLIT.fullmatch, names) if match}
    # A `train` without subfolders can be a class, beside `bus` and `car`.
    train = next((name for name, split in splits.items() if split == "train" and _subfolders(root / name)), None)
    if train is None:
        _check_classes(root, names, list(splits))
        return root, None
    classes = _subfolders(root / train)
    for name in [name for wanted in ("test", "validation") for name, split in splits.items() if split == wanted]:
        found = _subfolders(root / name)
        if found == classes:
            return root / train, root / name
        if found and splits[name] == "test":
            odd = min(set(found) ^ set(classes))
            raise SetupError(f"`{train}` and `{name}` in {root} must have the same classes, but only one has {odd!r}.")
        warn(f"{root / name} is not used, since it does not have one subfolder for each class in `{train}`.")
    return root / train, None


def _check_classes(root: Path, names: list[str], splits: list[str]) -> None:
    """Refuse subfolders that are splits by their names, and warn of those that look like splits by their content."""
    if not names:
        raise FileNotFoundError("it has no subfolder.")
    if len(splits) > 1 or splits == names:
        raise SetupError(
            f"{root} has the splits {', '.join(splits)}, but no training folder with one subfolder of images per "
            "class. Sort the training images into `train/<class>/`, or set `root` to the folder that has the classes."
        )
    first, *others = (_subfolders(root / name) for name in names)
    if len(first) > 1 and all(other == first for other in others):
        warn(
            f"The classes in {root} are taken to be {', '.join(names[:5])}, though each has the subfolders "
            f"{', '.join(first[:5])}. If they are splits, name them `train` and `test`, or set `root` to one of them."
        )


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def _subfolders(folder: Path) -> list[str]:
    return sorted(each.name for each in folder.iterdir() if _is_visible(each.name) and each.is_dir())


def _read_image(path: str) -> Image.Image:
    """An image file, upright. It is RGB, or floating-point grey from 0 to 255 if it has more than 8 bits."""
    try:
        with Image.open(path) as stored:
            upright = ImageOps.exif_transpose(stored) or stored
            return _scaled_grey(upright, stored.format) if upright.mode[0] in "IF" else _rgb(upright)
    # Pillow's decoders raise many kinds of error, SyntaxError among them.
    except Exception as error:
        raise SetupError(f"The image {path} cannot be read ({first_line(error)}). Remove or replace it.") from error


def _rgb(image: Image.Image) -> Image.Image:
    """The colours without their transparency, as in torchvision, unless the picture is in the transparency alone."""
    rgba = image.convert("RGBA")
    *colours, opacity = (low != high for low, high in rgba.getextrema())  # type: ignore[misc]
    if opacity and not any(colours):
        rgba = Image.alpha_composite(Image.new("RGBA", rgba.size, _GREY), rgba)
    return rgba.convert("RGB")


def _scaled_grey(image: Image.Image, file_format: str | None) -> Image.Image:
    """A 16-bit, 32-bit or floating-point image on the scale of an 8-bit one. `convert` would cut it off at 255."""
    # A 32-bit TIFF does not say which value is white. Other formats in mode "I" have 16 bits.
    whites = (1, 255) if image.mode == "F" else (255, 65535) if (image.mode, file_format) == ("I", "TIFF") else (65535,)
    values = np.asarray(image, dtype=np.float64)
    white = next((white for white in whites if values.min() >= 0 and values.max() <= white), None)
    if white is None:
        raise SetupError(f"its values run from {values.min():g} to {values.max():g}, not within 0 to {whites[-1]}")
    return image.convert("RGB") if white == 255 else Image.fromarray((values * 255 / white).astype(np.float32))


def _as_rgb_array(image: Image.Image) -> np.ndarray:
    return np.broadcast_to(np.atleast_3d(np.asarray(image)), (image.height, image.width, 3))
