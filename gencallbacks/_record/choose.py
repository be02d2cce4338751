"""Finds the scorer for a module, or the true reason that there is none."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import combinations
from typing import Any

import numpy as np
import torch

from gencallbacks._compat.namespaces import overrides
from gencallbacks._errors import SetupError, describe, log
from gencallbacks._record.capture import BINARY, MULTI_CLASS, LossCapture
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.evaluated import load_evaluated
from gencallbacks._record.examples import Examples
from gencallbacks._record.reductions import read_reductions
from gencallbacks._record.scorers import Classifier, GivenLoss, OneByOne, Scorer
from gencallbacks._record.selftest import agree, self_test
from gencallbacks._record.steps import LOSS_FN, Step
from gencallbacks._train.memory import failure_ignored, raise_if_out_of_memory
from gencallbacks._train.weights import load_state, state_of

_COMPARED = 16
_ROWS = (3, 2, 4, 5, 0)
_NO_MEAN = (
    "a batch's loss is no mean or sum of its examples' own losses: it is pooled over the batch, as a correlation or "
    "a smoothed Dice is, or it compares each example with the other examples in its batch"
)
_TRAIN_MODE = "it gives its loss only in train mode, as a detector does, and examples are scored in eval mode"


def choose_scorer(host: EvalModule, examples: Examples, loss_fn: Callable[[Any, Any], Any] | None) -> Scorer:
    """The first scorer that can read this module's loss and passes `self_test`.

    With a `loss_fn`, only that is tried. Raises `SetupError`, with each step's reason, if none works.
    """
    if loss_fn is not None:
        return _given(host, examples, loss_fn)
    module, batch = host.module, examples.sample.batch(_ROWS)
    # A training step may mix or noise its batch even in eval mode; the validation step then has the plain loss.
    steps = [Step.of(host, name, batch) for name in ("training_step", "validation_step") if overrides(module, name)]
    ways = [*((_classifier, s) for s in steps), *((way, s) for s in steps for way in (read_reductions, _one_by_one))]
    # A step that differentiates may attack its own input, and then the other step has the plain loss too.
    ways.sort(key=lambda way: way[1].differentiates)
    failures: dict[Step, Exception] = {}
    unsound: set[Step] = set()
    before = state_of(module)
    for way, step in ways:
        try:
            if step not in unsound and (scorer := way(host, step, examples)) is not None:
                load_state(module, before)
                scorer = self_test(scorer, host, examples)
                return _as_validated(scorer, steps[-1], host, examples) if isinstance(scorer, Classifier) else scorer
        except Exception as error:
            raise_if_out_of_memory(error)
            log.debug("%s cannot be read by %s.", step, way.__name__, exc_info=True)
            failures.setdefault(step, error)
            # Logits that fail the self-test are not saved by reading their loss in another way.
            if way is _classifier:
                unsound.add(step)
        finally:
            load_state(module, before)
    reasons = "; ".join(f"in {step}, {_reason(host, step, examples, error)}" for step, error in failures.items())
    load_state(module, before)
    raise SetupError(
        f"No loss per example can be read from {type(module).__name__}: {reasons}. Pass {LOSS_FN} and "
        "depends on that example alone."
    ) from next(iter(failures.values()), None)


def _given(host: EvalModule, examples: Examples, loss_fn: Callable[[Any, Any], Any]) -> Scorer:
    try:
        with torch.enable_grad(), LossCapture() as capture:
            loss_fn(host.module, host.feed(examples.sample.batch(_ROWS).data))
        return self_test(GivenLoss(loss_fn, capture.differentiates), host, examples)
    except Exception as error:
        raise SetupError(f"`loss_fn` cannot be used: {describe(error)}") from error


def _reason(host: EvalModule, step: Step, examples: Examples, error: Exception) -> str:
    """Why a step cannot be scored: the error, unless it merely follows from eval mode."""

    def gives_a_loss() -> bool:
        with suppress(Exception), torch.no_grad():
            return step.run(host, examples.sample.batch(_ROWS), LossCapture()) is not None
        return False

    if gives_a_loss():
        return describe(error)
    with ExitStack() as undo:
        undo.callback(host.module.eval)
        host.module.train()
        return _TRAIN_MODE if gives_a_loss() else describe(error)


def _classifier(host: EvalModule, step: Step, examples: Examples) -> Scorer | None:
    """A `Classifier`, if the step's classification losses all use the same label for each example."""
    batch = examples.sample.batch(range(min(max(len(examples), 2), examples.batch_size, 16)))
    capture, loss = LossCapture(), None
    # The scorer leaves the step at the loss, so a failure after that does not matter.
    with failure_ignored(), torch.enable_grad():
        loss = step.run(host, batch, capture)
    labels = {}
    for index, call in enumerate(capture.calls):
        if call.function in MULTI_CLASS + BINARY:
            if (found := call.logits_and_labels(batch.size)) is not None:
                labels[index] = found[1]
            elif call.function in BINARY or not call.arguments["target"].is_floating_point():
                return None
    # Auxiliary heads share the labels. Several tasks do not, and have no single error rate.
    if not labels or not all(torch.equal(label, labels[min(labels)]) for label in labels.values()):
        return None
    main = max(labels, key=lambda index: (_weight(loss, capture.calls[index].result), index))
    return Classifier(step, main, heads=len(labels))


def _as_validated(scorer: Classifier, validation: Step, host: EvalModule, examples: Examples) -> Scorer:
    """The validation step's classifier, if the training step adjusts its logits by a margin or a prior."""
    if validation == scorer.step or validation.differentiates:
        return scorer
    try:
        # With the same weights in both steps, only the logits' own treatment can differ.
        if load_evaluated(host, scorer, examples, swaps=False).in_place:
            return scorer
        if not isinstance(other := _classifier(host, validation, examples), Classifier):
            return scorer
        batch = examples.sample.batch(range(_COMPARED))
        ours, theirs = (each.scores_of(host, batch).astype(np.float64) for each in (scorer, other))
        # A temperature changes no prediction.
        if agree(ours * (np.abs(theirs).sum() or 1), theirs * (np.abs(ours).sum() or 1), host):
            return scorer
        return self_test(other, host, examples)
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


def _one_by_one(host: EvalModule, step: Step, examples: Examples) -> Scorer:
    """`OneByOne`, if the loss of a batch behaves like a mean or a sum of its examples' own losses."""

    def loss(*rows: int) -> float:
        with torch.no_grad():
            return float(step.value(host, examples.sample.batch(rows)))

    scorer = self_test(OneByOne(step), host, examples)
    twos, threes = (np.array([loss(*[row] * count) for row in _ROWS]) for count in (2, 3))
    pairs = np.array(list(combinations(range(len(_ROWS)), 2)))
    together = np.array([loss(_ROWS[first], _ROWS[second]) for first, second in pairs])
    # A weighted mean, or the root of a mean, lies between its two parts.
    between = together.clip(twos[pairs].min(axis=1), twos[pairs].max(axis=1))
    if agree(twos, threes, host) and agree(together, between, host):
        return scorer
    if agree(1.5 * twos, threes, host) and agree(together, twos[pairs].mean(axis=1), host):
        return OneByOne(step, summed=True)
    if np.isnan(twos).any():
        raise SetupError("some examples have a loss of NaN in a batch of their own, as one without a label has")
    raise SetupError(_NO_MEAN)
