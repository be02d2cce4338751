"""Finds a scorer for a module, and trusts it only if an example's score depends on nothing but that example."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np
import torch

from gencallbacks._compat.namespaces import overrides
from gencallbacks._errors import SetupError, describe, log
from gencallbacks._record.capture import BINARY, MULTI_CLASS, LossCapture, run_step
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.scorers import LOSS_FN, Classifier, GivenLoss, OneByOne, Reductions, Scorer, step_loss
from gencallbacks._train.weights import changed, load_state, state_of

# Two batches of different sizes that share examples 0 and 2, in other places and beside other examples.
_FIRST, _SECOND = (0, 1, 2), (3, 2, 4, 5, 0)
_DEPENDS_ON_BATCH = (
    "an example's loss depends on the other examples in its batch, as a contrastive or ranking loss does"
)


def choose_scorer(host: EvalModule, examples: Examples, loss_fn: Callable[[Any, Any], Any] | None) -> Scorer:
    """The first scorer that can read this module's loss and passes `self_test`.

    With a `loss_fn`, only that is tried. Raises `SetupError`, with each step's reason, if none works.
    """
    if loss_fn is not None:
        try:
            return self_test(GivenLoss(loss_fn), host, examples)
        except Exception as error:
            raise SetupError(f"`loss_fn` cannot be used: {describe(error)}") from error
    module = host.module
    # A training step may mix or noise its batch even in eval mode; the validation step then has the plain loss.
    steps = [step for step in ("training_step", "validation_step") if overrides(module, step)]
    ways = [*((_classifier, step) for step in steps), *((way, s) for s in steps for way in (_reductions, _one_by_one))]
    failures: dict[str, Exception] = {}
    before = state_of(module)
    unsound: set[str] = set()
    for way, step in ways:
        if step in unsound:
            continue
        try:
            for scorer in way(host, step, examples):
                load_state(module, before)
                return self_test(scorer, host, examples)
        except Exception as error:
            log.debug("`%s` cannot be read by %s.", step, way.__name__, exc_info=True)
            failures[step] = error
            # Logits that fail the self-test are not saved by reading their loss in another way.
            if way is _classifier:
                unsound.add(step)
        finally:
            load_state(module, before)
    reasons = "; ".join(f"in `{step}`, {describe(error)}" for step, error in failures.items())
    raise SetupError(
        f"No loss per example can be read from {type(module).__name__}: {reasons}. Pass {LOSS_FN} and "
        "depends on that example alone."
    ) from failures.get("training_step")


def self_test(scorer: Scorer, host: EvalModule, examples: Examples) -> Scorer:
    """Return the scorer if it is sound, and else raise `SetupError`.

    An example must get the same score twice, and in another batch, and scoring must not train the model.
    """
    before = state_of(host.module)

    def read(rows: tuple[int, ...], seed: int) -> np.ndarray:
        one_by_one = isinstance(scorer, OneByOne)
        batches = [scorer.alone(examples, row) for row in rows] if one_by_one else [examples.batch(rows)]
        examples.randomness.seed(seed)
        return scorer.score(host, batches)["score"]

    first, again, second = read(_FIRST, 0), read(_FIRST, 1), read(_SECOND, 2)
    if moved := changed(before, host.module):
        parameters = {name for name, _ in host.module.named_parameters()}
        if parameters & set(moved) or not _agree(first, again, host):
            raise SetupError(f"computing the loss changes {moved[0]}")
    if not _agree(first, again, host):
        raise SetupError("the same example gets another loss each time, so something is random even in eval mode")
    if not _agree(first[[0, 2]], second[[4, 1]], host):
        raise SetupError(_DEPENDS_ON_BATCH)
    return scorer


def _classifier(host: EvalModule, step: str, examples: Examples) -> Iterator[Scorer]:
    """Yield a `Classifier` if the step's classification losses all use the same label for each example."""
    batch = examples.batch(range(min(max(len(examples), 2), examples.batch_size, 16)))
    capture, loss = LossCapture(), None
    # The scorer leaves the step at the loss, so a failure after that does not matter.
    with suppress(Exception), torch.enable_grad():
        loss = run_step(host, step, batch.data, capture)
    labels = {}
    for index, call in enumerate(capture.calls):
        if call.function in MULTI_CLASS + BINARY:
            if (found := call.logits_and_labels(batch.size)) is not None:
                labels[index] = found[1]
            elif call.function in BINARY or not call.arguments["target"].is_floating_point():
                return
    # Auxiliary heads share the labels. Several tasks do not, and have no single error rate.
    if labels and all(torch.equal(label, labels[min(labels)]) for label in labels.values()):
        main = max(labels, key=lambda index: (_weight(loss, capture.calls[index].result), index))
        yield Classifier(step, main, heads=len(labels))


def _weight(loss: torch.Tensor | None, part: torch.Tensor) -> float:
    """The weight of a part in the total loss, as the derivative of one by the other. 0 if there is none."""
    if loss is None or not (loss.requires_grad and part.requires_grad):
        return 0.0
    (slope,) = torch.autograd.grad(loss, part, allow_unused=True, retain_graph=True)
    return 0.0 if slope is None else round(float(slope.sum()), 6)


def _reductions(host: EvalModule, step: str, examples: Examples) -> Iterator[Scorer]:
    """Yield `Reductions` if the loss is a fixed combination of means or sums over examples.

    A constant, such as a weight penalty, may be added. The weights are read by autograd on two batches, which must
    agree.
    """
    readings = []
    for rows in (_FIRST, _SECOND):
        capture = LossCapture()
        with torch.enable_grad():
            loss = run_step(host, step, examples.batch(rows).data, capture)
        if loss is None or not loss.requires_grad:
            return
        calls = {i: call for i, call in enumerate(capture.calls) if call.result.ndim == 0 and call.result.requires_grad}
        results = [call.result for call in calls.values()]
        slopes = torch.autograd.grad(loss, results, allow_unused=True) if calls else ()
        terms = {
            index: (float(slope), float(call.result.detach()))
            for (index, call), slope in zip(calls.items(), slopes, strict=True)
            if slope is not None and call.per_example(len(rows)) is not None
        }
        readings.append((float(loss.detach()), terms))
    (loss_a, terms_a), (loss_b, terms_b) = readings
    # A term that is equal on both batches is a weight penalty whose shape happens to fit.
    shared = [index for index in terms_a if index in terms_b and terms_a[index][1] != terms_b[index][1]]
    coefficients = []
    for index in shared:
        slope_a, slope_b = terms_a[index][0], terms_b[index][0]
        if math.isclose(slope_a, slope_b, rel_tol=1e-6):
            coefficients.append((index, slope_a))
        elif math.isclose(slope_a * len(_FIRST), slope_b * len(_SECOND), rel_tol=1e-6):
            coefficients.append((index, slope_a * len(_FIRST)))
        else:
            return
    rests = [loss - sum(terms[i][0] * terms[i][1] for i in shared) for loss, terms in readings]
    if coefficients and abs(rests[0] - rests[1]) <= 1e-5 * max(abs(loss_a), abs(loss_b)):
        yield Reductions(step, tuple(coefficients))


def _one_by_one(host: EvalModule, step: str, examples: Examples) -> Iterator[Scorer]:
    """Yield `OneByOne` if the loss of a batch behaves like a mean or a sum of its examples' own losses."""

    def loss(*rows: int) -> float:
        batch = examples.batch(rows)
        with torch.no_grad():
            return float(step_loss(host, step, batch))

    scorer = self_test(OneByOne(step, 1.0), host, examples)
    twos, threes = (np.array([loss(*[row] * count) for row in _SECOND]) for count in (2, 3))
    pairs = np.array(list(combinations(range(len(_SECOND)), 2)))
    together = np.array([loss(_SECOND[first], _SECOND[second]) for first, second in pairs])
    # A weighted mean, or the root of a mean, lies between its two parts.
    between = together.clip(twos[pairs].min(axis=1), twos[pairs].max(axis=1))
    if _agree(twos, threes, host) and _agree(together, between, host):
        yield scorer
    elif _agree(1.5 * twos, threes, host) and _agree(together, twos[pairs].mean(axis=1), host):
        yield OneByOne(step, 0.5)
    else:
        raise SetupError(_DEPENDS_ON_BATCH)


def _agree(first: np.ndarray, second: np.ndarray, host: EvalModule) -> bool:
    """Whether two sets of scores are equal up to the rounding of the model's device."""
    # Accelerators pick other kernels, and may use fewer bits, for other batch sizes.
    tolerance = 1e-3 if host.device.type == "cpu" else 1e-2
    scale = float(np.nanmax(np.abs(first), initial=0))
    return bool(np.allclose(first, second, rtol=tolerance, atol=tolerance * scale + 1e-6, equal_nan=True))
