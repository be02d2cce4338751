"""The channels-last layout, in which convolutions and pooling are up to twice as fast. It breaks `.view`."""

import torch
from torch import nn

from gencallbacks._errors import log
from gencallbacks._record.alignment import close
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.scorers import Scorer
from gencallbacks._train.weights import lay_out_convolutions


def takes_channels_last(host: EvalModule, scorer: Scorer, examples: Examples) -> bool:
    """Whether the module gives the same scores in that layout. It keeps the layout if so."""
    kernels = [part.weight for part in host.module.modules() if isinstance(part, nn.Conv2d)]
    if not kernels or not all(isinstance(kernel, nn.Parameter) for kernel in kernels):
        return False
    batch, own = next(scorer.batches(host, examples.sample.take(slice(8)))), [kernel.data for kernel in kernels]
    before = scorer.scores_of(host, batch)
    lay_out_convolutions(host.module, torch.channels_last)
    try:
        if close(before, scorer.scores_of(host, batch), host.tolerance).all():
            return True
    except Exception:
        log.debug("The module does not take the channels-last layout.", exc_info=True)
    for kernel, data in zip(kernels, own, strict=True):
        kernel.data = data
    return False
