"""The copies of a plan's jobs, and the trial that shows beforehand whether they can train."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gencallbacks._compat.namespaces import Callback
from gencallbacks._errors import SetupError, describe, log, warn
from gencallbacks._plan import REFERENCE, Job, Plan
from gencallbacks._train.device_dataset import DeviceDataset
from gencallbacks._train.learner import Fit, Learner, StopAfter, stop_now
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.settings import needs_validation
from gencallbacks._train.training_data import TrainingData
from gencallbacks._train.weights import State, as_array, tensors


@dataclass(frozen=True, kw_only=True)
class Copies:
    learner: Learner
    plan: Plan
    data: TrainingData
    _tables: list[DeviceDataset] = field(default_factory=list)

    def fit(self, job: Job, *callbacks: Any, **overrides: Any) -> Fit:
        seed, spec = self.plan.seed_of(job), self.data.spec

        def prepare(module: Any) -> None:
            Randomness(spec.dataset, spec.options, self.learner.datamodule, module).seed(seed)

        batches = None if self.data.factory else spec.batches(self.data.draws)
        arguments = {**self.learner.settings.scaled(self.data.ratio, batches), **overrides}
        return self.learner.fit(partial(self.data.loader, self.plan.subset(job), seed), arguments, prepare, *callbacks)

    def table(self) -> DeviceDataset:
        """The pool's training examples as whole tensors. They are fetched once."""
        if not self._tables:
            self._tables.append(DeviceDataset(self.data.spec, self.plan.pool().ravel()))
        return self._tables[0]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tables": []}


def try_a_copy(copies: Copies) -> tuple[Fit, str]:
    """Train a copy for one step, and so settle whether copies validate and what lazy layers start from.

    Also gives that step's loss, rounded, if a second try repeats it. It tells apart learners whose difference
    lies where no reading of their code finds it.
    """
    learner = copies.learner
    learner.validate = needs_validation(learner.parent, learner.template, learner.callbacks)
    # A hook at the end of an epoch may need validation's metrics, or more than one step.
    attempts = [(learner.validate, False), (True, False), (True, True)]
    for validate, whole_epoch in dict.fromkeys(attempts):
        learner.validate = validate
        trial = _attempt(copies, whole_epoch)
        if trial.failure is None or trial.ending:
            break
    if trial.fit is None or (trial.failure is not None and not trial.ending):
        cause = "it took no step" if trial.failure is None else describe(trial.failure)
        raise SetupError(
            f"A copy of {type(learner.template).__name__} failed in its first epoch ({cause}). "
            "If your own model trains on this data, the copy lacks something: a callback (`copy_callbacks`), or what "
            "a copy loses (`model_factory`). A copy cannot change your files through compiled code or other programs, "
            "or use your open connections. `Study` needs no copies."
        ) from trial.failure
    if trial.failure is not None:
        log.warning("A hook failed at the end of a short trial.", exc_info=trial.failure)
        # It may only miss what later epochs would have done, so this is no reason to refuse.
        warn(
            f"A hook failed at the end of a short trial ({describe(trial.failure)}), and the study may fail there too."
        )
    return trial.fit, trial.loss if _attempt(copies, whole_epoch=False).loss == trial.loss else ""


def _attempt(copies: Copies, whole_epoch: bool) -> "_Trial":
    trial = _Trial(copies.learner.start, whole_epoch)
    shortcuts = {} if whole_epoch or not copies.learner.settings.limit_val_batches else {"limit_val_batches": 2}
    try:
        copies.fit(REFERENCE, trial, *([] if whole_epoch else [StopAfter(1)]), **shortcuts)
    except SetupError:
        raise
    except Exception as error:
        trial.failure = error
    return trial


class _Trial(Callback):
    """Watches a trial, and adds to the shared initial weights those that did not exist when they were read."""

    def __init__(self, start: State, whole_epoch: bool) -> None:
        self._start, self._whole_epoch = start, whole_epoch
        self.fit: Fit | None = None
        self.failure: Exception | None = None
        self.loss, self.ending = "", False

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._add(pl_module)
        for part in pl_module.modules():
            if hasattr(part, "has_uninitialized_params"):
                # It runs after the lazy layer's own hook has made its weights, and before it has seen any data.
                part.register_forward_pre_hook(lambda *_: self._add(pl_module) if self.fit is None else None)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *args: Any, **kwargs: Any) -> None:
        if self.fit is None and isinstance(outputs, Mapping) and "loss" in outputs:
            self.loss = f"{float(outputs['loss'].sum()):.4g}"
        self.fit = Fit(pl_module, trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        stop_now(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.ending = self._whole_epoch

    def _add(self, module: Any) -> None:
        self._start.update(
            {name: as_array(tensor) for name, tensor in tensors(module).items() if name not in self._start}
        )
