"""Turns a user's loader into `Examples`, without its augmentation and without the randomness of its `collate_fn`."""

import copy
from collections.abc import Mapping, ValuesView
from dataclasses import replace

import numpy as np
import torch
from torch.utils.data import default_collate

from gencallbacks._errors import SetupError, log
from gencallbacks._examples.examples import Examples
from gencallbacks._examples.heldout_transforms import ALL_SETTINGS, FLAGS, WithHeldoutTransforms
from gencallbacks._groups import joined, repeated_rows, repeats_note
from gencallbacks._loaders.fetching import ParallelFetcher
from gencallbacks._loaders.spec import Indexed, LoaderSpec, fetch, is_indexed, sources, subset_of, unwrap_subsets
from gencallbacks._state.memory import failure_ignored
from gencallbacks._state.values import digest, labels_in, leaves, shapes

_SMALL_BATCH_BYTES = 2**22
_CHECKED = 32
HASHED = 4096
# The share of other examples that must be less like an example than its own augmented draws are. By chance it is half.
_LIKENESS = 0.7


def as_loaded(spec: LoaderSpec) -> Examples:
    """The examples that a loader can draw, as it draws them."""
    # Scoring keeps no graph, so it can afford larger batches than training.
    batch_size = max(spec.batch_size, min(4 * spec.batch_size, 512))
    examples = Examples(spec.dataset, spec.indices, spec.options["collate_fn"], batch_size, spec.batch_size)
    examples = _as_fetched(replace(examples, fetcher=_fetcher(spec.dataset, spec), among=spec.among))
    # With small inputs, and a training batch that is large already, each call's overhead is what takes the time.
    small = 1024 * sum(leaf.nbytes for leaf in leaves(examples.item(0))) <= _SMALL_BATCH_BYTES
    if spec.batch_size >= 64 and small and examples.collate is default_collate:
        return replace(examples, batch_size=max(batch_size, 1024))
    return examples


def examples_of(
    spec: LoaderSpec, unaugmented: Indexed | None = None, heldout: Indexed | None = None
) -> tuple[Examples, list[str]]:
    """The examples that a loader can draw, ready for scoring, and notes for the report.

    They come from `unaugmented` if it is given. Else random ones get the transforms of the `heldout` dataset, if that
    can be done. Raises `SetupError` if they cannot be made the same on each fetch.
    """
    fetcher = None if unaugmented is None else _fetcher(unaugmented, spec)
    examples, notes = as_loaded(spec), []
    if unaugmented is not None:
        examples = replace(_unaugmented(examples, unaugmented), fetcher=fetcher)
    elif heldout is not None and examples.is_random():
        examples = _as_heldout(examples, spec, heldout) or examples
    if spec.among is not None:
        notes.append(f"You train on several loaders. The figures are about the examples of {spec.among.name}.")
    if examples.is_random():
        if unaugmented is not None:
            raise SetupError("`unaugmented_dataset` gives other values on each fetch. Take its random transforms out.")
        if examples.is_random(other_draw=0):
            raise SetupError(
                "The dataset gives other values on each fetch, from randomness that cannot be seeded. "
                "Pass `unaugmented_dataset`: the same examples without random transforms."
            )
        notes.append(
            "The data is augmented, and no held-out data shows its plain form. So the losses are those on augmented "
            "examples, one fixed draw of each. Pass `unaugmented_dataset` to score the plain ones."
        )
    if examples.is_stacked or not _collates_at_random(examples):
        return examples, notes
    if _default_collate_will_do(examples):
        notes.append("Your `collate_fn` is random, so examples are scored with the default one.")
        return replace(examples, collate=default_collate), notes
    notes.append(
        "Your `collate_fn` is random, as one that masks tokens is, so each example is scored on one fixed draw."
    )
    return replace(examples, collated_alone=True), notes


def is_as_loaded(examples: Examples, spec: LoaderSpec) -> bool:
    """Whether these examples of a loader are just what it gives a training, or else random in the same way."""
    return (
        examples.dataset is spec.dataset
        and examples.collate is spec.options["collate_fn"]
        and (examples.collated_alone or not examples.is_random())
    )


def sample_digests(pool: Examples) -> list[str]:
    """The digests of the first examples of a pool, for its fingerprint."""
    return [digest([pool.item(row)]) for row in range(min(len(pool), HASHED))]


def with_repeats_together(examples: Examples, given: np.ndarray | None) -> tuple[np.ndarray | None, list[str]]:
    """The user's groups, or else groups of equal examples, with a note. An example that is listed twice is in one."""
    listed = np.unique(sources(*_underneath(examples)), return_inverse=True)[1]
    is_listed_twice = listed.max(initial=0) + 1 < len(listed)
    if given is not None:
        return joined(given, listed) if is_listed_twice else given, []
    equal = repeated_rows(len(examples), lambda rows: [digest([examples.item(row)]) for row in rows])
    if equal is None and not is_listed_twice:
        return None, []
    found = listed if equal is None else joined(equal, listed)
    return found, [repeats_note(found)]


def _underneath(examples: Examples) -> tuple[Indexed, np.ndarray]:
    """Their dataset and indices. For borrowed transforms that is the training set itself."""
    dataset, indices = unwrap_subsets(examples.dataset, examples.indices)
    return dataset.original if isinstance(dataset, WithHeldoutTransforms) else dataset, indices


def overlap(train: Examples, heldout: Examples) -> bool:
    """Whether some held-out examples are training examples: they are listed in both, or nearly all are equal to one."""
    if np.isin(sources(*_underneath(heldout)), sources(*_underneath(train))).any():
        return True
    if len(train) > HASHED:
        return False
    theirs = {digest([heldout.item(row)]) for row in range(min(len(heldout), _CHECKED))}
    return len(theirs) >= _CHECKED / 2 and theirs <= set(sample_digests(train))


def _as_heldout(augmented: Examples, spec: LoaderSpec, heldout: Indexed) -> Examples | None:
    """The same examples, prepared as the held-out ones are. None if no way to do that holds on the data."""
    everything = np.arange(len(augmented.dataset))
    dataset, places = unwrap_subsets(augmented.dataset, everything)
    if dataset is unwrap_subsets(heldout, everything[:0])[0] or not len(heldout):
        return None
    theirs = replace(augmented, dataset=heldout, indices=np.arange(len(heldout)), fetcher=None)
    stays_random = theirs.is_random()
    # That no randomness is left can be seen. That it is the same on both sides follows only from equal settings.
    for switches in [ALL_SETTINGS] if stays_random else [(), FLAGS, ALL_SETTINGS]:
        borrowed = WithHeldoutTransforms(dataset, heldout, switches)
        in_order = borrowed if dataset is augmented.dataset else subset_of(borrowed, places)
        with failure_ignored():
            found = replace(augmented, dataset=in_order, fetcher=_fetcher(in_order, spec))
            has_form = [len(shape) for shape, _ in shapes(found.item(0))] == [len(s) for s, _ in shapes(theirs.item(0))]
            if (
                len(borrowed) == len(dataset)
                and has_form
                and found.is_random() == stays_random
                and _are_the_same(found, augmented)
            ):
                return found
    return None


def _are_the_same(plain: Examples, augmented: Examples) -> bool:
    """Whether each example has the label of its augmented draws. Without labels it must resemble them most."""
    rows = np.unique(np.linspace(0, len(plain) - 1, _CHECKED).astype(int))
    first, second = ([labels_in(augmented.item(row, draw)) for row in rows] for draw in (0, 1))
    if first == second and len(set(map(str, first))) > 1:
        return first == [labels_in(plain.item(row)) for row in rows]
    ours = np.array([_outline(plain.item(row)) for row in rows])
    theirs = np.array([np.mean([_outline(augmented.item(row, draw)) for draw in range(4)], axis=0) for row in rows])
    likeness = (ours - ours.mean(axis=0)) @ (theirs - theirs.mean(axis=0)).T
    return bool(np.mean(np.diag(likeness)[:, None] >= likeness) > _LIKENESS)


def _outline(item: object) -> np.ndarray:
    """An example's largest part in a few means, which do not depend on its size."""
    values = max(leaves(item), key=np.size).astype(np.float64).ravel()
    return np.array([part.mean() for part in np.array_split(values, min(len(values), 24))])


def _fetcher(dataset: object, spec: LoaderSpec) -> ParallelFetcher:
    """Without `worker_init_fn`, since an example must be the same as when it is read in this process."""
    return ParallelFetcher(dataset, {name: value for name, value in spec.options.items() if name != "worker_init_fn"})


def _as_fetched(examples: Examples) -> Examples:
    """The examples, collated one by one if the dataset's `__getitems__` gives something else than a list of them."""
    dataset = unwrap_subsets(examples.dataset, examples.indices)[0]
    if not hasattr(dataset, "__getitems__"):
        return examples
    index = int(examples.indices[0])
    examples.randomness.seed(index)
    fetched = fetch(examples.dataset, [index])
    try:
        listed = [examples.item(0)]
    except NotImplementedError:
        log.debug("%s has only `__getitems__`.", type(dataset).__name__)
        listed = []
    same = isinstance(fetched, list) and shapes(fetched) == shapes(listed) and digest([fetched]) == digest([listed])
    return replace(examples, collated_alone=not same)


def _collates_at_random(examples: Examples) -> bool:
    """Whether the collate function gives other batches under other seeds, as mixup does."""
    items = [examples.item(row) for row in range(8)]
    digests = set()
    for seed in range(8):
        examples.randomness.seed(seed)
        digests.add(digest([examples.collate(_copies(items))]))
    return len(digests) > 1


def _default_collate_will_do(examples: Examples) -> bool:
    """Whether the examples are whole without their collate function: it only perturbs them, and makes no labels."""
    items = [examples.item(row) for row in range(_CHECKED)]
    theirs = examples.collate(_copies(items))
    try:
        plain = default_collate(items)
    except (RuntimeError, TypeError):
        return False
    if any(leaf.dtype.kind == "U" for leaf in leaves(plain)) > any(leaf.dtype.kind == "U" for leaf in leaves(theirs)):
        return False
    if isinstance(theirs, Mapping):
        return isinstance(plain, Mapping) and all(key in plain and shapes(plain[key]) for key in theirs)
    return len(shapes(plain)) >= min(len(shapes(theirs)), 2)


def _copies(items: list[object]) -> list[object]:
    """A deep copy. Tensors are cloned, since `deepcopy` of a row of a `TensorDataset` copies all of the dataset."""
    groups = [item.values() if isinstance(item, dict) else item for item in items]
    parts = [part for group in groups for part in (group if isinstance(group, tuple | list | ValuesView) else [group])]
    return copy.deepcopy(items, {id(part): part.clone() for part in parts if type(part) is torch.Tensor})


def _unaugmented(augmented: Examples, plain: object) -> Examples:
    """The same examples from the dataset `plain`, checked by its length and labels to be in the same order."""
    if not is_indexed(plain):
        kind = type(plain).__name__
        raise SetupError(f"`unaugmented_dataset` must be a dataset with a length and indices, not a {kind}.")
    # After `random_split` the user can only know the order of the data before the split.
    everything = np.arange(len(augmented.dataset))
    dataset, places = unwrap_subsets(augmented.dataset, everything, lambda inner: len(inner) == len(plain))
    if len(dataset) != len(plain):
        raise SetupError(
            f"`unaugmented_dataset` has {len(plain)} examples and the training set has {len(augmented.dataset)}. "
            "Pass the same examples in the same order."
        )
    # The examples keep the indices that they have in the loader's dataset, since reports name them by those.
    in_order = plain if dataset is augmented.dataset else subset_of(plain, places)
    examples = _as_fetched(replace(augmented, dataset=in_order, collated_alone=False))
    rows = np.unique(np.linspace(0, len(examples) - 1, 4 * _CHECKED).astype(int))
    first, second = ([labels_in(augmented.item(row, draw)) for row in rows] for draw in (0, 1))
    theirs = [labels_in(examples.item(row)) for row in rows]
    wrong = [row for row, a, b in zip(rows, first, theirs, strict=True) if a != b]
    if first == second and wrong:
        index = places[augmented.indices[wrong[0]]]
        raise SetupError(
            f"`unaugmented_dataset` has another label than the training set at index {index}. "
            "Pass the same examples in the same order."
        )
    return examples
