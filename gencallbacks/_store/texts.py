"""Many short texts as one array, since a file's header is too small for them."""

import json
import zlib
from collections.abc import Sequence

import numpy as np


def packed(texts: Sequence[str]) -> np.ndarray:
    """The texts as compressed bytes.

    >>> unpacked(packed(["a/1.png", "", "Zo\\xeb\\n"]))
    ['a/1.png', '', 'Zo\\xeb\\n']
    """
    return np.frombuffer(zlib.compress(json.dumps(list(texts)).encode()), dtype=np.uint8)


def unpacked(array: np.ndarray) -> list[str]:
    return json.loads(zlib.decompress(array.tobytes()))
