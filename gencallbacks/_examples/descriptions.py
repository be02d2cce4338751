"""The pictures and texts that stand for examples in a report, from the user's `describe` or from the inputs."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from PIL import Image

from gencallbacks._errors import SetupError, describe, log
from gencallbacks._examples.examples import Examples
from gencallbacks._state.values import leaves
from gencallbacks._store.arrays import Arrays
from gencallbacks._store.records import Pictures
from gencallbacks._texts import numbered
from gencallbacks._user_functions import call_with

Describe = Callable[..., object] | None
_SMALLEST, _LARGEST = 8, 96
_LONGEST_TEXT = 500


def check_descriptions(examples: Examples, function: Describe) -> bool:
    """Whether the examples have pictures or texts. Raises `SetupError` if the user's function gives neither."""
    try:
        return _description(examples, 0, function) is not None
    except Exception as error:
        raise SetupError(f"`describe` cannot be used: {describe(error)}") from error


def descriptions_of(pool: Examples, function: Describe, shown: Sequence[int], listed: Sequence[int] = ()) -> Pictures:
    """The descriptions of the rows that the page shows. If those are texts, the `listed` rows get theirs too."""
    found = _descriptions(pool, shown, function)
    if any(isinstance(each, str) for each in found.values()):
        found.update(_descriptions(pool, set(listed) - set(shown), function))
    images = {str(row): each for row, each in found.items() if isinstance(each, np.ndarray)}
    return Pictures(images, numbered({row: each for row, each in found.items() if isinstance(each, str)}))


def texts_by_index(examples: Examples, function: Describe, indices: np.ndarray) -> Arrays:
    """The user's texts for the examples with these indices. Empty if their function gives pictures."""
    rows = np.flatnonzero(np.isin(examples.indices, indices)).tolist()
    if function is None or not any(
        isinstance(each, str) for each in _descriptions(examples, rows[:1], function).values()
    ):
        return {}
    found = _descriptions(examples, rows, function)
    return numbered({int(examples.indices[row]): each for row, each in found.items() if isinstance(each, str)})


def _descriptions(examples: Examples, rows: Iterable[int], function: Describe) -> dict[int, str | np.ndarray | None]:
    """As many as can be made before one fails."""
    found = {}
    try:
        for row in rows:
            found[row] = _description(examples, row, function)
    except Exception:
        log.warning("An example cannot be described.", exc_info=True)
    return found


def _description(examples: Examples, row: int, function: Describe) -> str | np.ndarray | None:
    if function is None:
        return _picture(examples.item(row), _SMALLEST)
    given = examples.passed_to(lambda example, index: call_with(function, example, index), row)
    if isinstance(given, str):
        return given if len(given) <= _LONGEST_TEXT else f"{given[:_LONGEST_TEXT]}..."
    picture = _thumbnail(given.convert("RGB")) if isinstance(given, Image.Image) else _picture(given, 1, square=False)
    if picture is None:
        raise SetupError(f"it must return a text, a PIL image or an image as an array, not {type(given).__name__}.")
    return picture


def _picture(example: object, smallest: int, square: bool = True) -> np.ndarray | None:
    """The example's first array that is shaped like an image, stretched to the full range of brightness."""
    for leaf in leaves(example):
        image = leaf[None] if leaf.ndim == 2 and (leaf.shape[0] == leaf.shape[1] or not square) else leaf
        image = np.moveaxis(image, 0, -1) if image.ndim == 3 and len(image) in (1, 3) else image
        shaped = image.ndim == 3 and image.shape[-1] in (1, 3) and min(image.shape[:2]) >= smallest
        if shaped and (image.dtype.kind == "f" or image.dtype == np.uint8) and np.isfinite(image).all():
            values = image.astype(np.float64) - image.min()
            pixels = np.rint(255 * values / (values.max() or 1)).astype(np.uint8)
            return _thumbnail(Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels))
    return None


def _thumbnail(image: Image.Image) -> np.ndarray:
    image.thumbnail((_LARGEST, _LARGEST))
    return np.atleast_3d(np.asarray(image))
