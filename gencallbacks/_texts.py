"""Many short texts as one array, since a file's header is too small for them."""

import json
import zlib
from collections.abc import Mapping, Sequence

import numpy as np


def packed(texts: Sequence[str]) -> np.ndarray:
    """The texts as compressed bytes.

    >>> unpacked(packed(["a/1.png", "", "Zo\\xeb\\n"]))
    ['a/1.png', '', 'Zo\\xeb\\n']
    """
    return np.frombuffer(zlib.compress(json.dumps(list(texts)).encode()), dtype=np.uint8)


def unpacked(array: np.ndarray) -> list[str]:
    return json.loads(zlib.decompress(array.tobytes()))


def numbered(texts: Mapping[int, str]) -> dict[str, np.ndarray]:
    """Texts by number, as two arrays. None gives none.

    >>> by_number(numbered({7: "seven"})), numbered({})
    ({7: 'seven'}, {})
    """
    return {"numbers": np.array(list(texts)), "texts": packed(list(texts.values()))} if texts else {}


def by_number(arrays: Mapping[str, np.ndarray]) -> dict[int, str]:
    return dict(zip(arrays["numbers"].tolist(), unpacked(arrays["texts"]), strict=True)) if arrays else {}
