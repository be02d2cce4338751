"""Gives a trained module the weights with which its user evaluates it, where those are not the trained ones.

There are two ways to evaluate with an average of the weights. Validation may run a *shadow*, a second copy of the
layers. Or its hooks may put the average *in place* for a while, as a schedule-free optimiser's `eval()` does.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import takewhile

import torch

from gencallbacks._compat.namespaces import overrides
from gencallbacks._errors import log
from gencallbacks._examples.examples import Batch, Examples
from gencallbacks._scoring.capture import LossCapture
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.first_use import FirstUse
from gencallbacks._scoring.scorers import GivenLoss, Scorer
from gencallbacks._scoring.steps import Step
from gencallbacks._state.memory import raise_if_out_of_memory
from gencallbacks._state.weights import load_state, tensors

_Weights = dict[str, torch.Tensor]
_IN_PLACE = (
    "Your validation puts other weights in place of the trained ones, and those are measured. They are known only when "
    "a training ends, so there are no curves over epochs."
)


@dataclass(frozen=True)
class EvaluatedWeights:
    """How the evaluated weights differ from the trained ones.

    Attributes:
        shadows: For each trained tensor that evaluation does not use, the one that it uses instead.
        in_place: Whether evaluation overwrites the trained parameters.
        notes: What the report must say about it.
    """

    shadows: Mapping[str, str] = field(default_factory=dict)
    in_place: bool = False
    notes: Sequence[str] = ()


def load_evaluated(evaluator: EvalModule, scorer: Scorer, examples: Examples, swaps: bool = True) -> EvaluatedWeights:
    """Put the evaluated weights under the trained ones' names. Call it once on a trained module that may be changed.

    Without `swaps`, no hook is called, and weights that the step puts in place are noticed but not kept.
    """
    module, batch = evaluator.module, examples.sample.batch((0, 1))
    before = {name: tensor.detach().clone() for name, tensor in tensors(module).items()}
    training = _trace(evaluator, lambda: Step("training_step", "first", True).run(evaluator, batch, LossCapture()))
    load_state(module, before)
    with evaluator.with_own_optimizers():
        if swaps:
            _start_validation(evaluator, batch)
        swapped = _differing(evaluator, before)
        with _at_first_forward(evaluator, lambda: swapped.update(_differing(evaluator, before))):
            evaluations = [_trace(evaluator, run).used for run in _evaluations(evaluator, batch)]
    load_state(module, {**before, **swapped} if swaps else before)
    in_place = any(
        isinstance(tensor, torch.nn.Parameter) and name in swapped for name, tensor in tensors(module).items()
    )
    notes = [_IN_PLACE] if in_place and swaps else []
    for used in evaluations:
        shadows = _shadows(before, training, used)
        if shadows:
            owner = f"`{next(iter(shadows.values())).partition('.')[0]}`"
            if isinstance(scorer, GivenLoss):
                notes.append(f"You evaluate with the weights in {owner}. What is measured is what `loss_fn` runs.")
            else:
                load_state(module, {trained: tensors(module)[shadow].detach() for trained, shadow in shadows.items()})
                notes.append(f"You evaluate with the weights in {owner}, so those are measured, not the trained ones.")
            return EvaluatedWeights({} if isinstance(scorer, GivenLoss) else shadows, in_place, notes)
    first = next(filter(None, evaluations), {})
    if training.trained and first.keys() - training.used.keys() and training.trained.isdisjoint(first):
        other = next(name for name in first if name not in training.used)
        notes.append(f"You evaluate with other weights than you train, such as {other}. The trained ones are measured.")
    return EvaluatedWeights({}, in_place, notes)


def doubles(module: torch.nn.Module, evaluated: EvaluatedWeights, used: Collection[str]) -> set[str]:
    """The tensors that only repeat others, and so are no layers of their own. `used` are those that scoring reads."""
    live, shadows = tensors(module), evaluated.shadows
    shapes = {live[name].shape for name in used}
    idle = {name for name, tensor in live.items() if name not in used and not tensor.requires_grad}
    paired = {shadow if trained in used else trained for trained, shadow in shadows.items()}
    return paired | {name for name in idle if live[name].shape in shapes}


def _trace(evaluator: EvalModule, run: Callable[[], object]) -> FirstUse:
    """The tensors that some code uses, as far as it gets. It may well fail on a training batch."""
    mode = FirstUse(evaluator.module)
    try:
        with torch.no_grad(), mode:
            run()
    except Exception as error:
        raise_if_out_of_memory(error)
        log.debug("A step failed while its weights were traced.", exc_info=True)
    return mode


def _evaluations(evaluator: EvalModule, batch: Batch) -> Iterator[Callable[[], object]]:
    """The ways in which the module is evaluated, the most telling first."""

    def forward() -> object:
        data = evaluator.feed(batch.data)
        return evaluator.module(data[0] if isinstance(data, list | tuple) else data)

    if overrides(evaluator.module, "validation_step"):
        yield lambda: Step("validation_step").run(evaluator, batch, LossCapture())
    if overrides(evaluator.module, "forward"):
        yield forward


def _start_validation(evaluator: EvalModule, batch: Batch) -> None:
    """Call the hooks that Lightning calls before a validation step."""
    module = evaluator.module
    for hook in ("on_validation_model_eval", *evaluator.averagers.HOOKS):
        callbacks = [(each, (module.trainer, module)) for each in evaluator.averagers.callbacks if hasattr(each, hook)]
        for owner, arguments in [*callbacks, (module, ())]:
            try:
                with torch.no_grad():
                    getattr(owner, hook)(*arguments, *((batch.data, 0) if "batch" in hook else ()))
            except Exception as error:
                raise_if_out_of_memory(error)
                log.debug("`%s` failed on a module that is scored.", hook, exc_info=True)


@contextmanager
def _at_first_forward(evaluator: EvalModule, action: Callable[[], None]) -> Iterator[None]:
    """Call `action` before the first layer with weights runs: a step may swap them in, and out again when it ends."""
    with ExitStack() as hooks:
        waiting = [action]

        def once(*args: object) -> None:
            while waiting:
                waiting.pop()()

        for part in evaluator.module.modules():
            if any(True for _ in part.parameters(recurse=False)):
                hooks.enter_context(part.register_forward_pre_hook(once))
        yield


def _differing(evaluator: EvalModule, before: _Weights) -> _Weights:
    """Copies of the tensors that are no longer as they were."""
    live = {name: tensor for name, tensor in tensors(evaluator.module).items() if name in before}
    moved = [name for name, tensor in live.items() if not torch.equal(tensor, before[name])]
    return {name: live[name].detach().clone() for name in moved if not before[name].isnan().any()}


def _shadows(weights: _Weights, training: FirstUse, evaluated: Collection[str]) -> dict[str, str]:
    """For trained tensors that evaluation leaves out, those of the same shapes that it uses in their place.

    An attribute of the module counts only if all of its tensors find a partner, so that a network which computes a
    metric is not taken for a shadow.
    """
    wholly = training.trained.isdisjoint(evaluated)
    # A teacher is used in training too, but is never trained.
    candidates = [name for name in evaluated if name not in (training.trained if wholly else training.used)]
    free = [name for name in training.used if name not in evaluated]
    found: dict[str, str] = {}
    for attribute in dict.fromkeys(name.partition(".")[0] for name in candidates):
        pairs: dict[str, str] = {}
        for shadow in (name for name in candidates if name.partition(".")[0] == attribute):
            fits = [
                name for name in free if name not in {**found, **pairs} and weights[name].shape == weights[shadow].shape
            ]
            # Names end alike in a copy. A bare buffer with another name counts only if nothing trained is evaluated.
            best = max(fits, key=lambda name: _shared_ending(name, shadow), default=None)
            if best is None or not (wholly or _shared_ending(best, shadow)):
                break
            pairs[best] = shadow
        else:
            found.update({} if training.trained.isdisjoint(pairs) else pairs)
    return found


def _shared_ending(first: str, second: str) -> int:
    """The number of parts with which two dotted names end alike."""
    parts = zip(reversed(first.split(".")), reversed(second.split(".")), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], parts)))
