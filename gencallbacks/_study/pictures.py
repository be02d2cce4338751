"""Keeps small copies of the inputs that a report will show, since the analysis never sees the data."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from gencallbacks._analyse.analysis import rows_to_picture
from gencallbacks._record.examples import Examples
from gencallbacks._store.arrays import Arrays
from gencallbacks._store.records import Pictures
from gencallbacks._store.store import Store
from gencallbacks._train.values import leaves

_SMALLEST, _LARGEST = 8, 96


def store_pictures(store: Store, fetch: Callable[[list[int]], Arrays]) -> None:
    """Store the pictures, if the inputs are images. `fetch(rows)` gives the pictures of these rows of the pool."""
    if fetch([0]) and (rows := rows_to_picture(store)):
        store.write_pictures(Pictures(fetch(rows)))


def pictures_of(pool: Examples, rows: list[int]) -> Arrays:
    """The pictures of those rows of the pool that have one."""
    return {str(row): pixels for row in rows if (pixels := _picture(pool, row)) is not None}


def _picture(pool: Examples, row: int) -> np.ndarray | None:
    """The example's first array that is shaped like an image, stretched to the full range of brightness."""
    for leaf in leaves(pool.item(row)):
        image = leaf[None] if leaf.ndim == 2 and leaf.shape[0] == leaf.shape[1] else leaf
        image = np.moveaxis(image, 0, -1) if image.ndim == 3 and len(image) in (1, 3) else image
        shaped = image.ndim == 3 and image.shape[-1] in (1, 3) and min(image.shape[:2]) >= _SMALLEST
        if shaped and (image.dtype.kind == "f" or image.dtype == np.uint8) and np.isfinite(image).all():
            values = image.astype(np.float64) - image.min()
            pixels = np.rint(255 * values / (values.max() or 1)).astype(np.uint8)
            small = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
            small.thumbnail((_LARGEST, _LARGEST))
            return np.atleast_3d(np.asarray(small))
    return None
