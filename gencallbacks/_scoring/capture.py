"""Captures the calls with which a step reduces per-example values to one loss, so that they can be read back."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from gencallbacks._train.without_randomness import DROPOUTS

MULTI_CLASS = (F.cross_entropy, F.nll_loss)
BINARY = (F.binary_cross_entropy_with_logits, F.binary_cross_entropy)
_OTHER = (F.gaussian_nll_loss, F.huber_loss, F.kl_div, F.l1_loss, F.mse_loss, F.poisson_nll_loss, F.smooth_l1_loss)
_LOSSES = {*MULTI_CLASS, *BINARY, *_OTHER}
_MEANS = {torch.mean, torch.Tensor.mean}
_SUMS = {torch.sum, torch.Tensor.sum}
_SUBTRACTIONS = {torch.sub, torch.Tensor.sub, torch.Tensor.__sub__}
_signature = cache(inspect.signature)


@dataclass(frozen=True)
class Call:
    """One captured call of a loss function, or of a mean or sum down to one number."""

    function: Callable[..., torch.Tensor]
    arguments: dict[str, Any]
    result: torch.Tensor

    @property
    def is_sum(self) -> bool:
        """Whether its result grows with the size of the batch."""
        return self.function in _SUMS or self.arguments.get("reduction") == "sum"

    def per_example(self, size: int) -> torch.Tensor | None:
        """For each of `size` examples, what the call would give for that example alone.

        None if the rows of its input are neither the examples nor their tokens.
        """
        if self.function in _LOSSES:
            values = self.function(**{**self.arguments, "reduction": "none"})
        else:
            values = self.arguments["input"]
        if not values.ndim or not len(values) or len(values) % size:
            return None
        totals = values.reshape(size, -1).sum(dim=1)
        if self.is_sum or self.arguments.get("reduction") == "batchmean":
            return totals
        weights = self.label_weights(size)
        if weights is not None:
            return totals / torch.where(weights > 0, weights, 1)
        return totals / (values.numel() // size)

    def label_weights(self, size: int) -> torch.Tensor | None:
        """The total weight of each example's class labels, which is 0 if all are ignored. None if there are none."""
        if self.function not in MULTI_CLASS or self.arguments["target"].is_floating_point():
            return None
        target, weight = self.arguments["target"].reshape(size, -1), self.arguments.get("weight")
        labelled = target != self.arguments.get("ignore_index", -100)
        return (labelled if weight is None else weight[(target * labelled).long()] * labelled).sum(dim=1)

    def logits_and_labels(self, size: int) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The logits [size, classes] and labels [size], or None unless this loss has one class label per example.

        An example that the loss ignores has the label -1.
        """
        output, target = self.arguments["input"], self.arguments.get("target")
        if target is None or not output.ndim or len(output) != size:
            return None
        if self.function in MULTI_CLASS and output.ndim == 2 and output.shape[1] > 1:
            if target.is_floating_point():
                # One-hot labels, smoothed or not, all peak at the same height. A teacher's guesses do not.
                peaks = target.amax(dim=1)
                return (output, target.argmax(dim=1)) if peaks[0] > 0.5 and torch.allclose(peaks, peaks[0]) else None
            return output, target.long().masked_fill(target == self.arguments.get("ignore_index", -100), -1)
        if self.function in BINARY and output.numel() == size:
            if not bool(((target == 0) | (target == 1)).all()):
                return None
            logit = output.reshape(-1)
            logit = torch.logit(logit, eps=1e-7) if self.function is F.binary_cross_entropy else logit
            return torch.stack([torch.zeros_like(logit), logit], dim=1), target.reshape(-1).long()
        return None


class StopStep(BaseException):
    """Leaves a step early. Not an Exception, so that the step's own handlers do not catch it."""


class LossCapture(TorchFunctionMode):
    """A context in which torch's loss functions, means and sums are collected in `calls`.

    It also turns off functional dropout, which `eval()` does not reach. After `stop_after` calls it ends the step, and
    with `until_backward` at the first backward pass.

    Attributes:
        backward: The losses for which a backward pass was asked. None is made.
        differentiates: Whether `torch.autograd.grad` was called.
        difference: The last two tensors of one shape that were subtracted, as a loss that is written by hand does.
    """

    def __init__(self, stop_after: int | None = None) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.backward: list[torch.Tensor] = []
        self.differentiates = self.until_backward = False
        self.difference: tuple[torch.Tensor, torch.Tensor] | None = None
        self._stop_after = stop_after

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func is torch.Tensor.backward:
            self.backward.append(args[0])
            if self.until_backward:
                raise StopStep
            return None
        self.differentiates |= func is torch.autograd.grad
        result = func(*args, **kwargs)
        if func in _LOSSES:
            self.calls.append(Call(func, dict(_signature(func).bind(*args, **kwargs).arguments), result))
        elif (func in _MEANS or func in _SUMS) and args and result.ndim == 0 and result.is_floating_point():
            self.calls.append(Call(func, {"input": args[0]}, result))
        elif func in _SUBTRACTIONS and _have_one_shape(args):
            self.difference = args
        if len(self.calls) == self._stop_after:
            # What follows the loss is metrics and logging, which cost time and keep state.
            self._stop_after = None
            raise StopStep
        return result


def _have_one_shape(args: tuple[torch.Tensor, ...]) -> bool:
    return len(args) == 2 and all(map(torch.is_tensor, args)) and args[0].ndim > 0 and args[0].shape == args[1].shape
