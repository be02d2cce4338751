"""The probe of one layer: the reference's scores with that layer taken from a run."""

import numpy as np
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.layers import LayerSpec
from gencallbacks._record.scorers import OneByOne, Scorer
from gencallbacks._train.weights import State, load_state, plain_name


def swap(
    model: EvalModule, scorer: Scorer, pool: Examples, layer: LayerSpec, run: State, reference: State
) -> dict[str, np.ndarray]:
    """The result depends on the run through this layer alone. The model holds the reference, before and after."""
    names = [name for name in layer.weights + layer.buffers if name in run and name in reference]
    load_state(model.module, {name: run[name] for name in names})
    # Statistics that fit the reference's own layer do not fit another run's, and would wreck the model.
    norms = {} if isinstance(scorer, OneByOne) else _trained_norms(model.module, run, reference)
    if norms:
        _measure_statistics(list(norms.values()), model, scorer, pool)
    scores = scorer.score(model, scorer.batches(pool))
    names += [f"{path}.{name}" for path, norm in norms.items() for name, _ in norm.named_buffers()]
    load_state(model.module, {name: reference[name] for name in names})
    return scores


def _trained_norms(module: nn.Module, run: State, reference: State) -> dict[str, _BatchNorm]:
    """The BatchNorm layers whose statistics follow the data, as opposed to frozen ones."""
    norms = {plain_name(path): part for path, part in module.named_modules() if isinstance(part, _BatchNorm)}
    means = {path: f"{path}.running_mean" for path in norms}
    return {path: norms[path] for path, mean in means.items() if mean in run and (run[mean] != reference[mean]).any()}


def _measure_statistics(norms: list[_BatchNorm], model: EvalModule, scorer: Scorer, pool: Examples) -> None:
    """On the pool's first batch, which holds both members of its pairs and so knows nothing of the coins."""
    momenta = [norm.momentum for norm in norms]
    try:
        for norm in norms:
            norm.train().momentum = 1.0
        scorer.score(model, [next(scorer.batches(pool))])
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.eval().momentum = momentum
