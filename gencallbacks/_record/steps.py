"""Runs one of a module's steps on a batch, and finds the loss that it stands for."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch

from gencallbacks._errors import SetupError, log
from gencallbacks._record.capture import Call, LossCapture, StopStep
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Batch
from gencallbacks._train.memory import raise_if_out_of_memory
from gencallbacks._train.weights import changed, load_state, state_of

LOSS_FN = "`loss_fn(module, batch)`, a function that returns one loss per example"


@dataclass(frozen=True)
class Step:
    """A module's `training_step` or `validation_step`.

    Attributes:
        name: The method's name.
        loss: Which is its loss: the one "returned", the "sum" of those that it calls backward on, or the "first" one.
        differentiates: Whether it calls `torch.autograd.grad`, and so needs a graph even when it is only scored.
    """

    name: str
    loss: Literal["returned", "sum", "first"] = "returned"
    differentiates: bool = False

    @classmethod
    def of(cls, host: EvalModule, name: str, batch: Batch) -> "Step":
        """The step as it behaves on this batch. The module is left as it was."""
        before, capture, returned, failed = state_of(host.module), LossCapture(), None, False
        try:
            with torch.enable_grad():
                returned = cls(name).run(host, batch, capture)
        except Exception as error:
            raise_if_out_of_memory(error)
            log.debug("`%s` fails when it is scored.", name, exc_info=True)
            failed = True
        trains = not {name for name, _ in host.module.named_parameters()}.isdisjoint(changed(before, host.module))
        load_state(host.module, before)
        losses = [loss.detach() for loss in capture.backward]
        # What follows the first backward pass is then an update, such as SAM's second pass, and no part of the loss.
        if losses and (failed or trains or any(torch.equal(losses[0], later) for later in losses[1:])):
            return cls(name, "first", capture.differentiates)
        summed = len(losses) > 1 or (losses and (returned is None or not returned.requires_grad))
        return cls(name, "sum" if summed else "returned", capture.differentiates)

    def __str__(self) -> str:
        return f"`{self.name}`"

    def run(self, host: EvalModule, batch: Batch, capture: LossCapture) -> torch.Tensor | None:
        """Run it under a capture. Returns its loss, or None if it gave none."""
        method, data = getattr(host.module, self.name), host.feed(batch.data)
        capture.until_backward = self.loss == "first"
        output: Any = None
        with suppress(StopStep), torch.enable_grad() if self.differentiates else nullcontext(), capture:
            output = method(*_arguments(method, data))
        output = output.get("loss") if isinstance(output, Mapping) else output
        if self.loss != "returned" and capture.backward:
            output = torch.stack([loss.reshape(()) for loss in capture.backward]).sum()
        return output.reshape(()) if isinstance(output, torch.Tensor) and output.numel() == 1 else None

    def value(self, host: EvalModule, batch: Batch) -> torch.Tensor:
        """Its loss on a batch. Raises `SetupError` if it gives none."""
        if (loss := self.run(host, batch, LossCapture())) is None:
            raise SetupError("it returns no loss")
        return loss

    def calls(self, host: EvalModule, batch: Batch, count: int) -> list[Call]:
        """The first `count` calls that are captured from it. It is not run beyond them."""
        self.run(host, batch, capture := LossCapture(stop_after=count))
        if len(capture.calls) < count:
            raise self.varies()
        return capture.calls

    def varies(self) -> SetupError:
        return SetupError(f"{self} computes its loss in another way for some batches. Pass {LOSS_FN}.")


def _arguments(method: Callable[..., Any], data: Any) -> list[Any]:
    """What Lightning would pass to a step for the first batch of its first loader."""
    parameters = inspect.signature(method).parameters
    if "dataloader_iter" in parameters:
        return [iter([(data, 0, 0)])]
    required = sum(
        each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters.values()
    )
    return [data, 0, 0][: max(required, min(len(parameters), 2))]
