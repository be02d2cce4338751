"""The user's learning algorithm, captured so that it can be run again on other examples."""

import copy
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from torch.utils.data import DataLoader, Subset

from gencallbacks._compat.namespaces import Callback, is_a, local_environment, namespace_of
from gencallbacks._compat.private import batches_done, datamodule_of, forget_workers, stop_now
from gencallbacks._errors import SetupError
from gencallbacks._isolation import trackers
from gencallbacks._isolation.isolation import Snapshot
from gencallbacks._isolation.serve import one_copy, opened
from gencallbacks._replaced import replaced
from gencallbacks._train.attributes import DataAttributes, reachable
from gencallbacks._train.copying import remove_wandb_hooks
from gencallbacks._train.loaders import read_loader
from gencallbacks._train.settings import TrainerSettings, is_plateau
from gencallbacks._train.stubs import do_nothing, returning
from gencallbacks._train.weights import State, left_on_cpu, load_state


@dataclass(frozen=True)
class Fit:
    """A trained copy, with its Trainer."""

    module: LightningModule
    trainer: Trainer

    def forget_training(self) -> None:
        """Free the gradients, and the moments of torch's optimisers. Any other may keep weights for evaluation."""
        torch.nn.Module.zero_grad(self.module)
        for optimizer in self.trainer.optimizers:
            if type(optimizer).__module__.startswith("torch.optim"):
                optimizer.state.clear()


class Learner:
    """The user's module, Trainer settings and callbacks, from which fresh copies are trained on one device.

    It is built in the `setup` hook, before anything has been trained. Its copies exist only in workers, each of which
    unpickles the module, and the globals that its code uses, as they were then.

    Args:
        trainer: The user's Trainer.
        module: The user's module.
        factory: Builds a new module, in place of copying one.
        callbacks: The user's callbacks that copies need too.
        data: The snapshot that will hold the data.
        validate: Whether copies validate. With None they do if validation may shape the training.

    Attributes:
        parent: The user's Trainer. None in a worker.
        settings: The Trainer's arguments that shape the training.
        forced_validate: The `validate` argument.
        start: The initial weights of every copy. Read when the fit starts; `try_a_copy` adds those of lazy layers.
        validate: Whether copies validate. Settled by `try_a_copy`.
        data_attributes: The state of the datasets that every copy starts from.
        has_plateau: Whether a schedule reacts to a metric.
        on_cpu: The submodules that the user's training keeps off its GPU.
    """

    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        factory: Callable[[], LightningModule] | None,
        callbacks: Sequence[Callback],
        data: Snapshot,
        *,
        validate: bool | None = None,
    ) -> None:
        self.parent, self._parcel = trainer, data.parcel((module, list(callbacks), factory))
        self.device, self.datamodule = trainer.strategy.root_device, datamodule_of(trainer)
        self.namespace = namespace_of(type(module))
        self.settings = TrainerSettings.of(trainer)
        self.start: State = {}
        self.forced_validate, self.validate = validate, bool(validate)
        self.data_attributes, self.has_plateau = DataAttributes(), False
        self.on_cpu: list[str] = []
        self._validation: Any = None
        # Where the data holds a global that the module uses too, such as a config that a curriculum changes.
        self._links: list[tuple[Any, str, tuple[str, str]]] = []
        self._rate: tuple[float, float] | None = None

    def training_starts(self, training: Sequence[Any], validation: Any) -> None:
        """Read what `setup` cannot know yet. `training` is the dataset and what loads it, `validation` the loaders."""
        self.data_attributes, self._validation = DataAttributes(*training, self.datamodule), validation
        self.has_plateau = any(map(is_plateau, self.parent.lr_scheduler_configs))
        self._links = [
            (holder, attribute, self._parcel.globals[id(value)][1])
            for holder in reachable(*training, self.datamodule)
            for attribute, value in getattr(holder, "__dict__", {}).items()
            if id(value) in self._parcel.globals
        ]
        self.on_cpu = left_on_cpu(self.parent.lightning_module, self.device)

    @property
    def linked(self) -> list[Any]:
        """The parts of the data that hold one of the module's globals. The snapshot must list them."""
        return [holder for holder, _, _ in self._links]

    @property
    def template(self) -> LightningModule:
        """An untrained copy of the module, to look at."""
        return self._untrained[0]

    @property
    def callbacks(self) -> list[Callback]:
        """Untouched copies of the callbacks that shape the training, to look at."""
        return self._untrained[1]

    @cached_property
    def _untrained(self) -> tuple[LightningModule, list[Callback]]:
        with one_copy():
            return self._new_copy()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "parent": None, "_rate": self._users_rate()}

    def __copy__(self) -> "Learner":
        """A shallow copy that keeps the user's Trainer, which pickling drops."""
        other = object.__new__(Learner)
        vars(other).update(vars(self))
        return other

    @property
    def weight_bytes(self) -> int:
        """The size of one copy's parameters and buffers."""
        return sum(array.nbytes for array in self.start.values())

    def fit(
        self,
        make_loader: Callable[[], Any],
        arguments: dict[str, Any],
        prepare: Callable[[LightningModule | None], None],
        *extra: Callback,
        start: State | None = None,
        validate: bool = False,
    ) -> Fit:
        """Train a copy with a Trainer of its own, which writes only to a temporary folder.

        Args:
            make_loader: Builds the training loader.
            arguments: The Trainer's arguments.
            prepare: Sets the random state. It is called with None before the loader and before the copy are
                built, and with the copy just before it trains.
            extra: Callbacks to add to the learner's own.
            start: Initial weights to use in place of the shared ones.
            validate: Validate even if this learner's copies do not.
        """
        # Unpickling sets the user's globals, so the copy that is looked at must not be made in the midst of a fit.
        _ = self.template
        with (
            one_copy(),
            tempfile.TemporaryDirectory(prefix="gencallbacks-", ignore_cleanup_errors=True) as folder,
            ExitStack() as cleanup,
        ):
            self.data_attributes.restore()
            cleanup.callback(self.data_attributes.restore)
            prepare(None)
            loader = make_loader()
            prepare(None)
            module, callbacks = self._new_copy()
            # The Trainer's list already holds what `configure_callbacks` returned, less what copies must not have.
            vars(module).update(configure_callbacks=returning([]), prepare_data=do_nothing)
            validation = local_loaders(self._validation) if self.validate or validate else None
            if validation is None:
                arguments = {**arguments, "limit_val_batches": 0}
            starter = _LoadInitialState(self.start if start is None else start, prepare)
            trainer = self._new_trainer(arguments, [starter, *callbacks, *extra], folder)
            try:
                if self.datamodule is None:
                    trainer.fit(module, loader, validation)
                else:
                    proxy = datamodule_with_loaders(self.datamodule, loader, validation)
                    # A `collate_fn` is a method of the original.
                    with replaced(self.datamodule, "trainer", _TrainerOf(proxy)):
                        trainer.fit(module, datamodule=proxy)
            except SystemExit as exit_:
                raise RuntimeError(f"a copy called `sys.exit({exit_.code})`") from exit_
        return Fit(module, trainer)

    def schedule_notes(self, copy_trainer: Trainer) -> list[str]:
        """A note for the report if a copy ended at another learning rate than the user's training.

        That happens when a schedule's number of steps is written into the module, since copies take fewer.
        """
        if (theirs := self._users_rate()) is None or (ours := _last_rate(copy_trainer)) is None:
            return []
        if abs(theirs[0] - ours[0]) <= 0.1 * theirs[1]:
            return []
        return [
            f"Copies end at a learning rate of {ours[0]:.2g} and your training at {theirs[0]:.2g}: "
            'the schedule counts steps, and copies take fewer. `match="steps"` gives them as many.'
        ]

    def _users_rate(self) -> tuple[float, float] | None:
        return self._rate if self.parent is None else _last_rate(self.parent)

    def unscaled(self) -> dict[str, Any]:
        """The Trainer's arguments as the user set them, for a copy that trains on all the data."""
        return asdict(self.settings)

    def _new_copy(self) -> tuple[LightningModule, list[Callback]]:
        module, callbacks, factory = opened(self._parcel)
        for holder, attribute, (home, name) in self._links:
            vars(holder)[attribute] = vars(sys.modules[home])[name]
        if factory is None:
            return remove_wandb_hooks(module), callbacks
        built = factory()
        if not isinstance(built, self.namespace.LightningModule):
            raise SetupError(f"`model_factory` must return a LightningModule like yours, not a {type(built).__name__}.")
        if built is module or {id(p) for p in built.parameters()} & {id(p) for p in module.parameters()}:
            raise SetupError("`model_factory` returned parameters that are already in use. It must build new ones.")
        for callback in callbacks:
            vars(callback).update({name: built for name, value in vars(callback).items() if value is module})
        return built, callbacks

    def _new_trainer(self, arguments: dict[str, Any], callbacks: list[Any], folder: str) -> Trainer:
        # These are read-only properties of a logger, so it takes a subclass to set them.
        properties = {"save_dir": folder, "log_dir": folder, "experiment": trackers.run}
        silent = type("Silent", (self.namespace.loggers.logger.DummyLogger,), properties)
        # For hooks that join a logger's `save_dir`, `name` and `version` themselves. A dummy's last two are empty.
        Path(folder, "version_").mkdir()
        checkpointers = [callback for callback in callbacks if is_a(callback, "callbacks.ModelCheckpoint")]
        for checkpointer in checkpointers:
            checkpointer.dirpath = folder
        return self.namespace.Trainer(
            **arguments,
            accelerator=self.device.type,
            devices=[self.device.index or 0] if self.device.type == "cuda" else 1,
            callbacks=callbacks,
            logger=silent(),
            default_root_dir=folder,
            benchmark=torch.backends.cudnn.benchmark,
            plugins=[local_environment(self.namespace)],
            enable_checkpointing=bool(checkpointers),
            enable_model_summary=False,
            enable_progress_bar=False,
            num_sanity_val_steps=0,
        )


def _last_rate(trainer: Trainer) -> tuple[float, float] | None:
    """The learning rate at which a fixed schedule has ended, and its scale. None after an early stop."""
    configs = trainer.lr_scheduler_configs
    if not configs or trainer.should_stop or any(map(is_plateau, configs)):
        return None
    group = configs[0].scheduler.optimizer.param_groups[0]
    return float(group["lr"]), max(float(group.get(key, 0)) for key in ("lr", "initial_lr", "max_lr"))


class _TrainerOf:
    """Whatever Trainer a datamodule has at the moment."""

    def __init__(self, datamodule: LightningDataModule) -> None:
        self._datamodule = datamodule

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._datamodule.trainer, name)


class _LoadInitialState(Callback):
    """Gives a copy its initial weights and random state.

    It acts in `on_fit_start`, after the module's own `setup`, which may build layers or call `seed_everything`.
    """

    def __init__(self, state: State, prepare: Callable[[LightningModule | None], None]) -> None:
        self._state, self._prepare = state, prepare

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        held = {id(weight) for group in groups for weight in group["params"]}
        if held and held.isdisjoint(map(id, pl_module.parameters())):
            raise SetupError(
                "A copy's optimiser holds none of the copy's parameters, so it would not train. "
                "Build the optimiser in `configure_optimizers`, from `self`'s parameters, or use `Study`."
            )
        load_state(pl_module, self._state)
        self._prepare(pl_module)


class StopAfter(Callback):
    """Ends a training after some steps, without changing the length that its schedules were built for.

    With None it ends nothing. `on_step` is called after each step.
    """

    def __init__(self, steps: int | None, on_step: Callable[[], None] = do_nothing) -> None:
        self._steps, self._on_step = steps, on_step

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._on_step()
        if self._steps is not None and batches_done(trainer) >= self._steps:
            stop_now(trainer)


def datamodule_with_loaders(datamodule: LightningDataModule, train: Any = None, validation: Any = None) -> Any:
    """A shallow copy of a datamodule that keeps its hooks, but hands out these loaders.

    Its `setup` does nothing, since a second `random_split` would give another split.
    """
    proxy: Any = copy.copy(datamodule)
    proxy.prepare_data = proxy.setup = proxy.teardown = do_nothing
    proxy.train_dataloader, proxy.val_dataloader = returning(train), returning([] if validation is None else validation)
    return proxy


def local_loaders(loaders: Any) -> Any:
    """Copies of loaders for use in one process: over all of their data, not one rank's share, with new workers."""
    if isinstance(loaders, list | tuple) and all(isinstance(loader, DataLoader) for loader in loaders):
        return [local_loaders(loader) for loader in loaders]
    if isinstance(loaders, dict):
        return {name: local_loaders(loader) for name, loader in loaders.items()}
    if not isinstance(loaders, DataLoader):
        return loaders
    if not isinstance(loaders.sampler, torch.utils.data.DistributedSampler):
        own = copy.copy(loaders)
        forget_workers(own)
        return own
    spec = read_loader(loaders)
    return DataLoader(Subset(spec.dataset, spec.indices.tolist()), batch_size=loaders.batch_size, **spec.options)
