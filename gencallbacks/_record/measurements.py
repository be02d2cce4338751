"""The table of what is measured on each trained run, once the reference is there. Results are stored by their names."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import torch

from gencallbacks._errors import SetupError, describe, log
from gencallbacks._estimators.norms import log_spectral_product
from gencallbacks._estimators.sketch import sketch
from gencallbacks._groups import by_pair
from gencallbacks._plan import MIN_RUNS, Job, Plan
from gencallbacks._record import activations
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.gradient_check import WrongGradient
from gencallbacks._record.gradients import Gradients, NoGradient
from gencallbacks._record.layers import LayerSpec
from gencallbacks._record.scorers import Scorer
from gencallbacks._record.stitch import FITTED_EXAMPLES, Stitcher
from gencallbacks._record.swap import Prober
from gencallbacks._store.arrays import Arrays
from gencallbacks._store.records import END, Manifest, Reference
from gencallbacks._train.memory import free_bytes, raise_if_out_of_memory
from gencallbacks._train.weights import as_array, as_real, load_state, tensors

ACTIVATION_RUNS = 3
_KEPT_BYTES = 2**29
_EXACT_SIZE = 2**16
_SKETCH_WIDTH = 2**14
_REASON_LENGTH = 300


@dataclass(frozen=True)
class Model:
    """A job's weights, on the device: at a checkpoint's `epoch`, or with None when its training ended."""

    job: Job
    epoch: int | None
    weights: Mapping[str, torch.Tensor]


class Context:
    """What the measurements of all runs share. It lives as long as its process, so its caches do too.

    Attributes:
        layers: The layers, as the reference has found them.
        reference_weights: The trained reference's, on the device. Earlier epochs are measured against these too, so
            that the points of a curve can be compared.
        curve: The pool's first examples, on which checkpoints are measured.
        probed: Those on which layers are probed.
        activated: Those on which activations are read.
        logged: The failures whose traceback is in the log. Most recur in every run.
    """

    def __init__(
        self, reference: Reference, scorer: Scorer, pool: Examples, manifest: Manifest, device: torch.device
    ) -> None:
        self.reference, self.digest, self.scorer, self.manifest = reference, reference.digest, scorer, manifest
        self.layers = [LayerSpec.from_dict(layer) for layer in reference.layers]
        self.reference_weights = on_device(reference.state, device)
        self.pool, self.curve = pool, pool.first(2 * manifest.curve_pairs)
        self.probed = pool.first(2 * (manifest.budget_pairs or manifest.probe_pairs))
        self.activated = activations.examples_in(pool, budgeted=manifest.budget_pairs is not None)
        self.logged: set[str] = set()
        self._stitcher: Stitcher | None = None
        self._curve_probed = self.probed.first(2 * manifest.curve_pairs)
        self._probers: dict[Examples, Prober] = {}

    def stitcher(self, host: EvalModule) -> Stitcher:
        """What stitches runs to the reference, which the host must hold."""
        if self._stitcher is None:
            fitted = self.activated if self.pool.sizes is None else self.pool.take(slice(FITTED_EXAMPLES))
            self._stitcher = Stitcher(host, self.scorer, self.layers, fitted, self.reference_weights)
        return self._stitcher

    def probed_for(self, model: Model) -> Examples:
        return self.probed if model.epoch is None else self._curve_probed

    def prober(self, host: EvalModule, examples: Examples) -> Prober:
        """What probes layers on these examples in the reference, which the host must hold."""
        if examples not in self._probers:
            try:
                skippable = self.stitcher(host).skippable
            except Exception as error:
                # The stitches report it. Probes then run from the input.
                raise_if_out_of_memory(error)
                skippable = set()
            room = min(free_bytes(host.device) // 8, _KEPT_BYTES)
            few = examples.first(max(examples.step_size, 64)) if self.manifest.budget_pairs else None
            arguments = (self.reference_weights, skippable, room, few)
            self._probers[examples] = Prober(self.scorer, self.layers, examples, *arguments)
        return self._probers[examples]

    @cached_property
    def gradients(self) -> Gradients:
        return Gradients(self.scorer, self.layers, self.pool, self.reference_weights)


@dataclass(frozen=True)
class Measurement:
    """One entry of `MEASUREMENTS`.

    Attributes:
        measure: Gets a group of models and a module to load them into, and gives each model's arrays by name.
        applies: Whether a model belongs in that group.
        gives: The name of its main array or group of arrays. If it fails, the reason is stored under that name.
        title: What it measures, for the note on such a failure.
    """

    measure: Callable[[Sequence[Model], EvalModule, Context], Iterable[Arrays]]
    applies: Callable[[Model, Context], bool]
    gives: str = ""
    title: str = "an optional figure"


def measure_all(
    models: Sequence[Model], host: EvalModule, context: Context
) -> tuple[dict[int | None, dict[str, np.ndarray]], list[list[str]]]:
    """One job's arrays by epoch, and its `Record.failures`. A measurement that fails costs only its own arrays."""
    found: dict[int | None, dict[str, np.ndarray]] = {}
    failures = []
    if models:
        _check_host(host, models[0], context)
    for measurement in MEASUREMENTS:
        if group := [model for model in models if measurement.applies(model, context)]:
            try:
                for model, arrays in zip(group, measurement.measure(group, host, context), strict=True):
                    found.setdefault(model.epoch, {}).update(arrays)
            except Exception as error:
                raise_if_out_of_memory(error)
                failures.append([measurement.gives, reason := _reason(measurement, error)])
                if reason not in context.logged:
                    context.logged.add(reason)
                    log.warning("The study goes on without %s.", measurement.title, exc_info=True)
    return found, failures


def _check_host(host: EvalModule, model: Model, context: Context) -> None:
    """Refuse a module that is not the study's. That is no failure of one measurement, and the user can mend it."""
    load_state(host.module, context.reference_weights)
    live = tensors(host.module)
    for name in (name for layer in context.layers for name in layer.weights):
        if name in model.weights and name not in live:
            raise SetupError(f"The study's runs have the weight {name}, and this module has not. Use the same model.")


def _reason(measurement: Measurement, error: Exception) -> str:
    """Why a measurement is missing, as a sentence that starts in lower case."""
    cause = " ".join((str(error) if isinstance(error, WrongGradient) else describe(error)).split())
    cause = cause if len(cause) <= _REASON_LENGTH else f"{cause[:_REASON_LENGTH]} ..."
    return f"{measurement.title} could not be measured ({cause})."


def on_device(state: Arrays, device: torch.device) -> dict[str, torch.Tensor]:
    """A state as tensors on the device, with pairs of reals in place of complex numbers."""
    return {name: as_real(torch.as_tensor(array, device=device)) for name, array in state.items()}


def stored_size(parameters: int) -> int:
    """How many numbers are stored for a layer of this size."""
    return parameters if parameters <= _EXACT_SIZE else _SKETCH_WIDTH


def _weights(models: Sequence[Model], host: EvalModule, context: Context) -> Iterator[Arrays]:
    """Gives "weights/<layer>": the layer's flat parameters, or for a large layer a sketch that keeps distances."""
    for model in models:
        found = {}
        for layer in context.layers:
            flat = np.concatenate([as_array(model.weights[name]).reshape(-1) for name in layer.weights])
            found[f"weights/{layer.name}"] = flat if len(flat) <= _EXACT_SIZE else sketch(flat[None], _SKETCH_WIDTH)[0]
        yield found


def _scores(models: Sequence[Model], host: EvalModule, context: Context) -> Iterator[Arrays]:
    """Gives "score" and "loss" at a checkpoint, [pairs, 2]. The final ones need no reference, and are taken before."""
    for model in models:
        load_state(host.module, model.weights)
        scores = context.scorer.score(host, context.curve)
        yield {name: by_pair(scores[name], scores["labelled"], context.curve.sizes) for name in ("score", "loss")}


def _gradient_projections(models: Sequence[Model], host: EvalModule, context: Context) -> Sequence[Arrays]:
    """Gives "witness" and "gradient_norm", for all models in one pass: the gradients are what takes the time."""
    load_state(host.module, context.reference_weights)
    with suppress(NoGradient):
        return context.gradients.project(host, [model.weights for model in models])
    return [{}] * len(models)


def _dropped_gradient(models: Sequence[Model], host: EvalModule, context: Context) -> Sequence[Arrays]:
    """Gives "dropped_norm", [1]: at a twin, the gradient norm of the example that its run trained on and it did not."""
    (twin,), manifest = models, context.manifest
    plan = Plan(manifest.size, manifest.n, MIN_RUNS, manifest.twins, manifest.repeats, manifest.seed)
    pair = plan.flipped(twin.job)
    dropped = context.pool.take(np.array([2 * pair + 1 - int(plan.coins(twin.job)[pair])]))
    load_state(host.module, twin.weights)
    with suppress(NoGradient):
        norm = Gradients(context.scorer, context.layers, dropped, twin.weights).norm_of_first(host)
        return [{"dropped_norm": np.array([norm])}]
    return [{}]


def _activation_information(models: Sequence[Model], host: EvalModule, context: Context) -> Iterator[Arrays]:
    """Gives "chain", [layers + 1, examples]: what each layer's output tells about the input."""
    for model in models:
        load_state(host.module, model.weights)
        examples = context.activated if model.epoch is None else context.curve.one_per_group()
        chain = activations.Chain(host, context.scorer, context.layers, examples)
        yield {"chain": chain.terms(context.reference.final["cells"][: len(examples)], model.job.run)}


def _probes(models: Sequence[Model], host: EvalModule, context: Context) -> Iterator[Arrays]:
    """Gives "probes", [layers, pairs, 2], the reference's scores with one layer from the model, and their mean loss."""
    load_state(host.module, context.reference_weights)
    for examples, group in groupby(models, context.probed_for):
        for swaps in context.prober(host, examples).probes(host, [model.weights for model in group]):
            probes = [by_pair(each["score"], each["labelled"], examples.sizes) for each in swaps]
            losses = [each["loss"][each["labelled"]].mean() for each in swaps]
            yield {"probes": np.stack(probes), "swapped_loss": np.array(losses)}


def _stitches(models: Sequence[Model], host: EvalModule, context: Context) -> Iterator[Arrays]:
    """Gives "stitched", [layers, pairs, 2], the scores with the model's layers up to each, and "stitch_obstacles"."""
    load_state(host.module, context.reference_weights)
    stitcher = context.stitcher(host)
    for model in models:
        yield {"stitched": stitcher.scores(host, model.weights, context.probed), "stitch_obstacles": stitcher.obstacles}


def _spectral_norms(models: Sequence[Model], host: EvalModule, context: Context) -> Iterator[Arrays]:
    """Gives "spectral", [1]: the sum of log10 of the weight matrices' spectral norms."""
    names = [name for layer in context.layers for name in layer.weights]
    return ({"spectral": log_spectral_product([as_array(model.weights[n]) for n in names])} for model in models)


def _is_run(model: Model, context: Context) -> bool:
    """Whether it is a run, as opposed to a twin or repeat. The model of `END` is only there for its activations."""
    return model.job.kind == "run" and model.epoch != END


def _is_checkpoint(model: Model, context: Context) -> bool:
    return _is_run(model, context) and model.epoch is not None


def _is_among_first_runs(model: Model, context: Context) -> bool:
    return _is_run(model, context) and model.epoch is None and model.job.run <= MIN_RUNS


def _is_probed(model: Model, context: Context) -> bool:
    return _is_run(model, context) and not context.reference.diverged and bool(context.layers)


def _is_twin_of_one_example(model: Model, context: Context) -> bool:
    """With groups a twin exchanges many examples, and one gradient does not describe them."""
    return model.job.kind == "twin" and model.epoch is None and context.pool.sizes is None and bool(context.layers)


def _is_stitched(model: Model, context: Context) -> bool:
    return _is_probed(model, context) and model.epoch is None


def _keeps_weights(model: Model, context: Context) -> bool:
    """At checkpoints, weights are kept only for the distance between a twin and its run."""
    compared = model.job.kind == "twin" or model.job.run <= context.manifest.twins
    return model.epoch is None or (compared and model.epoch != END)


def _has_activations(model: Model, context: Context) -> bool:
    most = ACTIVATION_RUNS if model.epoch is None else 1
    return model.job.kind == "run" and model.job.run <= most and "cells" in context.reference.final


MEASUREMENTS = (
    Measurement(_weights, _keeps_weights, "weights", "the layers' weights"),
    Measurement(_gradient_projections, _is_probed, "gradient_norm", "the gradients"),
    Measurement(_dropped_gradient, _is_twin_of_one_example, "dropped_norm", "the twins' gradients"),
    Measurement(_scores, _is_checkpoint, "score", "the scores at earlier epochs"),
    Measurement(_activation_information, _has_activations, "chain", "the activations"),
    Measurement(_probes, _is_probed, "probes", "the layers' probes"),
    Measurement(_stitches, _is_stitched, "stitched", "the information in the first layers"),
    Measurement(_spectral_norms, _is_among_first_runs, "spectral", "the spectral norms"),
)
