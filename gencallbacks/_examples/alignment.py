"""Finds batches in which each score belongs to its example, though a `collate_fn` may reorder them."""

from collections.abc import Callable, Sequence

import numpy as np

from gencallbacks._examples.examples import Batch, Examples, Layout, chunks
from gencallbacks._state.values import leaves

# Once so many batches of mixed shapes have shown that the step keeps the order, the others need only show that
# `collate_fn` does.
_SCORED_BATCHES = 4


def aligned(examples: Examples, size: int, read: Callable[[Batch], np.ndarray], tolerance: float) -> Layout | None:
    """Batches of at most `size` whose scores, as `read` gives them, come in their rows' order. None if any will do.

    A batch is trusted if its scores rotate when its examples do. The rest is tried again in batches of one shape, which
    sorting by length leaves alone, and what still fails is scored example by example.
    """
    if examples.is_stacked or examples.layout is not None:
        return examples.layout
    layout: list[Sequence[int]] = []
    distinct: list[float] = []
    kept: list[bool] = []
    mixed: list[bool] = []

    def keeps_order(batch: Batch, rotated: Batch) -> bool:
        is_trusted = sum(mixed) >= _SCORED_BATCHES and all(kept) and np.mean(distinct) > 0.5
        if is_trusted and _is_rotation(batch, rotated):
            return True
        scores = read(batch)
        distinct.append(1 - close(scores, np.roll(scores, 1), tolerance).mean())
        kept.append(bool(close(np.roll(scores, 1), read(rotated), tolerance).all()))
        mixed.append(len(examples.by_shape(batch.rows or ())) > 1)
        return kept[-1]

    def unordered(batches: Layout) -> list[int]:
        """Add the batches that keep their order to the layout, and return the rows of the others."""
        left: list[int] = []
        for rows in batches:
            # Rotating two examples is the same as reversing them.
            if len(rows) > 2 and keeps_order(next(examples.batches([rows])), examples.batch([rows[-1], *rows[:-1]])):
                layout.append(rows)
                continue
            left += rows
        return left

    left = unordered(chunks(examples.batching_order(), size))
    left = unordered([batch for alike in examples.by_shape(left) for batch in chunks(alike, size)])
    # An example comes twice, since `.squeeze()` breaks a batch of one.
    layout += [[row, row] for row in left]
    # A model that gives most examples one score passes in any order, so the next one must be tested again.
    if not distinct or np.mean(distinct) > 0.5:
        examples.layout = layout
    return layout


def _is_rotation(batch: Batch, rotated: Batch) -> bool:
    """Whether each of the batch's arrays has a row for each example, and those have rotated."""
    pairs = list(zip(leaves(batch.data), leaves(rotated.data), strict=False))
    return bool(pairs) and all(
        first.shape[:1] == (batch.size,) and np.array_equal(np.roll(first, 1, axis=0), second)
        for first, second in pairs
    )


def close(first: np.ndarray, second: np.ndarray, tolerance: float) -> np.ndarray:
    """Which scores are equal, up to a share of the largest."""
    scale = float(np.max(np.abs(first), initial=0, where=np.isfinite(first)))
    return np.isclose(first, second, rtol=tolerance, atol=tolerance * scale + 1e-6, equal_nan=True)
