"""Finds the scorer for a module, or the true reason that there is none."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import combinations, islice

import numpy as np
import torch

from gencallbacks._compat.namespaces import overrides
from gencallbacks._errors import SetupError, describe, log
from gencallbacks._examples.examples import Examples
from gencallbacks._scoring.capture import BINARY, MULTI_CLASS, LossCapture
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.evaluated_weights import load_evaluated
from gencallbacks._scoring.predictions import PredictionSource
from gencallbacks._scoring.reductions import read_reductions
from gencallbacks._scoring.scorers import Classifier, GivenLoss, OneByOne, Scorer
from gencallbacks._scoring.selftest import RandomLoss, agree, self_test
from gencallbacks._scoring.steps import LOSS_FN, Step
from gencallbacks._state.memory import failure_ignored, raise_if_out_of_memory
from gencallbacks._state.weights import load_state, state_of

_COMPARED = 16
_ROWS = (3, 2, 4, 5, 0)
_SEARCHED = 64
# A loss that samples is averaged over so many draws, and may be off by so many standard errors.
_DRAWS, _ERRORS = 16, 6
_NO_MEAN = (
    "a batch's loss is no mean or sum of its examples' own losses: it is pooled over the batch, as a correlation or "
    "a smoothed Dice is, or it compares each example with the other examples in its batch"
)
_TRAIN_MODE = "it gives its loss only in train mode, as a detector does, and examples are scored in eval mode"


def choose_scorer(
    evaluator: EvalModule,
    examples: Examples,
    loss_fn: Callable[[object, object], object] | None,
    validates_on_these: bool = False,
) -> Scorer:
    """The first scorer that can read this module's loss and passes `self_test`.

    With a `loss_fn`, only that is tried. Raises `SetupError`, with each step's reason, if none works.

    A validation step may have the plain loss where the training step mixes, noises or attacks its batch. But if the
    fit `validates_on_these` examples too, as a forecaster does, it scores another part of each, and so comes last.
    """
    scorer = (
        _from_steps(evaluator, examples, validates_on_these)
        if loss_fn is None
        else _given(evaluator, examples, loss_fn)
    )
    before = state_of(evaluator.module)
    with failure_ignored(), torch.enable_grad():
        batch = scorer.alone(examples.sample, 0)
        scores = scorer.read(evaluator, batch)
        if scores.logits is not None:
            scorer = replace(scorer, classes=scores.logits.shape[1])
        elif scores.capture is not None:
            scorer = replace(scorer, compared=PredictionSource.find(scores.capture, scorer.step_size(batch)))
    load_state(evaluator.module, before)
    return scorer


def _from_steps(evaluator: EvalModule, examples: Examples, validates_on_these: bool) -> Scorer:
    module, batch = evaluator.module, examples.sample.batch(_ROWS)
    steps = [Step.of(evaluator, "training_step", batch, examples.among)]
    if overrides(module, "validation_step"):
        steps.append(Step.of(evaluator, "validation_step", batch))
    ways = [*((_classifier, s) for s in steps), *((way, s) for s in steps for way in (read_reductions, _one_by_one))]
    tries = [(way, step, may_draw) for may_draw in (False, True) for way, step in ways if step.draws or not may_draw]
    tries.sort(key=lambda each: (validates_on_these and each[1] is not steps[0], each[2], _is_not_plain(each[1])))
    failures: dict[str, Exception] = {}
    unsound: set[str] = set()
    before = state_of(module)
    for way, step, may_draw in tries:
        try:
            scorer = None if step.name in unsound else way(evaluator, step, examples)
            if scorer is not None:
                load_state(module, before)
                scorer = self_test(scorer, evaluator, examples, may_draw or not step.draws)
                if isinstance(scorer, Classifier) and not validates_on_these:
                    return _as_validated(scorer, steps[-1], evaluator, examples)
                return scorer
        except RandomLoss:
            log.debug("%s draws random numbers.", step)
        except Exception as error:
            raise_if_out_of_memory(error)
            log.debug("%s cannot be read by %s.", step, way.__name__, exc_info=True)
            failures.setdefault(step.name, error)
            # Logits that fail the self-test are not saved by reading their loss in another way.
            if way is _classifier:
                unsound.add(step.name)
        finally:
            load_state(module, before)
    failed = [step for step in steps if step.name in failures]
    reasons = "; ".join(f"in {step}, {_reason(evaluator, step, examples, failures[step.name])}" for step in failed)
    load_state(module, before)
    raise SetupError(
        f"No loss per example can be read from {type(module).__name__}: {reasons}. Pass {LOSS_FN} and "
        "depends on that example alone."
    ) from next(iter(failures.values()), None)


def _is_not_plain(step: Step) -> bool:
    """Whether a step may attack its own input, or mixes in the batches of other loaders."""
    return step.differentiates or step.among is not None


def _given(evaluator: EvalModule, examples: Examples, loss_fn: Callable[[object, object], object]) -> Scorer:
    try:
        data = evaluator.feed(examples.sample.batch(_ROWS).data)
        with torch.enable_grad(), evaluator.randomness.watched() as drew, LossCapture() as capture:
            loss_fn(evaluator.module, data)
        return self_test(GivenLoss(loss_fn, capture.differentiates, drew()), evaluator, examples)
    except Exception as error:
        raise SetupError(f"`loss_fn` cannot be used: {describe(error)}") from error


def _reason(evaluator: EvalModule, step: Step, examples: Examples, error: Exception) -> str:
    """Why a step cannot be scored: the error, unless it merely follows from eval mode."""

    def gives_a_loss() -> bool:
        with suppress(Exception), torch.no_grad():
            return step.run(evaluator, examples.sample.batch(_ROWS), LossCapture()) is not None
        return False

    if gives_a_loss():
        return describe(error)
    with ExitStack() as undo:
        undo.callback(evaluator.module.eval)
        evaluator.module.train()
        return _TRAIN_MODE if gives_a_loss() else describe(error)


def _classifier(evaluator: EvalModule, step: Step, examples: Examples) -> Scorer | None:
    """A `Classifier`, if the step's classification losses all use the same label for each example."""
    batch = examples.sample.batch(range(min(max(len(examples), 2), examples.batch_size, 16)))
    capture, loss = LossCapture(), None
    # The scorer leaves the step at the loss, so a failure after that does not matter.
    with failure_ignored(), torch.enable_grad():
        loss = step.run(evaluator, batch, capture)
    labels = {}
    for index, call in enumerate(capture.calls):
        if call.function in MULTI_CLASS + BINARY:
            found = call.logits_and_labels(batch.size)
            if found is not None:
                labels[index] = found[1]
            elif call.function in BINARY or not call.arguments["target"].is_floating_point():
                return None
    # Auxiliary heads share the labels. Several tasks do not, and have no single error rate.
    if not labels or not all(torch.equal(label, labels[min(labels)]) for label in labels.values()):
        return None
    main = max(labels, key=lambda index: (_weight(loss, capture.calls[index].result), index))
    return Classifier(step, main, heads=len(labels))


def _as_validated(scorer: Classifier, validation: Step, evaluator: EvalModule, examples: Examples) -> Scorer:
    """The validation step's classifier, if the training step adjusts its logits by a margin or a prior."""
    if validation == scorer.step or validation.differentiates:
        return scorer
    try:
        # With the same weights in both steps, only the logits' own treatment can differ.
        if load_evaluated(evaluator, scorer, examples, swaps=False).in_place:
            return scorer
        other = _classifier(evaluator, validation, examples)
        if not isinstance(other, Classifier):
            return scorer
        batch = examples.sample.batch(range(_COMPARED))
        ours, theirs = (each.scores_of(evaluator, batch).astype(np.float64) for each in (scorer, other))
        # A temperature changes no prediction.
        if agree(ours * (np.abs(theirs).sum() or 1), theirs * (np.abs(ours).sum() or 1), evaluator):
            return scorer
        return self_test(other, evaluator, examples, may_draw=False)
    except Exception as error:
        raise_if_out_of_memory(error)
        log.debug("%s cannot be compared with the training step.", validation, exc_info=True)
        return scorer


def _weight(loss: torch.Tensor | None, part: torch.Tensor) -> float:
    """The weight of a part in the total loss, as the derivative of one by the other. 0 if there is none."""
    if loss is None or not (loss.requires_grad and part.requires_grad):
        return 0.0
    (slope,) = torch.autograd.grad(loss, part, allow_unused=True, retain_graph=True)
    return 0.0 if slope is None else round(float(slope.sum()), 6)


def _one_by_one(evaluator: EvalModule, step: Step, examples: Examples) -> Scorer:
    """`OneByOne`, if the loss of a batch behaves like a mean or a sum of its examples' own losses."""

    scorer = self_test(OneByOne(step), evaluator, examples)
    draws = range(_DRAWS if scorer.random else 1)
    errors = [0.0]

    def loss(*rows: int) -> float:
        """Its mean over the draws."""
        batch = examples.sample.batch(rows)
        with torch.no_grad():
            values = [float(step.value(evaluator, replace(batch, draw=draw))) for draw in draws]
        errors.append(float(np.std(values) / np.sqrt(len(values))))
        return float(np.mean(values))

    def same(first: np.ndarray, second: np.ndarray) -> bool:
        return agree(first, second, evaluator) or bool((np.abs(first - second) < _ERRORS * max(errors)).all())

    # Dice leaves out an example whose mask is empty, and says nothing of the others by that.
    counted = list(islice((row for row in (*_ROWS, *range(6, _SEARCHED)) if loss(row, row) != 0), len(_ROWS)))
    rows = counted if len(counted) > 1 else _ROWS
    twos, threes = (np.array([loss(*[row] * count) for row in rows]) for count in (2, 3))
    pairs = np.array(list(combinations(range(len(rows)), 2)))
    together = np.array([loss(rows[first], rows[second]) for first, second in pairs])
    # A weighted mean, or the root of a mean, lies between its two parts.
    between = together.clip(twos[pairs].min(axis=1), twos[pairs].max(axis=1))
    if same(twos, threes) and same(together, between):
        return scorer
    if same(1.5 * twos, threes) and same(together, twos[pairs].mean(axis=1)):
        return replace(scorer, summed=True)  # type: ignore[call-arg]
    if np.isnan(twos).any():
        raise SetupError("some examples have a loss of NaN in a batch of their own, as one without a label has")
    raise SetupError(_NO_MEAN)
