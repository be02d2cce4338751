"""Runs one of a module's steps on a batch, and finds the loss that it stands for."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Literal

import torch

from gencallbacks._errors import SetupError, log
from gencallbacks._examples.examples import Batch
from gencallbacks._loaders.several import SeveralLoaders
from gencallbacks._replaced import replaced
from gencallbacks._scoring.capture import LossCapture, StopStep
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._state.memory import raise_if_out_of_memory
from gencallbacks._state.weights import changed, load_state, state_of

LOSS_FN = "`loss_fn(module, batch)`, a function that returns one loss per example"


@dataclass(frozen=True)
class Step:
    """A module's `training_step` or `validation_step`.

    Attributes:
        name: The method's name.
        loss: Which is its loss: the one "returned", the "sum" of those that it calls backward on, the "first" of
            those, or the first that is "logged" and depends on the weights.
        differentiates: Whether it calls `torch.autograd.grad`, and so needs a graph even when it is only scored.
        draws: Whether it draws random numbers even in eval mode, and so is seeded for each batch.
        among: The loaders whose batches it gets together, if there are several.
    """

    name: str
    loss: Literal["returned", "sum", "first", "logged"] = "returned"
    differentiates: bool = False
    draws: bool = False
    among: SeveralLoaders | None = None

    @classmethod
    def of(cls, evaluator: EvalModule, name: str, batch: Batch, among: SeveralLoaders | None = None) -> "Step":
        """The step as it behaves on this batch. The module is left as it was."""
        before, capture, returned, failed = state_of(evaluator.module), LossCapture(), None, False
        with evaluator.randomness.watched() as drew:
            try:
                with torch.enable_grad():
                    returned = cls(name, among=among).run(evaluator, batch, capture)
            except Exception as error:
                raise_if_out_of_memory(error)
                log.debug("`%s` fails when it is scored.", name, exc_info=True)
                failed = True
        step = cls(name, "returned", capture.differentiates, drew(), among)
        trains = not {name for name, _ in evaluator.module.named_parameters()}.isdisjoint(
            changed(before, evaluator.module)
        )
        load_state(evaluator.module, before)
        losses = [loss.detach() for loss in capture.backward]
        # What follows the first backward pass is then an update, such as SAM's second pass, and no part of the loss.
        if losses and (failed or trains or any(torch.equal(losses[0], later) for later in losses[1:])):
            return replace(step, loss="first")
        summed = len(losses) > 1 or (losses and (returned is None or not returned.requires_grad))
        if summed:
            return replace(step, loss="sum")
        return replace(step, loss="logged") if returned is None and not failed and name == "validation_step" else step

    def __str__(self) -> str:
        return f"`{self.name}`"

    def run(self, evaluator: EvalModule, batch: Batch, capture: LossCapture) -> torch.Tensor | None:
        """Run it under a capture. Returns its loss, or None if it gave none."""
        method = getattr(evaluator.module, self.name)
        data = evaluator.feed(batch.data) if self.among is None else self.among.with_batch(batch.data, evaluator.feed)
        evaluator.seed(batch.seed if self.draws else None)
        if self.loss == "logged":
            return _first_logged(evaluator, lambda: method(*_arguments(method, data)), capture)
        capture.until_backward = self.loss == "first"
        output: object = None
        with suppress(StopStep), torch.enable_grad() if self.differentiates else nullcontext(), capture:
            output = method(*_arguments(method, data))
        output = output.get("loss") if isinstance(output, Mapping) else output
        if self.loss != "returned" and capture.backward:
            output = torch.stack([loss.reshape(()) for loss in capture.backward]).sum()
        return output.reshape(()) if isinstance(output, torch.Tensor) and output.numel() == 1 else None

    def value(self, evaluator: EvalModule, batch: Batch, capture: LossCapture | None = None) -> torch.Tensor:
        """Its loss on a batch. Raises `SetupError` if it gives none."""
        loss = self.run(evaluator, batch, capture or LossCapture())
        if loss is None:
            raise SetupError("it returns no loss")
        return loss

    def captured(self, evaluator: EvalModule, batch: Batch, count: int) -> LossCapture:
        """The capture of its first `count` calls. It is not run beyond them."""
        capture = LossCapture(stop_after=count)
        self.run(evaluator, batch, capture)
        if len(capture.calls) < count:
            raise self.varies()
        return capture

    def varies(self) -> SetupError:
        return SetupError(f"{self} computes its loss in another way for some batches. Pass {LOSS_FN}.")


def _first_logged(evaluator: EvalModule, run: Callable[[], object], capture: LossCapture) -> torch.Tensor | None:
    """The first number with a gradient that a step logs, as a validation step does that returns nothing."""
    logged: list[object] = []
    with (
        suppress(StopStep),
        replaced(evaluator.module, "log", lambda name, value, *_, **__: logged.append(value)),
        replaced(evaluator.module, "log_dict", lambda dictionary, *_, **__: logged.extend(dictionary.values())),
        torch.enable_grad(),
        capture,
    ):
        run()
    losses = (each for each in logged if isinstance(each, torch.Tensor) and each.numel() == 1 and each.requires_grad)
    return next((loss.reshape(()) if torch.is_grad_enabled() else loss.detach().reshape(()) for loss in losses), None)


def _arguments(method: Callable[..., object], data: object) -> list[object]:
    """What Lightning would pass to a step for the first batch of its first loader."""
    parameters = inspect.signature(method).parameters
    if "dataloader_iter" in parameters:
        return [iter([(data, 0, 0)])]
    required = sum(
        each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters.values()
    )
    return [data, 0, 0][: max(required, min(len(parameters), 2))]
