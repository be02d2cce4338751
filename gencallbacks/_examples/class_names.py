"""Finds the names of a classifier's classes, in its dataset or in a Hugging Face model."""

from collections.abc import Iterator, Mapping

from torch import nn

from gencallbacks._examples.examples import Examples
from gencallbacks._loaders.spec import unwrap_subsets
from gencallbacks._state.memory import failure_ignored


def class_names(module: nn.Module, examples: Examples, count: int) -> list[str]:
    """The names in the order of the class numbers, for a model with `count` classes. Empty if none are known."""
    dataset = unwrap_subsets(examples.dataset, examples.indices)[0]
    with failure_ignored():
        # With fewer outputs than names, or a `target_transform` that changes them, the labels are other ones.
        classes = getattr(dataset, "classes", None)
        if isinstance(classes, list | tuple) and len(classes) <= count:
            relabelled = getattr(dataset, "target_transform", None) or int
            return [*map(str, classes)] if all(int(relabelled(each)) == each for each in range(len(classes))) else []
        for names in _listed(module, dataset):
            # Hugging Face makes up such names for a model that has none.
            if len(names) == count and names[:1] != ["LABEL_0"]:
                return names
    return []


def _listed(module: nn.Module, dataset: object) -> Iterator[list[str]]:
    features = getattr(dataset, "features", None)
    for key in ("label", "labels"):
        if isinstance(features, Mapping) and hasattr(features.get(key), "names"):
            yield list(map(str, features[key].names))
    for part in (dataset, *module.modules()):
        for owner in (part, getattr(part, "config", None)):
            by_number = getattr(owner, "id2label", None)
            if isinstance(by_number, Mapping):
                names = {int(number): str(name) for number, name in by_number.items()}
                if names.keys() == set(range(len(names))):
                    yield [names[number] for number in range(len(names))]
