"""The channels-last layout, in which convolutions and pooling are up to twice as fast. It breaks `.view`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from gencallbacks._errors import log
from gencallbacks._examples.alignment import close
from gencallbacks._examples.examples import Examples
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._state.weights import lay_out_convolutions

# That layout reorders a trained kernel in each step, which costs more than it gains if the outputs are so much smaller.
_MOST_WEIGHTS_PER_OUTPUT = 8


def takes_channels_last(evaluator: EvalModule, scorer: Scorer, examples: Examples) -> bool:
    """Whether the module gains from that layout, and gives the same scores in it. It keeps the layout if so."""
    kernels = [part.weight for part in evaluator.module.modules() if isinstance(part, nn.Conv2d)]
    if not kernels or not all(isinstance(kernel, nn.Parameter) for kernel in kernels):
        return False
    batch, own = next(scorer.batches(evaluator, examples.sample.take(slice(8)))), [kernel.data for kernel in kernels]
    with _trained_outputs(evaluator.module) as outputs:
        before = scorer.scores_of(evaluator, batch)
    trained = sum(kernel.numel() for kernel in kernels if kernel.requires_grad)
    if trained > _MOST_WEIGHTS_PER_OUTPUT * sum(outputs) * examples.step_size / batch.size > 0:
        return False
    lay_out_convolutions(evaluator.module, torch.channels_last)
    try:
        if close(before, scorer.scores_of(evaluator, batch), evaluator.tolerance).all():
            return True
    except Exception:
        log.debug("The module does not take the channels-last layout.", exc_info=True)
    for kernel, data in zip(kernels, own, strict=True):
        kernel.data = data
    return False


@contextmanager
def _trained_outputs(module: nn.Module) -> Iterator[list[int]]:
    """Gives a list that gets the size of each output of a convolution that is trained."""
    sizes: list[int] = []
    with ExitStack() as hooks:
        for part in module.modules():
            if isinstance(part, nn.Conv2d) and part.weight.requires_grad:
                hooks.enter_context(part.register_forward_hook(lambda _, __, output: sizes.append(output.numel())))
        yield sizes
