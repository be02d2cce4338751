"""The probe of one layer: the reference's scores with that layer taken from a run."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor, nn

from gencallbacks._compat.private import BatchNorm
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.layers import LayerSpec
from gencallbacks._record.scorers import OneByOne, Scorer
from gencallbacks._train.weights import load_state, uncompiled_name

Weights = Mapping[str, Tensor]


def swap(
    host: EvalModule, scorer: Scorer, pool: Examples, layer: LayerSpec, run: Weights, reference: Weights
) -> dict[str, np.ndarray]:
    """The pool's scores and losses when one layer of the reference is taken from a run.

    They depend on the run through this layer alone. The model holds the reference, before and after.
    """
    names = [name for name in layer.weights + layer.buffers if name in run and name in reference]
    load_state(host.module, {name: run[name] for name in names})
    # Statistics that fit the reference's own layer do not fit another run's, and would wreck the model.
    norms = {} if isinstance(scorer, OneByOne) else _trained_norms(host.module, run, reference)
    if norms:
        _measure_statistics(list(norms.values()), host, scorer, pool)
    scores = scorer.score(host, pool)
    names += [f"{path}.{name}" for path, norm in norms.items() for name, _ in norm.named_buffers()]
    load_state(host.module, {name: reference[name] for name in names})
    return scores


def _trained_norms(module: nn.Module, run: Weights, reference: Weights) -> dict[str, BatchNorm]:
    """The BatchNorm layers whose statistics follow the data, as opposed to frozen ones."""
    norms = {uncompiled_name(path): part for path, part in module.named_modules() if isinstance(part, BatchNorm)}
    means = {path: f"{path}.running_mean" for path in norms}
    return {path: norms[path] for path, mean in means.items() if mean in run and (run[mean] != reference[mean]).any()}


def _measure_statistics(norms: list[BatchNorm], host: EvalModule, scorer: Scorer, pool: Examples) -> None:
    """Set the running statistics from the pool's first batch. It is the same for all runs, so it tells no coin."""
    momenta, batch = [norm.momentum for norm in norms], next(scorer.batches(host, pool))
    try:
        for norm in norms:
            norm.train().momentum = 1.0
        scorer.scores_of(host, batch)
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.eval().momentum = momentum
