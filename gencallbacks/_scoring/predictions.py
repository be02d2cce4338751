"""Reads the predictions and targets that a loss compares, from which the user's metric is computed."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F

from gencallbacks._scoring.capture import MULTI_CLASS, LossCapture

# An example with more numbers is an image or a sequence, whose predictions would be as large as the data.
MOST_OUTPUTS = 64


@dataclass(frozen=True)
class PredictionSource:
    """Where a step that is no classifier's compares its predictions with their targets.

    Attributes:
        index: The loss function's place among the captured calls. None for a subtraction that is written by hand.
        kind: Whether the targets are "classes" or "numbers". "reversed" is for numbers that come first.
        width: The numbers in one example's prediction.
    """

    index: int | None
    kind: Literal["classes", "numbers", "reversed"]
    width: int

    @classmethod
    def find(cls, capture: LossCapture, size: int) -> "PredictionSource | None":
        """From a step on so many examples, with gradients. None if it compares nothing, or several things."""
        found = []
        for index, call in enumerate(capture.calls):
            if "target" not in call.arguments or call.function is F.kl_div:
                continue
            classified = call.logits_and_labels(size)
            if classified is not None:
                found.append(cls(index, "classes", classified[0].shape[1]))
            elif call.function not in MULTI_CLASS:
                found += cls._of_numbers(index, call.arguments["input"], call.arguments["target"], size)
        if not found and capture.difference is not None:
            found = cls._of_numbers(None, *capture.difference, size)
        targets = [each.read(capture, size)[1] for each in found]
        if not found or not all(torch.equal(each, targets[0]) for each in targets):
            return None
        return found[-1] if found[-1].kind == "classes" or 0 < found[-1].width <= MOST_OUTPUTS else None

    @classmethod
    def _of_numbers(
        cls, index: int | None, first: torch.Tensor, second: torch.Tensor, size: int
    ) -> list["PredictionSource"]:
        """The prediction is the side with a gradient. Without any, only a loss function tells which it is."""
        if first.requires_grad == second.requires_grad and (first.requires_grad or index is None):
            return []
        return [cls(index, "reversed" if second.requires_grad else "numbers", first.numel() // size)]

    def read(self, capture: LossCapture, size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The predictions [size, width] and their targets. They are NaN for a batch that has them in another shape."""
        found = self._tensors(capture, size)
        if found is not None and found[0].numel() == size * self.width:
            predictions, targets = (each.detach().cpu() for each in found)
            if self.kind == "classes":
                return predictions.float().softmax(dim=1), targets
            if len(predictions) == size and predictions.numel() == targets.numel() and not targets.is_complex():
                return predictions.reshape(size, -1).float(), targets.reshape(size, -1).float()
        missing = torch.full((size, self.width), torch.nan)
        return missing, torch.zeros(size, dtype=torch.long) if self.kind == "classes" else missing

    def _tensors(self, capture: LossCapture, size: int) -> tuple[torch.Tensor, torch.Tensor] | None:
        if self.index is None:
            pair = capture.difference
            return (pair[1], pair[0]) if pair is not None and self.kind == "reversed" else pair
        if self.index >= len(capture.calls) or "target" not in capture.calls[self.index].arguments:
            return None
        call = capture.calls[self.index]
        if self.kind == "classes":
            return call.logits_and_labels(size)
        output = call.arguments["input"]
        if self.kind == "reversed":
            return call.arguments["target"], output
        if call.function is F.binary_cross_entropy_with_logits:
            output = output.sigmoid()
        elif call.function is F.poisson_nll_loss and call.arguments.get("log_input", True):
            output = output.exp()
        return output, call.arguments["target"]
