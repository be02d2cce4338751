"""Follows the user's own fit from `setup` to its end, and then reports on the model that it has trained."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.private import batches_done, data_of_the_fit, requeue_handlers
from gencallbacks._isolation.switches import replaced
from gencallbacks._record.any_loader import rows_in
from gencallbacks._record.halfway import Halfway
from gencallbacks._store.store import Store
from gencallbacks._study.error_log import ErrorLog
from gencallbacks._study.interrupts import Interrupts
from gencallbacks._study.options import Options
from gencallbacks._study.own_model import OwnModel
from gencallbacks._study.pipeline import report_on_model
from gencallbacks._study.readable import Scalar, readable_settings
from gencallbacks._train.settings import check_strategy
from gencallbacks._train.weights import as_array, changed, state_of, tensors


class ModelFit:
    """One fit with `GeneralizationCallback(runs=0)`. It is made in `setup`, and its methods follow the hooks in order.

    Attributes:
        own: The user's model.
        folder: Where the report goes, once that is known.
        trained_now: Whether the fit has trained at all. One that resumed from a finished fit's checkpoint has not.
        ended: Whether the fit has ended, so that `run` may be called.
        saved_weights: The file with the user's trained weights, once it is written.
        pending: Closing it cancels a report that waits for the user's last hooks.
    """

    def __init__(self, options: Options, trainer: Trainer, module: LightningModule) -> None:
        check_strategy(trainer)
        if options.out:
            # Not left to the later checks: a fit with nothing to train skips them, and would log its failure there.
            Store(options.out).check_format()
        self.options, self.trainer, self.module = options, trainer, module
        self.own = OwnModel(options, trainer, module, start=state_of(module))
        self._settings: dict[str, Scalar] = {}
        self.folder: Path | None = None
        self.trained_now = self.ended = False
        self.saved_weights: Path | None = None
        self.interrupts, self.errors, self.pending = Interrupts({}), ErrorLog(), ExitStack()
        self._batch_size = 0
        self._data: list[tuple[Any, str, Any]] = []

    def fit_starts(self) -> None:
        """Read the initial weights and the settings, before a checkpoint or a schedule changes them."""
        if self.trainer.ckpt_path is None:
            # The module's own `setup` has run now, and DDP has given every rank the same weights.
            self.own.start = state_of(self.module)
        self.own.resumed = self.trainer.ckpt_path is not None or self.trainer.global_step > 0
        self._settings = readable_settings(self.trainer, self.module)
        self.interrupts = Interrupts(requeue_handlers(self.trainer))

    def training_starts(self) -> None:
        """Raise `SetupError` now for whatever would fail after the training."""
        self.own.loader = self.trainer.train_dataloader
        self._check()
        self.trained_now, self.own.halfway = True, Halfway.of(self.trainer)

    def batch_starts(self, batch: Any, index: int) -> None:
        """Keep what the shift check needs, and count the examples of a loader that has no length."""
        if self.trainer.is_global_zero:
            self.own.halfway.batch_starts(self.trainer, batch, index)
            self._batch_size = self._batch_size or rows_in(batch)
            self.own.seen = max(self.own.seen, (index + 1) * self._batch_size * self.trainer.world_size)

    def fit_ends(self) -> bool:
        """Keep the trained model. Returns whether there is anything to report."""
        self._keep()
        self.folder = self.own.store(self.trainer.default_root_dir).path
        return True

    def hooks_end(self) -> None:
        """Take over what the user's last hooks have done to the weights, such as restoring the best ones."""
        kept, live = self.own.weights, tensors(self.module)
        if self.saved_weights is not None:
            self.save_weights()
        kept.update({n: as_array(live[n]) for n in changed(kept, self.module) if kept[n].shape == live[n].shape})

    @contextmanager
    def with_its_data(self) -> Iterator[None]:
        """Give the Trainer the loaders and datamodule that it had when the fit ended, for the length of the block."""
        with ExitStack() as stack:
            for owner, name, value in self._data:
                stack.enter_context(replaced(owner, name, value))
            yield

    def _keep(self) -> None:
        self.own.loader, self._data = self.trainer.train_dataloader, data_of_the_fit(self.trainer)
        self.own.keep()
        self.own.trained = batches_done(self.trainer) * self._batch_size
        self.ended = True

    def save_weights(self) -> None:
        """Only a study is long enough to put the user's unsaved weights at risk."""

    def run(self) -> None:
        """Measure the model, and write and show its report. Under DDP that is rank 0's work."""
        if self.trainer.is_global_zero:
            with self.own.isolated() as local:
                record, request = local.call(self.own.record_alone, self._settings)
            assert self.folder is not None
            report_on_model(Store(self.folder), record, request, self.trainer.loggers, self.trainer.global_step)

    def _check(self) -> None:
        self.own.store(self.trainer.default_root_dir).check_for_model()
        with self.own.isolated() as local:
            local.call(self.own.check)
