"""A study whose runs the user launches: one script, started once per run."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.utils.data import Dataset, Subset

from gencallbacks._compat.private import batches_done
from gencallbacks._errors import SetupError, describe, log, warn
from gencallbacks._examples.examples import Examples
from gencallbacks._examples.from_loader import with_repeats_together
from gencallbacks._groups import check_length
from gencallbacks._loaders.spec import Indexed, is_indexed, subset_of
from gencallbacks._measure.tracking import TrajectoryCallback
from gencallbacks._measure.trajectory import Tracked
from gencallbacks._plan import CHECKPOINTS, PROBE_PAIRS, Job
from gencallbacks._report.report import Report
from gencallbacks._state.attributes import DataAttributes
from gencallbacks._state.randomness import Randomness
from gencallbacks._store.store import Store
from gencallbacks._study.error_log import ErrorLog
from gencallbacks._study.external import ExternalRun, ExternalStudy
from gencallbacks._study.options import Options
from gencallbacks._study.pipeline import report_on_stored
from gencallbacks._terminal import verbosity
from gencallbacks._validation import whole_number


class Study:
    """A study for your own launcher: a W&B sweep, a SLURM array or a shell loop.

    For each `i in range(len(study))`, in any order and any process, train a new model on `study.subset(i)` with
    the callback `study.recorder(i)`. `gencallbacks report` merges whatever has finished.

    Args:
        out: The study's folder, which all runs must be able to reach.
        dataset: The training data, the same in every process.
        runs: The number of resampled trainings, at least 4.
        seed: Fixes the pool, the coins and each run's own seed.
        n: The size of each run's training set. By default half of `dataset`.
        twins: As for `GeneralizationCallback`. They come after the runs in `range(len(study))`.
        repeats: As for `GeneralizationCallback`. They come after the twins.
        loss_fn: `loss_fn(module, batch)` gives one loss per example. By default it is read from `training_step`.
        loss_range: (low, high), to which a loss other than the 0-1 error is clipped. By default only the bounds clip.
        unaugmented_dataset: `dataset`, in the same order, without random transforms.
        eta: A contraction to assume, in (0, 1]: one number, or one per layer.
        layers: Name patterns that choose the layers, or a dict from a name to the patterns that it groups.
        strict: Raise, instead of warning, if recording fails after a training.
        checkpoints: As for `GeneralizationCallback`, spread over the Trainer's `max_epochs`.
        probe_pairs: As for `GeneralizationCallback`.
        vc_dimension: As for `GeneralizationCallback`.
        groups: As for `GeneralizationCallback`: one id for each example of `dataset`.
        learning_curve: As for `GeneralizationCallback`. Its eight smaller trainings come last.
        metric: As for `GeneralizationCallback`, like `measure` and `describe`. A function is applied by `finish`.
        bounds: As for `GeneralizationCallback`. They are computed by `finish`.
        verbose: Whether `finish` prints the report.

    Raises:
        SetupError: If an argument is invalid, or `out` holds another study. When a run's training starts: if its
            data is not its subset, its learner differs from the other runs', or its loss cannot be read per example.

    Example:
        >>> from pytorch_lightning import Trainer, seed_everything
        >>> from torch.utils.data import DataLoader
        >>> from gencallbacks import data, models
        >>> study = Study("study", data.ThresholdData().train_dataloader().dataset, runs=4, loss_range=(0, 1))
        >>> for i in range(len(study)):  # or one process for each i
        ...     _ = seed_everything(0, verbose=False)  # the same initial weights for all
        ...     trainer = Trainer(max_epochs=1, callbacks=[study.recorder(i)], barebones=True)
        ...     trainer.fit(models.Threshold(), DataLoader(study.subset(i), batch_size=10))
        >>> report = study.finish(models.Threshold())  # doctest: +ELLIPSIS
        <BLANKLINE>
        Generalization: 4 runs on n = 10 examples each; loss: training loss
        ...
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        dataset: Indexed | Dataset[object],
        runs: int = 16,
        seed: int = 0,
        *,
        n: int | None = None,
        twins: int = 0,
        repeats: int = 0,
        loss_fn: Callable[..., object] | None = None,
        loss_range: tuple[float, float] | None = None,
        unaugmented_dataset: Indexed | None = None,
        eta: float | list[float] | None = None,
        layers: list[str] | dict[str, list[str]] | None = None,
        strict: bool = False,
        checkpoints: int | list[int] = CHECKPOINTS,
        probe_pairs: int = PROBE_PAIRS,
        vc_dimension: int | None = None,
        groups: object = None,
        learning_curve: bool | None = None,
        metric: Callable[..., object] | str | None = None,
        measure: Callable[..., object] | None = None,
        bounds: Callable[..., object] | list[Callable[..., object]] | dict[str, Callable[..., object]] | None = None,
        describe: Callable[..., object] | None = None,
        verbose: bool = True,
    ) -> None:
        options = Options.of({**locals(), "strict": bool(strict)})
        if not is_indexed(dataset):
            raise SetupError(f"`dataset` must have a length and indices, and a {type(dataset).__name__} does not.")
        groups, notes = _groups(dataset, options)
        self._study = ExternalStudy(
            options, Store(out), options.plan(len(dataset), groups, bool(notes)), dataset, notes
        )
        self._study.store.check(self._study.identity())

    @property
    def out(self) -> Path:
        """The study's folder."""
        return self._study.store.path

    def __len__(self) -> int:
        return len(self._study.plan.jobs())

    def subset(self, i: int) -> Subset[object]:
        """The training set of run i."""
        return subset_of(self._study.dataset, self._study.plan.subset(self._job(i)))

    def recorder(self, i: int) -> Callback:
        """The callback for run i. It seeds the run and stores the result. Each run must begin with the same weights."""
        return _RunCallback(self._study, self._job(i))

    def done(self, i: int) -> bool:
        """Whether run i is stored and sound, so that a launcher can skip it."""
        return self._study.is_done(self._job(i))

    def finish(self, model: LightningModule) -> Report:
        """Write, show and return the report on the runs that are stored.

        `model` is a module like those of the runs, trained or not. It is not changed. If its code, its settings or
        its weights' shapes are other ones, the runs are another model's, and this raises `SetupError`.
        """
        self._study.check_module(model)
        options = self._study.options
        with verbosity(options.verbose), ErrorLog().collecting(lambda: self.out):
            return report_on_stored(Store(self.out), options)

    def _job(self, i: int) -> Job:
        if whole_number("i", i, 0) >= len(self):
            raise SetupError(f"This study has the runs 0 to {len(self) - 1}, so there is no run {i}. Raise `runs`.")
        return self._study.plan.jobs()[i]


def _groups(dataset: Indexed, options: Options) -> tuple[np.ndarray | None, list[str]]:
    """The user's groups, or those of repeated examples with a note. Reading them leaves the dataset as it was."""
    if options.groups is not None:
        check_length(options.groups, len(dataset))
    plain = options.unaugmented_dataset
    read = plain if is_indexed(plain) and len(plain) == len(dataset) else dataset
    with ExitStack() as undo, Randomness(read).preserved():
        undo.callback(DataAttributes(read, {"num_workers": 1}).put_back)
        return with_repeats_together(Examples(read, np.arange(len(read)), list, 1), options.groups)


class _RunCallback(TrajectoryCallback):
    """Ties one run of a `Study` to the hooks of its fit."""

    def __init__(self, study: ExternalStudy, job: Job) -> None:
        super().__init__()
        self._study, self._job = study, job
        self._run: ExternalRun | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._run = None if trainer.fast_dev_run else ExternalRun(self._study, self._job, trainer, pl_module)  # type: ignore[attr-defined]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.fit_starts()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.training_starts()
            self._checkpoints = self._study.store.manifest.checkpoints
        super().on_train_start(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is None or not trainer.is_global_zero or not batches_done(trainer):
            return
        with ErrorLog().collecting(lambda: self._study.store.path):
            try:
                self._run.record(self._recorded() if trainer.ckpt_path is None else Tracked())
            except Exception as error:
                log.error("Recording %s failed.", self._job.name, exc_info=True)
                if self._study.options.strict:
                    raise
                warn(f"Recording {self._job.name} failed ({describe(error)}). Launch it again; `strict=True` raises.")

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_run": None}
