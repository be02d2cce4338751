"""The table of what is measured on each trained copy. Results are stored by their names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from gencallbacks._errors import describe, log
from gencallbacks._estimators.norms import log_spectral_product
from gencallbacks._estimators.sketch import sketch
from gencallbacks._examples.examples import Examples
from gencallbacks._groups import by_pair
from gencallbacks._measure.gradient_check import WrongGradient
from gencallbacks._measure.gradients import Projector, checked_gradient_norms, examples_for, gradient_norms
from gencallbacks._measure.layers import LayerSpec
from gencallbacks._measure.users_measure import measure_module
from gencallbacks._measure.witnessing import with_batches_for_gradients, witness_arrays
from gencallbacks._plan import MIN_RUNS, TWINS_FOR_PREDICTIONS, Job, Plan
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._state.memory import raise_if_out_of_memory
from gencallbacks._state.weights import load_state, real_array
from gencallbacks._store.arrays import Arrays, under
from gencallbacks._store.pool_arrays import BY_PAIR, pairs_with_probabilities, prediction_arrays
from gencallbacks._store.records import END, Manifest
from gencallbacks._witness.autograd import NoGradient

_EXACT_SIZE = 2**16
_SKETCH_WIDTH = 2**14
_REASON_LENGTH = 300


@dataclass
class MeasurementContext:
    """What the measurements of all runs share. It lives as long as its process, so its caches do too.

    Attributes:
        start: The initial weights.
        audited: The held-out examples of the audit of the user's model, if there is one.
        measure: The user's own measurement.
        witnessed: The pool's first examples, and then the `audited` ones, in batches that suit a backward pass.
        logged: The failures whose traceback is in the log. Most recur in every run.
    """

    plan: Plan
    manifest: Manifest
    pool: Examples
    start: Arrays
    audited: Examples | None
    measure: Callable[..., object] | None = None
    witnessed: list[Examples] = field(default_factory=list)
    projector: Projector | None = None
    logged: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.curve = self.pool.first(2 * self.manifest.curve_pairs)


@dataclass(frozen=True)
class MeasuredModel:
    """A job's weights at a checkpoint's `epoch`, or with None when its training ended, and how to measure them.

    Attributes:
        parameters: The number of weights in its layers.
        scores_outside: Whether it gives finite losses on the user's held-out data.
        has_probabilities: Whether its predictions on the whole pool were taken with its scores.
    """

    job: Job
    epoch: int | None
    weights: Arrays
    layers: Sequence[LayerSpec]
    scorer: Scorer
    parameters: int
    scores_outside: bool
    has_probabilities: bool = False


@dataclass(frozen=True)
class Measurement:
    """One entry of `MEASUREMENTS`.

    Attributes:
        measure: Gets a model and a module that holds its weights, and gives arrays by name. It leaves the weights.
        applies: Whether a model gets it.
        gives: The name of its main array or group of arrays. If it fails, the reason is stored under that name.
        title: What it measures, for the note on such a failure.
    """

    measure: Callable[[MeasuredModel, EvalModule, MeasurementContext], Arrays]
    applies: Callable[[MeasuredModel, MeasurementContext], bool]
    gives: str = ""
    title: str = "an optional figure"

    def why_missing(self, error: Exception) -> str:
        """The reason after a failure, as a sentence that starts in lower case."""
        cause = " ".join((str(error) if isinstance(error, WrongGradient) else describe(error)).split())
        cause = cause if len(cause) <= _REASON_LENGTH else f"{cause[:_REASON_LENGTH]} ..."
        return f"{self.title} could not be measured ({cause})."


def measure_all(
    models: Sequence[MeasuredModel], evaluator: EvalModule, context: MeasurementContext
) -> tuple[dict[int | None, dict[str, np.ndarray]], list[list[str]]]:
    """One job's arrays by epoch, and its `Record.failures`. A measurement that fails costs only its own arrays.

    The models are loaded into the evaluator in turn, so the device never holds two.
    """
    found: dict[int | None, dict[str, np.ndarray]] = {}
    failures: dict[str, str] = {}
    for model in models:
        load_state(evaluator.module, model.weights)
        for measurement in MEASUREMENTS:
            if measurement.gives in failures or not measurement.applies(model, context):
                continue
            try:
                found.setdefault(model.epoch, {}).update(measurement.measure(model, evaluator, context))
            except NoGradient:
                log.debug("The score has no gradient, so there are no %s.", measurement.gives)
            except Exception as error:
                raise_if_out_of_memory(error)
                reason = failures[measurement.gives] = measurement.why_missing(error)
                if reason not in context.logged:
                    context.logged.add(reason)
                    log.warning("The study goes on without %s.", measurement.title, exc_info=True)
    return found, [list(failure) for failure in failures.items()]


def stored_size(parameters: int) -> int:
    """How many numbers are stored for a layer of this size."""
    return parameters if parameters <= _EXACT_SIZE else _SKETCH_WIDTH


def _weights(model: MeasuredModel, evaluator: EvalModule, context: MeasurementContext) -> Arrays:
    """Gives "weights/<layer>": the layer's flat parameters, or for a large layer a sketch that keeps distances."""
    found = {}
    for layer in model.layers:
        flat = np.concatenate([real_array(model.weights[name]).reshape(-1) for name in layer.weights])
        found[f"weights/{layer.name}"] = flat if len(flat) <= _EXACT_SIZE else sketch(flat[None], _SKETCH_WIDTH)[0]
    return found


def _scores(model: MeasuredModel, evaluator: EvalModule, context: MeasurementContext) -> Arrays:
    """Gives a checkpoint's "score" and "loss", [pairs, 2], and its predictions. The final ones are taken earlier."""
    scores = model.scorer.score(evaluator, context.curve, model.scorer.with_predictions(len(context.pool)))
    means = {name: by_pair(scores[name], scores["labelled"], context.curve.sizes) for name in BY_PAIR if name in scores}
    return {**means, **prediction_arrays(scores)}


def _witnesses(model: MeasuredModel, evaluator: EvalModule, context: MeasurementContext) -> Arrays:
    """Gives "witnesses/<layer>", [3, pairs, 2], and under "audited/<digest>/" what the audit needs of held-out data."""
    if not context.witnessed:
        sets = [context.pool.first(2 * context.manifest.witnessed_pairs), *filter(None, [context.audited])]
        context.witnessed = with_batches_for_gradients(evaluator, model.scorer, sets)
    sets = context.witnessed if model.scores_outside else context.witnessed[:1]
    if model.epoch is not None:
        sets = [sets[0].first(2 * context.manifest.curve_pairs)]
    pool, *outside = witness_arrays(evaluator, model.scorer, model.layers, context.start, sets)
    found = {
        f"witnesses/{layer}": by_pair(values.T, pool["labelled"], sets[0].sizes)
        for layer, values in under(pool, "witnesses/").items()
    }
    if outside and context.audited is not None:
        writes = {f"witnesses/{layer}": values[:, :1] for layer, values in under(outside[0], "witnesses/").items()}
        kept = {"outputs": outside[0]["outputs"], **writes}
        found.update({f"audited/{context.audited.digest()}/{name}": values for name, values in kept.items()})
    return found


def _probabilities(model: MeasuredModel, evaluator: EvalModule, context: MeasurementContext) -> Arrays:
    """Gives "probabilities", [rows, classes]: a classifier's predictions on the pool's first rows."""
    pool = context.pool
    first = pool.first(2 * pairs_with_probabilities(context.plan.n, len(pool), model.scorer.classes))
    return model.scorer.score(evaluator, first, ["probabilities"])


def _users_own(model: MeasuredModel, evaluator: EvalModule, context: MeasurementContext) -> Arrays:
    """Gives "measured/<name>" for each result of the user's `measure`."""
    assert context.measure is not None
    return measure_module(context.measure, evaluator, context.pool, context.plan, model.job)


def _projections(model: MeasuredModel, evaluator: EvalModule, context: MeasurementContext) -> Arrays:
    """Gives "projection", the weights' change times some examples' gradients at the start, and "projection_norm",
    those gradients' lengths. Both are [layers, pairs, 2]."""
    if context.projector is None or context.projector.layers != model.layers:
        examples = context.pool.one_per_group().take(slice(examples_for(model.parameters, context.manifest.lean)))
        context.projector = Projector(model.layers, examples, context.start)
    found = np.reshape(context.projector.project(evaluator, model.scorer, model.weights), (2, len(model.layers), -1, 2))
    return {"projection_norm": found[0], "projection": found[1]} if np.isfinite(found).all() else {}


def _gradient_norms(model: MeasuredModel, evaluator: EvalModule, context: MeasurementContext) -> Arrays:
    """Gives "gradient_norm", [layers, examples], at the trained weights. Each of the first runs has other examples."""
    pool, count = context.pool.one_per_group(), examples_for(model.parameters, context.manifest.lean) // MIN_RUNS
    examples = pool.take(np.unique((np.arange(count) + count * (model.job.run - 1)) % len(pool)))
    norms = checked_gradient_norms(evaluator, model.scorer, model.layers, examples, model.weights)
    return {"gradient_norm": norms} if np.isfinite(norms).all() else {}


def _dropped_gradient(twin: MeasuredModel, evaluator: EvalModule, context: MeasurementContext) -> Arrays:
    """Gives "dropped_norm", [1]: at a twin, the gradient norm of the example that its run trained on and it did not."""
    pair = context.plan.flipped(twin.job)
    dropped = context.pool.take(np.array([2 * pair + 1 - int(context.plan.coins(twin.job)[pair])]))
    return {"dropped_norm": np.linalg.norm(gradient_norms(evaluator, twin.scorer, twin.layers, dropped), axis=0)}


def _spectral_norms(model: MeasuredModel, evaluator: EvalModule, context: MeasurementContext) -> Arrays:
    """Gives "spectral", [1]: the sum of log10 of the weight matrices' spectral norms."""
    names = [name for layer in model.layers for name in layer.weights]
    return {"spectral": log_spectral_product([real_array(model.weights[name]) for name in names])}


def _is_run_with_layers(model: MeasuredModel, context: MeasurementContext) -> bool:
    """Whether it is a run, as opposed to a twin or repeat, and has a layer."""
    return model.job.kind == "run" and bool(model.layers)


def _is_witnessed(model: MeasuredModel, context: MeasurementContext) -> bool:
    return _is_run_with_layers(model, context) and (model.epoch is None or not context.manifest.lean)


def _is_projected(model: MeasuredModel, context: MeasurementContext) -> bool:
    """The model of `END` is only there for its witnesses."""
    return _is_witnessed(model, context) and model.epoch != END and _affords_gradients(model, context)


def _affords_gradients(model: MeasuredModel, context: MeasurementContext) -> bool:
    return examples_for(model.parameters, context.manifest.lean) > 0


def _has_gradient_norms(model: MeasuredModel, context: MeasurementContext) -> bool:
    return _is_among_first_runs(model, context) and _affords_gradients(model, context)


def _is_checkpoint(model: MeasuredModel, context: MeasurementContext) -> bool:
    return model.job.kind == "run" and model.epoch not in (None, END)


def _is_among_first_runs(model: MeasuredModel, context: MeasurementContext) -> bool:
    return _is_run_with_layers(model, context) and model.epoch is None and model.job.run <= MIN_RUNS


def _is_twin_of_one_example(model: MeasuredModel, context: MeasurementContext) -> bool:
    """With groups a twin exchanges many examples, and one gradient does not describe them."""
    return model.job.kind == "twin" and model.epoch is None and context.pool.sizes is None and bool(model.layers)


def _keeps_weights(model: MeasuredModel, context: MeasurementContext) -> bool:
    """At checkpoints, weights are kept only for the distance between a twin and its run."""
    compared = model.job.kind == "twin" or model.job.run <= context.manifest.twins
    return model.epoch is None or (compared and model.epoch != END)


def _keeps_probabilities(model: MeasuredModel, context: MeasurementContext) -> bool:
    kinds = ("run", "twin") if context.plan.twins >= TWINS_FOR_PREDICTIONS else ("run",)
    return (
        model.scorer.classification and model.epoch is None and model.job.kind in kinds and not model.has_probabilities
    )


def _is_measured_by_the_user(model: MeasuredModel, context: MeasurementContext) -> bool:
    return context.measure is not None and model.job.kind == "run" and model.epoch is None


USERS_OWN = Measurement(_users_own, _is_measured_by_the_user, "measured", "your `measure`")
MEASUREMENTS = (
    Measurement(_weights, _keeps_weights, "weights", "the layers' weights"),
    Measurement(_scores, _is_checkpoint, "score", "the scores at earlier epochs"),
    Measurement(_witnesses, _is_witnessed, "witnesses", "the layers' witnesses"),
    Measurement(_probabilities, _keeps_probabilities, "probabilities", "the predicted probabilities"),
    Measurement(_projections, _is_projected, "projection", "the gradients at the start"),
    Measurement(_gradient_norms, _has_gradient_norms, "gradient_norm", "the gradients"),
    Measurement(_dropped_gradient, _is_twin_of_one_example, "dropped_norm", "the twins' gradients"),
    Measurement(_spectral_norms, _is_among_first_runs, "spectral", "the spectral norms"),
    USERS_OWN,
)
