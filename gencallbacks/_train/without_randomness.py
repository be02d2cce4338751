"""Copies with their randomness turned off, in which an engine that draws in another way can be compared."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps

import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from gencallbacks._compat.namespaces import Callback
from gencallbacks._loaders.spec import Indexed, LoaderSpec, fetch
from gencallbacks._state.randomness import Randomness, RandomState

DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout}


def with_fixed_draws(spec: LoaderSpec) -> LoaderSpec:
    """A loader whose examples and batches are the same on every fetch, and which draws from nobody's stream."""
    randomness, collate = Randomness(spec.dataset, spec.options), spec.options["collate_fn"]
    if collate is not default_collate:
        collate = partial(_seeded, randomness, 0, collate)
    return replace(spec, dataset=_FixedDraws(spec.dataset, randomness), options={**spec.options, "collate_fn": collate})


def turn_dropout_off(module: LightningModule) -> None:
    """Other random numbers in the step stay on, and are the same wherever the stream starts alike."""
    for part in module.modules():
        if isinstance(part, nn.MultiheadAttention | nn.RNNBase):
            part.dropout = 0.0

    step = module.training_step

    @wraps(step)
    def without_dropout(*args: object, **kwargs: object) -> object:
        with _NoDropout():
            return step(*args, **kwargs)

    module.training_step = without_dropout  # type: ignore[assignment, method-assign]


class ValidationDrawsNothing(Callback):
    """Puts the random state back after each validation, which the bare loop leaves out."""

    def __init__(self) -> None:
        self._state: RandomState = {}

    def on_train_batch_end(self, *args: object, **kwargs: object) -> None:
        self._state = Randomness().state()

    def on_validation_end(self, *args: object, **kwargs: object) -> None:
        Randomness().restore(self._state)

    on_sanity_check_start = on_train_batch_end


def _seeded(randomness: Randomness, seed: int, function: Callable[..., object], *args: object) -> object:
    with randomness.preserved():
        randomness.seed(seed)
        return function(*args)


class _FixedDraws:
    def __init__(self, dataset: Indexed, randomness: Randomness) -> None:
        self._dataset, self._randomness = dataset, randomness

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> object:
        return _seeded(self._randomness, index, lambda: fetch(self._dataset, [index])[0])

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)


class _NoDropout(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func is F.scaled_dot_product_attention:
            args, kwargs = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args, {**kwargs}
            kwargs.pop("dropout_p", None)
        return func(*args, **kwargs)
