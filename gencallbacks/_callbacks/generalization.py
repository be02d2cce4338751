"""The callback that does the whole job."""

import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.namespaces import Callback
from gencallbacks._compat.private import batches_done, is_spawned
from gencallbacks._errors import SetupError, describe, log, warn
from gencallbacks._plan import CHECKPOINTS, PROBE_PAIRS
from gencallbacks._report.file import load_report
from gencallbacks._report.report import FILE, Report
from gencallbacks._show.progress import say
from gencallbacks._study.error_log import ERROR_FILE
from gencallbacks._study.fit_end import after_the_fit
from gencallbacks._study.options import Options
from gencallbacks._study.studied_fit import StudiedFit
from gencallbacks._study.watched_fit import WatchedFit
from gencallbacks._terminal import verbosity
from gencallbacks._workers.worker import stop_spare_workers

_FITTED_BEFORE = (
    "This module has gradients, so it seems to have been fitted before. If that was on the same examples, copies "
    "start from weights that have seen their held-out examples, and every figure is too low."
)


class GeneralizationCallback(Callback):
    """When the training ends, reports on your model, and then retrains copies to see how the learner generalizes.

    Each copy, or run, trains on a random half of your data and is scored on the other half. Your own training is not
    changed: copies run in another process, and cannot reach your files, servers, W&B run or model.

    Each argument is an attribute of the same name. They are read again when a fit starts.

    Args:
        runs: The number of resampled trainings, at least 4. The report says when more would change an answer. With 0
            nothing is retrained, and the report is on your own model alone.
        n: The size of each one's training set. By default half of the training data.
        twins: How many runs are trained again with one example exchanged. How far that moves the weights is the upper
            end of the transport cost, which gets an interval from 30 twins. With 32 there is also their cost in
            function space. Each twin costs one training.
        repeats: How often each of the first four runs is repeated with another seed, for the direct estimate.
        seed: Fixes which examples each run trains on, and each run's own seed.
        out: The study's folder. By default `<default_root_dir>/generalization/<fingerprint>`.
        max_time: The most time to spend on runs, such as "30m" or a number of seconds. None for no limit. The first
            four runs may overrun it by half, and a copy that hangs is ended at twice the time.
        defer: Wait for `run()` instead of starting when the fit ends.
        loss_fn: `loss_fn(module, batch)` gives one loss per example. By default it is read from `training_step`.
        loss_range: (low, high), to which a loss other than the 0-1 error is clipped. By default nothing is, but for the
            bounds, which need a range.
        unaugmented_dataset: The training set, in the same order, without random transforms. By default it gets the
            transforms of the held-out set.
        test_loader: Held-out data, for the gap of your own model and to check the study against. By default the
            validation loader.
        eta: A contraction to assume, in (0, 1]: one number, or one per layer.
        layers: Name patterns that choose the layers, or a dict from a name to the patterns that it groups.
        model_factory: Builds a new module, for one that needs an attribute which cannot be pickled.
        loader_factory: Turns a dataset into a training loader, for a loader that cannot be resampled.
        match: Whether copies take as many "epochs" or as many "steps" as your training. "auto" takes the steps if a
            schedule counts them, or if your fit is short and was still learning halfway.
        copy_callbacks: The class names of callbacks that copies get although they are known only to log, show or save.
            They get all others anyway.
        replay: Train one more copy on all the data, to check that copies train as the original does.
        strict: Raise, instead of warning, if the study fails or is interrupted after your training.
        engine: How and where copies are trained: "lightning", "tuned", "loop", "stacked", "workers" or "ray".
            "auto" takes the fastest one that trains as your own fit does.
        workers: The most worker processes or Ray tasks at a time. By default one per core, and up to four on a
            GPU. Other GPUs than yours are used only with `engine="workers"`, by one worker each.
        checkpoints: At how many epochs runs are measured, the last included, or a list of earlier epochs.
        probe_pairs: The most pairs of examples on which the information is measured, and with `runs=0` the most
            training examples that are audited. At its default, a short training gets fewer, and none at the
            checkpoints, to keep measuring cheap.
        vc_dimension: A classifier's VC dimension, if you know it, for the worst-case bound.
        validate: Whether copies run your validation. By default only the fast engines leave it out, where it
            changes nothing but metrics.
        groups: One id per training example, for examples that are not independent: a patient, a speaker, a block of
            time. Whole groups are then trained on or held out, and `n` counts groups.
        K: The most that an example's margin, or else its loss, can change per unit of distance between weights, if
            you know it. The transport bound then rests on it, and not on the largest gradient that was seen.
        learning_curve: Also train four copies each on n/2 and n/4 examples, and predict the held-out loss with twice
            your data. That costs as much as three runs, and extends a stored study.
        share_examples: Also give W&B single examples: their pictures, texts, labels and paths. By default it gets only
            figures and charts.
        metric: What the verdict, the learning curve and `compare` judge by: a name such as "auroc", "f1" or "mae", a
            torchmetrics object, or a function `metric(y_true, y_pred)`. By default the error or the loss, and the
            balanced accuracy if one class is much larger than the others.
        measure: `measure(module)` or `measure(module, dataset)` gets each trained run and its training set, and returns
            a number or a dict of numbers. Their means are in `report.measured`.
        bounds: A function of the runs, as `load_runs` gives them, that returns a bound on the gap; or a list or a dict
            of such functions. Each is added to `report.bounds`.
        describe: `describe(example)` or `describe(example, index)` returns the text or the picture that stands for a
            training example on the page and in the CSV files.
        verbose: Whether progress and the report are printed. Warnings are issued either way.

    Raises:
        SetupError: If an argument is invalid. Before your first training step: if the module cannot be copied, the
            data cannot be resampled, an example has no loss of its own, or `out` holds another study. A failure after
            your training is only a `GeneralizationWarning`, unless `strict` is set.

    Example:
        >>> from pytorch_lightning import Trainer
        >>> from gencallbacks import data, models
        >>> callback = GeneralizationCallback(runs=4, twins=0, loss_range=(0, 1))
        >>> trainer = Trainer(max_epochs=1, callbacks=[callback], barebones=True)
        >>> trainer.fit(models.Threshold(), data.ThresholdData())  # doctest: +ELLIPSIS
        <BLANKLINE>
        Generalization: 4 runs on n = 10 examples each; loss: training loss
        ...
        >>> callback.report.gap.status
        'ok'
    """

    def __init__(
        self,
        runs: int = 8,
        n: int | None = None,
        twins: int = 0,
        repeats: int = 0,
        seed: int = 0,
        out: str | Path | None = None,
        max_time: float | str | timedelta | None = "1h",
        defer: bool = False,
        loss_fn: Callable[..., object] | None = None,
        loss_range: tuple[float, float] | None = None,
        unaugmented_dataset: Any = None,
        test_loader: Any = None,
        eta: float | list[float] | None = None,
        *,
        layers: list[str] | dict[str, list[str]] | None = None,
        model_factory: Callable[..., object] | None = None,
        loader_factory: Callable[..., object] | None = None,
        match: Literal["auto", "epochs", "steps"] = "auto",
        copy_callbacks: Sequence[str] = (),
        replay: bool = False,
        strict: bool = False,
        engine: str = "auto",
        workers: int | None = None,
        checkpoints: int | list[int] = CHECKPOINTS,
        probe_pairs: int = PROBE_PAIRS,
        vc_dimension: int | None = None,
        validate: bool | None = None,
        groups: Any = None,
        K: float | None = None,
        learning_curve: bool | None = None,
        share_examples: bool = False,
        metric: Callable[..., object] | str | None = None,
        measure: Callable[..., object] | None = None,
        bounds: Callable[..., object] | list[Callable[..., object]] | dict[str, Callable[..., object]] | None = None,
        describe: Callable[..., object] | None = None,
        verbose: bool = True,
    ) -> None:
        self.runs = runs
        self.n = n
        self.twins = twins
        self.repeats = repeats
        self.seed = seed
        self.max_time = max_time
        self.defer = defer
        self.loss_fn = loss_fn
        self.loss_range = loss_range
        self.unaugmented_dataset = unaugmented_dataset
        self.test_loader = test_loader
        self.eta = eta
        self.layers = layers
        self.model_factory = model_factory
        self.loader_factory = loader_factory
        self.match = match
        self.copy_callbacks = copy_callbacks
        self.replay = replay
        self.strict = strict
        self.engine = engine
        self.workers = workers
        self.checkpoints = checkpoints
        self.probe_pairs = probe_pairs
        self.vc_dimension = vc_dimension
        self.validate = validate
        self.groups = groups
        self.K = K
        self.learning_curve = learning_curve
        self.share_examples = share_examples
        self.metric = metric
        self.measure = measure
        self.bounds = bounds
        self.describe = describe
        self.verbose = verbose
        self._given_out: str | Path | None = out
        self._options = self._checked_options()
        self._fit: WatchedFit | None = None
        self._active = False
        self._given_out = self._out = self._options.out
        # Under ddp_spawn no hook runs in this process, so the child leaves the study's path in this file.
        self._pointer = Path(tempfile.gettempdir()) / f"gencallbacks-{uuid.uuid4().hex}.path"
        weakref.finalize(self, self._pointer.unlink, missing_ok=True)

    @property
    def out(self) -> Path | None:
        """The study's folder. Unless it was given, it is known once the training has started."""
        if self._fit is None and self._pointer.exists():
            self._out = Path(self._pointer.read_text(encoding="utf-8"))
            self._pointer.unlink()
        return self._out

    @property
    def report(self) -> Report | None:
        """The same as `load_report(self.out)`, or None while there is no report."""
        out = self.out
        if out is None or not (out / FILE).is_file():
            return None
        status = (out / FILE).stat()
        return _cached_report(out, (status.st_ino, status.st_mtime_ns, status.st_size))

    def run(self) -> Report | None:
        """Run the study now: after `defer=True`, or to go on with one that was interrupted."""
        fit = self._fit
        if fit is not None and fit.given_up:
            return None
        if fit is None or fit.own is None:
            raise SetupError("`run()` needs a finished fit. Call it after `Trainer(callbacks=[callback]).fit(...)`.")
        with (
            self._warning_on_error(fit),
            fit.interrupts.caught(),
            _reporting_if_cut_short(fit),
            fit.ranks.ending_together(),
        ):
            fit.save_weights()
            self._remember_out(fit)
            fit.run()
        return self.report

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._options = self._checked_options()
        self._active = stage == "fit" and not trainer.fast_dev_run  # type: ignore[attr-defined]
        if not self._active:
            return
        if self._options.defer and is_spawned(trainer):
            raise SetupError('With ddp_spawn the fit ends in another process, so `defer=True` cannot work. Use "ddp".')
        if not self._options.runs:
            self._fit = WatchedFit(self._options, trainer, pl_module)
            return
        if trainer.global_step > 0 and trainer.ckpt_path is None:
            self._active = False
            warn("This Trainer goes on from an earlier fit, so the initial weights are gone and no study is made.")
            return
        # A Tuner leaves gradients behind too, but restores the weights.
        tuned = self._fit is not None and not self._fit.trained_now
        fitted = trainer.ckpt_path is None and any(weight.grad is not None for weight in pl_module.parameters())
        self._fit = StudiedFit(self._options, trainer, pl_module, [_FITTED_BEFORE] if fitted and not tuned else [])

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, object]) -> None:
        if self._active and self._fit is not None:
            self._fit.checkpoint_loads(checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._active and self._fit is not None:
            self._fit.fit_starts()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._active and self._fit is not None:
            with self._fit.errors.collecting():
                self._fit.training_starts()
            self._remember_out(self._fit)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        if self._active and self._fit is not None:
            self._fit.batch_starts(batch, batch_idx)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, *_: object, **__: object
    ) -> None:
        if self._active and self._fit is not None:
            self._fit.batch_ends(outputs)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._active and self._fit is not None:
            self._fit.epoch_ends()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._active and self._fit is not None:
            self._fit.validation_starts()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._active and self._fit is not None:
            self._fit.validation_ends()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit = self._fit
        if not self._active or fit is None or fit.given_up or not batches_done(trainer):
            return
        with self._warning_on_error(fit), ExitStack() as on_failure:
            on_failure.callback(fit.ranks.let_go)
            # A signal waits until the weights are safe.
            with fit.interrupts.caught(at_once=False):
                wanted = fit.fit_ends()
                self._remember_out(fit)
            now = wanted and not self._options.defer
            if now and trainer.received_sigterm:
                raise KeyboardInterrupt
            fit.pending = after_the_fit(trainer, partial(self._after_the_hooks, fit, now))
            fit.pending.enter_context(fit.interrupts.requeuing())
            on_failure.pop_all()
            if not wanted and not self._options.defer and trainer.is_global_zero:
                say("This fit had nothing left to train, so no study is started. `callback.run()` starts one.")

    def _after_the_hooks(self, fit: WatchedFit, run: bool) -> None:
        with self._warning_on_error(fit):
            fit.hooks_end()
        if run:
            self.run()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._fit is not None:
            self._fit.pending.close()
            stop_spare_workers()

    def __getstate__(self) -> Mapping[str, object]:
        return {**vars(self), "_fit": None, "_active": False}

    def _checked_options(self) -> Options:
        """The arguments as they are now. `out` stays the folder that it meant when the callback was made."""
        return Options.of({**vars(self), "out": self._given_out})

    def _remember_out(self, fit: WatchedFit) -> None:
        if fit.folder is not None:
            self._out = fit.folder
            if is_spawned(fit.trainer) and fit.trainer.is_global_zero:
                self._pointer.write_text(str(self._out), encoding="utf-8")

    @contextmanager
    def _warning_on_error(self, fit: WatchedFit) -> Iterator[None]:
        """Let the user's script go on if the block fails: it has a trained model that it may not have saved yet."""
        with fit.errors.collecting(lambda: self._out):
            try:
                with verbosity(self._options.verbose):
                    yield
            except (Exception, KeyboardInterrupt) as error:
                interrupted = isinstance(error, KeyboardInterrupt)
                if not interrupted:
                    log.exception("The study failed.")
                weights = fit.saved_weights
                if weights is not None:
                    say(f"Your trained model is safe: `model.load_state_dict(torch.load({str(weights)!r}))` loads it.")
                if self._options.strict:
                    raise
                what = "was interrupted" if interrupted else f"failed ({describe(error)}; see {ERROR_FILE})"
                warn(
                    f"The study {what}. Your own training is not affected, and finished runs are kept in {self._out}: "
                    "`gencallbacks report` on that folder shows them, and the same script or `callback.run()` goes on "
                    "from them. `strict=True` raises instead."
                )


@contextmanager
def _reporting_if_cut_short(fit: WatchedFit) -> Iterator[None]:
    """If a signal or a failure ends the block, report on the runs that are stored. A second signal ends that too."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        # After a refusal, the stored runs need not be this learner's.
        if not fit.interrupts.is_requeued and not isinstance(error, SetupError):
            try:
                fit.report_so_far()
            except Exception:
                log.warning("The finished runs could not be reported.", exc_info=True)
        raise


@lru_cache(maxsize=2)
def _cached_report(out: Path, version: tuple[int, ...]) -> Report:
    """The report, read once per version of its file: a large one takes a second, and scripts ask in loops."""
    return load_report(out)
