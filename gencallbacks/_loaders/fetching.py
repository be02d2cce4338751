"""Reads a dataset in as many worker processes as the user's own loader has."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import DataLoader, Dataset

from gencallbacks._state.attributes import DataAttributes

T = TypeVar("T")
Key = TypeVar("Key")


class ParallelFetcher:
    """Maps functions that read one dataset. Make it before anything is read, while no file of the dataset is open.

    Attributes:
        workers: The loader's `num_workers`.
    """

    def __init__(self, dataset: object, options: Mapping[str, Any]) -> None:
        self._dataset, self.workers = dataset, int(options.get("num_workers", 0))
        names = ("num_workers", "multiprocessing_context", "worker_init_fn", "prefetch_factor", "timeout")
        self._options = {name: options[name] for name in names if name in options}
        self._unopened = DataAttributes(dataset, self._options) if self.workers else None

    def map(self, function: Callable[[Key], T], keys: Iterable[Key]) -> Iterator[T]:
        """The function's results, in order. Those from workers lie in shared memory, so copy what is to be kept."""
        if self._unopened is None:
            return map(function, keys)
        self._unopened.forget_opened_files()
        calls = cast("Dataset[T]", _Calls(function, self._dataset))
        options = {"collate_fn": unchanged, "generator": torch.Generator(), **self._options}
        return iter(DataLoader(calls, batch_size=None, sampler=keys, **options))


class _Calls:
    """A function as a dataset. It has the real dataset's attributes, which a `worker_init_fn` may ask for."""

    _function: Callable[..., object]

    def __init__(self, function: Callable[..., object], dataset: object) -> None:
        vars(self).update(_function=function, _dataset=dataset)

    def __getitem__(self, key: object) -> object:
        return self._function(key)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._dataset, name, value)


def unchanged(result: T) -> T:
    return result
