"""The callback that does the whole job."""

import os
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from gencallbacks._compat.namespaces import Callback
from gencallbacks._errors import SetupError, checked_eta, checked_loss_range, describe, log, warn
from gencallbacks._plan import CHECKPOINTS, PROBE_PAIRS, Design
from gencallbacks._record.layers import checked_patterns
from gencallbacks._report import FILE, Report, load_report
from gencallbacks._show.progress import say
from gencallbacks._study.error_log import FILE as ERROR_FILE
from gencallbacks._study.fit_end import after_the_fit
from gencallbacks._study.options import Options, seconds_of
from gencallbacks._study.user_fit import UserFit

_FITTED_BEFORE = (
    "This module has gradients, so it seems to have been fitted before. If that was on the same examples, copies "
    "start from weights that have seen their held-out examples, and every figure is too low."
)


class GeneralizationCallback(Callback):
    """When the training ends, retrains copies on resampled training sets and reports how the learner generalizes.

    Whatever cannot be measured is refused before the training starts. The training itself is not changed.

    Args:
        runs: The number of resampled trainings, at least 4.
        n: The size of each one's training set. By default half of the training data.
        twins: The number of runs that are repeated with one example exchanged, for the upper transport cost.
        repeats: How often each of the first four runs is repeated with another seed, for the direct estimate.
        seed: Fixes the pool, the coins and each run's own seed.
        out: The study's folder. By default `<default_root_dir>/generalization/<fingerprint>`.
        max_time: The most time to spend on runs, such as "30m" or a number of seconds. None for no limit.
        defer: Wait for `run()` instead of starting when the fit ends.
        loss_fn: `loss_fn(module, batch)` gives one loss per example. By default it is read from `training_step`.
        loss_range: (low, high), to which a loss other than the 0-1 error is clipped.
        unaugmented_dataset: The training set, in the same order, without random transforms.
        test_loader: Held-out data for the gap of your own model. By default the validation loader.
        eta: A contraction to assume, in (0, 1]: one number, or one per layer.
        layers: Name patterns that choose the layers, or a dict from a name to the patterns that it groups.
        model_factory: Builds a new module, for one that `copy.deepcopy` cannot copy.
        loader_factory: Turns a dataset into a training loader, for a loader that cannot be resampled.
        match: Whether copies take as many "epochs" or as many "steps" as your training.
        copy_callbacks: The class names of your own callbacks that copies need too.
        replay: Train one more copy on all the data, to check that copies train as the original does.
        strict: Raise, instead of warning, if the study fails or is interrupted after your training.
        engine: How copies are trained. "auto" takes the fastest way whose trial matches a plain Lightning fit.
        workers: The most worker processes or Ray tasks at a time. By default one per core or GPU.
        checkpoints: At how many epochs runs are measured, the last included, or a list of earlier epochs.
        probe_pairs: The most pairs on which each layer is probed.
        vc_dimension: A classifier's VC dimension, if you know it, for the worst-case bound.
    """

    def __init__(
        self,
        runs: int = 16,
        n: int | None = None,
        twins: int = 4,
        repeats: int = 0,
        seed: int = 0,
        out: str | Path | None = None,
        max_time: float | str | timedelta | None = "1h",
        defer: bool = False,
        loss_fn: Callable[..., Any] | None = None,
        loss_range: tuple[float, float] | None = None,
        unaugmented_dataset: Any = None,
        test_loader: Any = None,
        eta: float | list[float] | None = None,
        *,
        layers: list[str] | dict[str, list[str]] | None = None,
        model_factory: Callable[..., Any] | None = None,
        loader_factory: Callable[..., Any] | None = None,
        match: Literal["epochs", "steps"] = "epochs",
        copy_callbacks: Sequence[str] = (),
        replay: bool = False,
        strict: bool = False,
        engine: Literal["auto", "lightning", "stacked", "workers", "ray"] = "auto",
        workers: int | None = None,
        checkpoints: int | list[int] = CHECKPOINTS,
        probe_pairs: int = PROBE_PAIRS,
        vc_dimension: int | None = None,
    ) -> None:
        if out is not None and not isinstance(out, str | os.PathLike):
            raise SetupError(f"`out` must be the path of a folder, not {out!r}.")
        self._options = Options(
            design=Design(
                runs=runs,
                n=n,
                twins=twins,
                repeats=repeats,
                seed=seed,
                probe_pairs=probe_pairs,
                checkpoints=checkpoints,
            ),
            out=None if out is None else Path(out).expanduser().absolute(),
            max_seconds=seconds_of(max_time),
            defer=defer,
            loss_fn=loss_fn,
            loss_range=checked_loss_range(loss_range),
            unaugmented_dataset=unaugmented_dataset,
            test_loader=test_loader,
            eta=checked_eta(eta),
            layers=checked_patterns(layers),
            model_factory=model_factory,
            loader_factory=loader_factory,
            match=match,
            copy_callbacks=(copy_callbacks,) if isinstance(copy_callbacks, str) else tuple(copy_callbacks),
            replay=replay,
            strict=strict,
            engine=engine,
            workers=workers,
            vc_dimension=vc_dimension,
        )
        self._session: UserFit | None = None
        self._active = False
        self._out = self._options.out
        # Under ddp_spawn no hook runs in this process, so the child leaves the study's path in this file.
        self._pointer = Path(tempfile.gettempdir()) / f"gencallbacks-{uuid.uuid4().hex}.path"
        weakref.finalize(self, self._pointer.unlink, missing_ok=True)

    @property
    def out(self) -> Path | None:
        """The study's folder. Unless it was given, it is known once the training has started."""
        if self._session is None and self._pointer.exists():
            self._out = Path(self._pointer.read_text(encoding="utf-8"))
            self._pointer.unlink()
        return self._out

    @property
    def report(self) -> Report | None:
        """The same as `load_report(self.out)`, or None while there is no report."""
        if (out := self.out) is None or not (out / FILE).is_file():
            return None
        status = (out / FILE).stat()
        return _cached_report(out, (status.st_ino, status.st_mtime_ns, status.st_size))

    def run(self) -> Report | None:
        """Run the study now: after `defer=True`, or to go on with one that was interrupted."""
        if self._session is None or not self._session.ended:
            raise SetupError("`run()` needs a finished fit. Call it after `Trainer(callbacks=[callback]).fit(...)`.")
        with self._contained(self._session), self._session.interrupts.caught():
            self._session.save_weights()
            self._session.run()
        if self._session.trainer.world_size > 1:
            # The other ranks wait here only for the analysis: they have shared the runs.
            self._session.trainer.strategy.barrier()
        return self.report

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._active = stage == "fit" and not trainer.fast_dev_run
        if not self._active:
            return
        if self._options.defer and _is_spawned(trainer):
            raise SetupError('With ddp_spawn the fit ends in another process, so `defer=True` cannot work. Use "ddp".')
        if trainer.global_step > 0 and trainer.ckpt_path is None:
            self._active = False
            warn("This Trainer goes on from an earlier fit, so the initial weights are gone and no study is made.")
            return
        earlier, self._session = self._session, UserFit(self._options, trainer, pl_module)
        # A Tuner leaves gradients behind too, but restores the weights.
        tuned = earlier is not None and not earlier.trained_now
        if (
            not tuned
            and trainer.ckpt_path is None
            and any(weight.grad is not None for weight in pl_module.parameters())
        ):
            self._session.notes.append(_FITTED_BEFORE)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._active and self._session is not None:
            self._session.fit_starts()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._active and self._session is not None:
            with self._session.errors.collecting():
                self._session.training_starts()
            self._remember_out(self._session)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        session = self._session
        if not self._active or session is None or trainer.fit_loop.total_batch_idx < 0:
            return
        starts = False
        # A signal waits until the weights are safe.
        with self._contained(session):
            with session.interrupts.caught(at_once=False):
                session.fit_ends()
                self._remember_out(session)
                if wanted := not self._options.defer and session.has_work:
                    session.save_weights()
                if wanted and trainer.received_sigterm:
                    raise KeyboardInterrupt
            starts = wanted
        if starts:
            session.pending = after_the_fit(trainer, self.run)
        elif session.ended and not session.has_work and not self._options.defer and trainer.is_global_zero:
            say("This fit had nothing left to train, so no study is started. `callback.run()` starts one.")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._session is not None:
            self._session.pending.close()

    def __getstate__(self) -> Mapping[str, Any]:
        return {**vars(self), "_session": None, "_active": False}

    def _remember_out(self, session: UserFit) -> None:
        if session.study is not None:
            self._out = session.study.store.path
            if _is_spawned(session.trainer) and session.trainer.is_global_zero:
                self._pointer.write_text(str(self._out), encoding="utf-8")

    @contextmanager
    def _contained(self, session: UserFit) -> Iterator[None]:
        """Let the user's script go on if the block fails: it has a trained model that it may not have saved yet."""
        with session.errors.collecting(lambda: self._out):
            try:
                yield
            except (Exception, KeyboardInterrupt) as error:
                interrupted = isinstance(error, KeyboardInterrupt)
                if not interrupted:
                    log.exception("The study failed.")
                if (weights := session.saved_weights) is not None:
                    say(f"Your trained model is safe: `model.load_state_dict(torch.load({str(weights)!r}))` loads it.")
                if self._options.strict:
                    raise
                what = "was interrupted" if interrupted else f"failed ({describe(error)}; see {ERROR_FILE})"
                warn(
                    f"The study {what}. Your own training is not affected, and finished runs are kept in {self._out}: "
                    "the same script, or `callback.run()`, goes on from them. `strict=True` raises instead."
                )


def _is_spawned(trainer: Any) -> bool:
    return "MultiProcessing" in type(trainer.strategy.launcher).__name__


@lru_cache(maxsize=2)
def _cached_report(out: Path, version: tuple[int, ...]) -> Report:
    """Reading a large pool's report takes a second, and scripts write `callback.report` inside loops."""
    return load_report(out)
