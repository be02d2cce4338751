"""Measures the user's own model, with no retraining: after a fit, or on its own as `measure_model`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytorch_lightning import LightningModule

from gencallbacks._engines.jobs import JobRunner
from gencallbacks._errors import SetupError
from gencallbacks._examples.descriptions import check_descriptions, texts_by_index
from gencallbacks._examples.examples import Examples
from gencallbacks._examples.from_loader import examples_of, is_as_loaded, overlap
from gencallbacks._examples.heldout import NO_HELDOUT, Heldout, HeldoutSource, some_of
from gencallbacks._examples.streams import first_of_stream
from gencallbacks._loaders.spec import LoaderSpec
from gencallbacks._loaders.training_data import TrainingSource, groups_of
from gencallbacks._measure.layers import find_layers
from gencallbacks._measure.model_record import OwnData, record_model
from gencallbacks._measure.model_witnesses import WitnessSample
from gencallbacks._measure.unvisited import UnvisitedBatches
from gencallbacks._plan import PROBE_PAIRS
from gencallbacks._scoring.choose import choose_scorer
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.kept_module import KeptModule
from gencallbacks._scoring.loss_form import loss_form
from gencallbacks._scoring.sample_predictions import WHY_NO_PREDICTIONS, sample_predictions
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._state.weights import State, is_continuous
from gencallbacks._store.identity import model_folder
from gencallbacks._store.records import ModelRecord, Request
from gencallbacks._store.store import Store
from gencallbacks._study.checkpoint_selection import SelectedWeights
from gencallbacks._study.options import Options
from gencallbacks._study.readable_settings import Scalar
from gencallbacks._study.spec import check_loss_range
from gencallbacks._study.users_metric import check_metric
from gencallbacks._validation import local_path

# The most examples that are scored on each side where there is no study, whose cost would dwarf theirs.
SCORED = 5000
_STREAM = "Your training data has no index, so the first examples of a new pass stand for those that were trained on."


def model_store(options: Options, root: str | Path, weights: State) -> Store:
    """The folder of a model without a study: the user's `out`, or else one that is named after the weights."""
    if options.out:
        return Store(options.out)
    root = local_path("default_root_dir", root, "Set `out` to a local folder.")
    return Store(root / "generalization" / model_folder(weights))


def check_metric_of(options: Options, evaluator: EvalModule, scorer: Scorer, examples: Examples) -> None:
    """Raise `SetupError` unless the user's metric can be computed from this module's predictions."""
    if options.metric is not None:
        check_metric(options.metric, sample_predictions(evaluator, scorer, examples), WHY_NO_PREDICTIONS)


@dataclass(kw_only=True)
class OwnModel:
    """The user's module and its data. Its methods run their code, so call them through a `ScoringPlace`.

    Attributes:
        kept: The module.
        source: The training data.
        halfway: What was kept from its first epoch.
        seen: The number of examples in an epoch, for a loader that cannot tell.
        start: The initial weights, as far as they are known.
        trained: The examples in all steps of its fit on one device, if it was fitted here.
        weights: The trained weights.
        midway: The number of an earlier epoch, and the weights after it.
        shipped: The weights that the user goes on with.
        steering: What the held-out data has steered, and among how many candidates it chose.
    """

    options: Options
    kept: KeptModule
    source: TrainingSource
    heldout: HeldoutSource
    halfway: UnvisitedBatches = field(default_factory=UnvisitedBatches)
    seen: int = 0
    start: State = field(default_factory=dict)
    trained: int | None = None
    weights: State = field(default_factory=dict)
    midway: tuple[int, State] | None = None
    shipped: SelectedWeights = field(default_factory=lambda: SelectedWeights("given"))
    steering: tuple[str, int] = ("", 1)

    def check(self) -> None:
        """Raise `SetupError` for whatever would keep a model that is about to train from being measured."""
        heldout = Heldout(self.heldout, SCORED)
        if heldout.loader is None:
            raise SetupError(f"With `runs=0` your model is compared with held-out data, and {NO_HELDOUT}")
        # A pass over a stream could use it up.
        spec = self._spec()
        data = None if spec is None else self._data(spec, SCORED)[0]
        examples, overlaps = (heldout.examples, False) if data is None else (data.train, data.overlaps)
        with self._evaluating() as evaluator:
            find_layers(evaluator.module, self.options.layers)
            if examples is not None:
                scorer = choose_scorer(evaluator, examples, self.options.loss_fn, overlaps)
                self._check_options(evaluator, scorer, examples)

    def record(self, runner: JobRunner, stand_in: Callable[[], LightningModule] | None) -> ModelRecord:
        """The record for a study, which has found the scorer and the data. All examples are scored."""
        recorder, manifest, spec = runner.recorder, runner.manifest, runner.copies.data.users
        most = self.options.probe_pairs if manifest.budget_pairs is None else 2 * manifest.budget_pairs
        heldout = recorder.audited(manifest)
        audited = None if heldout is None else (recorder.pool.take(slice(2 * manifest.witnessed_pairs)), heldout)
        data = replace(self._data(spec, None)[0], outside=recorder.outside)
        # In the user's own process, the module that is scored may be theirs.
        with (
            self._evaluating(stand_in) as evaluator,
            runner.sped_up(evaluator) if self.kept.is_in_a_worker else nullcontext(),
        ):
            return self._record(evaluator, recorder.scorer, data, WitnessSample(most, audited=audited))

    def record_alone(self, settings: dict[str, Scalar]) -> tuple[ModelRecord, Request]:
        """The record of a model without a study, and what its analysis needs."""
        most = self.options.probe_pairs
        data, notes = self._data(self._spec(), max(SCORED, most))
        with self._evaluating() as evaluator:
            scorer = choose_scorer(evaluator, data.train, self.options.loss_fn, data.overlaps)
            form = loss_form(evaluator, scorer, data.train)
            self._check_options(evaluator, scorer, data.train)
            record = self._record(
                evaluator, scorer, data, WitnessSample(most, self.trained if most == PROBE_PAIRS else None)
            )
        request = Request(
            runs=0,
            loss=scorer.loss_name,
            classification=scorer.classification,
            loss_form=form,
            loss_range=self.options.loss_range and list(self.options.loss_range),
            settings={**settings, "examples": data.n},
            notes=notes,
            metric=self.options.metric_name,
        )
        return record, request

    def _check_options(self, evaluator: EvalModule, scorer: Scorer, examples: Examples) -> None:
        check_loss_range(self.options, scorer.classification)
        check_metric_of(self.options, evaluator, scorer, examples)
        check_descriptions(examples, self.options.describe)

    @contextmanager
    def _evaluating(self, stand_in: Callable[[], LightningModule] | None = None) -> Iterator[EvalModule]:
        """A copy of the module with the trained weights, ready to be scored."""
        with self.kept.evaluating(stand_in, self.weights) as evaluator:
            # The weights of a loss's terms are read by autograd, also from a model that was frozen for inference.
            if self.source.batches is None and not any(
                weight.requires_grad for weight in evaluator.module.parameters()
            ):
                for weight in filter(is_continuous, evaluator.module.parameters()):
                    weight.requires_grad_()
            yield evaluator

    def _record(self, evaluator: EvalModule, scorer: Scorer, data: OwnData, sample: WitnessSample) -> ModelRecord:
        shipped, (steered, candidates) = self.shipped, self.steering
        record = record_model(
            evaluator, scorer, data, self.options.layers, shipped.state, self.halfway, self.start, sample, self.midway
        )
        notes = [*record.notes, *filter(None, [shipped.note])]
        record = replace(record, heldout_digest=data.heldout.digest() if record.last_losses else "")
        audited = (record.audited or record.paired).get("train/index")
        if audited is not None:
            record = replace(record, described=texts_by_index(data.train, self.options.describe, audited))
        return replace(record, weights=shipped.weights, steering=steered, candidates=candidates, notes=notes)

    def _spec(self) -> LoaderSpec | None:
        try:
            return self.source.read(self.heldout.dataset)
        except SetupError:
            return None

    def _data(self, spec: LoaderSpec | None, limit: int | None) -> tuple[OwnData, list[str]]:
        """The examples to score, and notes on them."""
        plain, heldout = self.options.unaugmented_dataset, Heldout(self.heldout, limit)
        if spec is None:
            if self.options.groups is not None:
                raise SetupError("`groups` needs a training loader over a dataset that can be indexed.")
            train = first_of_stream(self.source.loader, limit or SCORED)
            return OwnData(train, max(self.seen, len(train)), heldout, as_trained=False, indexed=False), [_STREAM]
        (examples, notes), held = examples_of(spec, plain, self.heldout.dataset), heldout.examples
        data = OwnData(
            train=some_of(examples, limit),
            n=len(examples),
            heldout=heldout,
            augmented=examples.is_random(),
            as_trained=is_as_loaded(examples, spec),
            groups=groups_of(spec, self.options.groups),
            overlaps=held is not None and overlap(examples, held),
        )
        return data, notes
