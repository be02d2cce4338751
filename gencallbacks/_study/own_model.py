"""Measures the user's own model, with no retraining: after a fit, or on its own as `measure_model`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.private import datamodule_of
from gencallbacks._errors import SetupError, local_path, log
from gencallbacks._isolation.isolate import Isolation
from gencallbacks._plan import PROBE_PAIRS
from gencallbacks._record.any_loader import first_of_stream, indexed_spec
from gencallbacks._record.choose import choose_scorer
from gencallbacks._record.eval_module import EvalModule, evaluating
from gencallbacks._record.halfway import Halfway
from gencallbacks._record.heldout import NO_HELDOUT, Heldout, some_of
from gencallbacks._record.holders import Holders, copy_to_score
from gencallbacks._record.layers import find_layers
from gencallbacks._record.loader_examples import examples_of, is_as_loaded
from gencallbacks._record.own_model import OwnData, record_model
from gencallbacks._record.own_witnesses import Sample
from gencallbacks._record.recorder import Recorder
from gencallbacks._record.scorers import Scorer
from gencallbacks._store.identity import model_folder
from gencallbacks._store.records import Manifest, ModelRecord, Request
from gencallbacks._store.store import Store
from gencallbacks._study.options import Options
from gencallbacks._study.readable import Scalar
from gencallbacks._study.shipping import Shipped, shipped_weights, steering
from gencallbacks._study.spec import check_loss_range
from gencallbacks._train.attributes import DataAttributes
from gencallbacks._train.loaders import LoaderSpec
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.training_data import as_far_as_trained, groups_of, share_examples
from gencallbacks._train.weights import Emptied, State, is_continuous, load_state, state_of

# The most examples that are scored on each side where there is no study, whose cost would dwarf theirs.
SCORED = 5000
_ONE_PASS = "Your model's n counts the examples that one pass of your sampler draws on one device."
_STREAM = "Your training data has no index, so the first examples of a new pass stand for those that were trained on."


@dataclass
class OwnModel:
    """The user's module and its data.

    Attributes:
        loader: The training loader.
        halfway: What was kept from its first epoch.
        fitted_here: Whether the Trainer has trained it, so that its callbacks tell which weights are shipped.
        seen: The number of examples in an epoch, for a loader that cannot tell.
        resumed: Whether its fit went on from an earlier one.
        start: The initial weights, as far as they are known.
        trained: The examples in all steps of its fit on one device, if it was fitted here.
        weights: The trained weights, once `keep` has been called.
    """

    options: Options
    trainer: Trainer
    module: LightningModule
    loader: Any = None
    halfway: Halfway = field(default_factory=Halfway)
    fitted_here: bool = True
    seen: int = 0
    resumed: bool = False
    start: State = field(default_factory=dict)
    trained: int | None = None
    weights: State = field(default_factory=dict)
    _kept: tuple[LightningModule, Holders] | None = None
    _emptied: Emptied | None = None

    def keep(self) -> None:
        """Take a copy of the module as it is now. What is scored later is that copy."""
        self._kept = self._copy()
        self._emptied = None if self._kept is None else Emptied(self._kept[0], self.module)
        self.weights = state_of(self.module)

    def isolated(self) -> Isolation:
        """A place for the methods that run the user's code, where there is no study that has one."""
        return Isolation(self, around=self._preserving)

    def check(self) -> None:
        """Raise `SetupError` for whatever would keep a model that is about to train from being measured."""
        if (heldout := self._heldout(SCORED)).loader is None:
            raise SetupError(f"With `runs=0` your model is compared with held-out data, and {NO_HELDOUT}")
        find_layers(self.module, self.options.layers)
        # A pass over a stream could use it up, and scoring a module itself could change it.
        examples = heldout.examples if (spec := self._spec()) is None else self._data(spec, SCORED)[0].train
        if examples is not None and (copied := self._copy()) is not None:
            with evaluating(copied[0], self.trainer, copied[1]) as host:
                scorer = choose_scorer(host, examples, self.options.loss_fn)
            check_loss_range(self.options, scorer.classification)

    def record(
        self, recorder: Recorder, manifest: Manifest, spec: LoaderSpec, stand_in: Callable[[], LightningModule]
    ) -> ModelRecord:
        """The record for a study, which has found the scorer and the data. All examples are scored."""
        most = self.options.probe_pairs if manifest.budget_pairs is None else 2 * manifest.budget_pairs
        heldout = recorder.audited(manifest)
        audited = None if heldout is None else (recorder.pool.take(slice(2 * manifest.witnessed_pairs)), heldout)
        data = replace(self._data(spec, None)[0], outside=recorder.outside)
        with self.evaluating(stand_in) as host:
            return self._record(host, recorder.scorer, data, Sample(most, audited=audited))

    def record_alone(self, settings: dict[str, Scalar]) -> tuple[ModelRecord, Request]:
        """The record of a model without a study, and what its analysis needs."""
        most = self.options.probe_pairs
        data, notes = self._data(self._spec(), max(SCORED, most))
        with self.evaluating() as host:
            scorer = choose_scorer(host, data.train, self.options.loss_fn)
            check_loss_range(self.options, scorer.classification)
            record = self._record(host, scorer, data, Sample(most, self.trained if most == PROBE_PAIRS else None))
        request = Request(
            runs=0,
            loss=scorer.loss_name,
            classification=scorer.classification,
            loss_range=self.options.loss_range and list(self.options.loss_range),
            settings={**settings, "examples": data.n},
            notes=notes,
        )
        return record, request

    def store(self, root: str | Path) -> Store:
        """The folder of a model without a study: the user's `out`, or else one that is named after the weights."""
        if self.options.out:
            return Store(self.options.out)
        root = local_path("default_root_dir", root, "Set `out` to a local folder.")
        return Store(root / "generalization" / model_folder(self.weights))

    @contextmanager
    def evaluating(self, stand_in: Callable[[], LightningModule] | None = None) -> Iterator[EvalModule]:
        """The kept copy, ready to be scored. Without one it is a stand-in, or else the module, which is restored."""
        module, holders = self._kept or (stand_in() if stand_in else self.module, Holders())
        with ExitStack() as stack:
            stack.callback(load_state, module, state_of(module) if module is self.module else {})
            if self._emptied is not None:
                stack.enter_context(self._emptied.allocated())
            load_state(module, self.weights)
            yield stack.enter_context(evaluating(module, self.trainer, holders))

    def _record(self, host: EvalModule, scorer: Scorer, data: OwnData, sample: Sample) -> ModelRecord:
        shipped = shipped_weights(self.trainer, host.module) if self.fitted_here else Shipped("given")
        steered, candidates = steering(self.trainer, data.heldout, self.resumed) if self.fitted_here else ("", 1)
        record = record_model(host, scorer, data, self.options.layers, shipped.state, self.halfway, self.start, sample)
        notes = [*record.notes, *filter(None, [shipped.note])]
        record = replace(record, heldout_digest=data.heldout.digest() if record.last_losses else "")
        return replace(record, weights=shipped.weights, steering=steered, candidates=candidates, notes=notes)

    def _spec(self) -> LoaderSpec | None:
        spec = indexed_spec(self.loader)
        return as_far_as_trained(self.trainer, spec) if spec is not None and self.fitted_here else spec

    def _data(self, spec: LoaderSpec | None, limit: int | None) -> tuple[OwnData, list[str]]:
        """The examples to score, and notes on them."""
        plain, heldout = self.options.unaugmented_dataset, self._heldout(limit)
        if spec is None:
            if self.options.groups is not None:
                raise SetupError("`groups` needs a training loader over a dataset that can be indexed.")
            train = first_of_stream(self.loader, limit or SCORED)
            return OwnData(train, max(self.seen, len(train)), heldout, as_trained=False, indexed=False), [_STREAM]
        (examples, notes), held = examples_of(spec, plain), heldout.examples
        data = OwnData(
            train=some_of(examples, limit),
            n=len(examples),
            heldout=heldout,
            augmented=examples.is_random(),
            as_trained=is_as_loaded(examples, spec),
            groups=groups_of(spec, self.options.groups),
            overlaps=held is not None
            and any(
                share_examples((each.dataset, each.indices), (held.dataset, held.indices)) for each in (spec, examples)
            ),
        )
        return data, [*notes, *([_ONE_PASS] if spec.from_one_pass else [])]

    def _heldout(self, limit: int | None) -> Heldout:
        return Heldout(self.trainer, self.options.test_loader, limit)

    def _copy(self) -> tuple[LightningModule, Holders] | None:
        try:
            module, holders = copy_to_score(self.module, self.trainer)
        except Exception:
            log.debug("The module cannot be copied.", exc_info=True)
            return None
        if self.fitted_here:
            return module, holders
        # The weights of a loss's terms are read by autograd, also from a model that was frozen for inference.
        if not any(weight.requires_grad for weight in module.parameters()):
            for weight in filter(is_continuous, module.parameters()):
                weight.requires_grad_()
        # An earlier fit's average is not of the weights that were given.
        return module, Holders()

    @contextmanager
    def _preserving(self) -> Iterator[None]:
        """Put back the user's random state and their data's attributes when the block ends."""
        options, trainer = self.options, self.trainer
        data = (self.loader, trainer.val_dataloaders, options.test_loader, options.unaugmented_dataset)
        with ExitStack() as stack, Randomness(*data, datamodule_of(trainer), self.module, options.loss_fn).preserved():
            stack.callback(DataAttributes(*data, datamodule_of(trainer)).put_back)
            yield
