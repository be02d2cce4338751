"""The user's learning algorithm, captured so that it can be run again on other examples."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint

from gencallbacks._compat.namespaces import (
    Callback,
    callbacks_of_kind,
    is_a,
    local_environment,
    namespace_of,
    overrides,
)
from gencallbacks._compat.private import (
    callbacks_of,
    datamodule_of,
    uses_inference_mode,
)
from gencallbacks._errors import SetupError
from gencallbacks._loaders.stand_ins import datamodule_with_loaders, local_loaders
from gencallbacks._loaders.training_data import TrainingSource
from gencallbacks._replaced import replaced
from gencallbacks._state.attributes import DataAttributes, reachable
from gencallbacks._state.memory import free_if_large
from gencallbacks._state.stubs import do_nothing, returning
from gencallbacks._state.weights import State, left_on_cpu, load_state
from gencallbacks._train.copying import remove_wandb_hooks
from gencallbacks._train.hooks import is_ours, runs_users_code
from gencallbacks._train.loggers import silent_loggers
from gencallbacks._train.settings import TrainerSettings, is_plateau
from gencallbacks._workers.isolation import Snapshot
from gencallbacks._workers.serve import one_copy, opened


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
        callbacks: The user's callbacks that copies get.
        data: The snapshot that will hold the data.
        validate: The user's argument. Copies validate unless it is False.

    Attributes:
        parent: The user's Trainer. None in a worker.
        settings: The Trainer's arguments that shape the training.
        start: The initial weights of every copy. Read when the fit starts; `try_a_copy` adds those of lazy layers.
        left_out: The places of callbacks that fail in a copy, which then trains without them.
        validation_acts: Whether the user's fit was seen to act on its validation.
        source: The user's first training loader, and `validation` their validation loaders.
        own_precision: Whether copies get the user's precision plugin, and not one that is made from `settings`.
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
        self.parent = trainer
        self._parcel = data.parcel((module, list(callbacks), factory, trainer.precision_plugin))
        self._loggers, self._inference_mode = list(map(type, trainer.loggers)), uses_inference_mode(trainer)
        before_ours = takewhile(lambda each: not is_ours(each), callbacks_of(trainer))
        self._our_place = sum(any(each is copied for copied in callbacks) for each in before_ours)
        self.device, self.datamodule = trainer.strategy.root_device, datamodule_of(trainer)
        self.namespace = namespace_of(type(module))
        self.settings = TrainerSettings.of(trainer)
        self.start: State = {}
        self.validate, self.validation_acts, self.own_precision = validate, False, True
        self.left_out: list[int] = []
        self.source = TrainingSource(None)
        self.data_attributes, self.has_plateau = DataAttributes(), False
        self.on_cpu: list[str] = []
        self.validation: Any = None
        # Where the data holds a global that the module uses too, such as a config that a curriculum changes.
        self._links: list[tuple[object, str, tuple[str, str]]] = []

    def training_starts(self, source: TrainingSource, validation: object) -> None:
        """Read what `setup` cannot know yet: the training data, and the validation loaders."""
        self.source, self.validation = source, validation
        self.data_attributes = DataAttributes(source.loader, self.datamodule)
        self.has_plateau = any(map(is_plateau, self.parent.lr_scheduler_configs))
        self._links = [
            (holder, attribute, self._parcel.globals[id(value)][1])
            for holder in reachable(source.loader, self.datamodule)
            for attribute, value in getattr(holder, "__dict__", {}).items()
            if id(value) in self._parcel.globals
        ]
        self.on_cpu = left_on_cpu(self.parent.lightning_module, self.device)

    @property
    def linked(self) -> list[object]:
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

    @property
    def precision_plugin(self) -> object:
        """An untouched copy of the Trainer's, to look at."""
        return self._untrained[2]

    @property
    def validates(self) -> bool:
        """Whether a copy's Lightning fit runs the user's validation."""
        has_data = self.validation is not None and bool(self.settings.limit_val_batches)
        return self.validate is not False and has_data and overrides(self.template, "validation_step")

    @property
    def has_own_hooks(self) -> bool:
        """Whether a copy's fit runs code of the user's beside the steps: a hook, or a callback."""
        return runs_users_code(self.template, self.datamodule, self.callbacks)

    @cached_property
    def _untrained(self) -> tuple[LightningModule, list[Callback], object]:
        with one_copy():
            return self._new_copy()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "parent": None}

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
        make_loader: Callable[[object], object],
        arguments: dict[str, object],
        prepare: Callable[[LightningModule | None], None],
        *extra: Callback,
        start: State | None = None,
        in_our_place: Sequence[Callback] = (),
        validation: object = None,
    ) -> Fit:
        """Train a copy with a Trainer of its own, which writes only to a temporary folder.

        Args:
            make_loader: Builds the training loader that takes the place of the user's, which it is given.
            arguments: The Trainer's arguments.
            prepare: Sets the random state. It is called with None before the loader and before the copy are
                built, and with the copy just before it trains.
            extra: Callbacks to add after the learner's own.
            start: Initial weights to use in place of the shared ones.
            in_our_place: Callbacks to add among those, where the user has put the study's.
            validation: A loader to use in place of the user's validation loader.
        """
        # Unpickling sets the user's globals, so the copy that is looked at must not be made in the midst of a fit.
        _ = self.template
        # A copy and its Trainer refer to each other, so earlier ones would pile up before Python frees them by itself.
        free_if_large(self.weight_bytes)
        with (
            one_copy(),
            tempfile.TemporaryDirectory(prefix="gencallbacks-", ignore_cleanup_errors=True) as folder,
            ExitStack() as cleanup,
        ):
            self.data_attributes.restore()
            cleanup.callback(self.data_attributes.restore)
            prepare(None)
            loader = make_loader(self.source.loader)
            prepare(None)
            module, callbacks, plugin = self._new_copy()
            # The Trainer's list already holds what `configure_callbacks` returned, less what copies must not have.
            vars(module).update(configure_callbacks=returning([]), prepare_data=do_nothing)
            kept = [each if place not in self.left_out else Callback() for place, each in enumerate(callbacks)]
            kept[self._our_place : self._our_place] = in_our_place
            starter = _LoadInitialState(self.start if start is None else start, prepare)
            arguments = arguments if self.validates else {**arguments, "limit_val_batches": 0}
            trainer = self._new_trainer(arguments, [starter, *kept, *extra], plugin, folder)
            try:
                self._fit_on(trainer, module, callbacks, loader, make_loader, validation or self.validation)
            except SystemExit as exit_:
                raise RuntimeError(f"a copy called `sys.exit({exit_.code})`") from exit_
        return Fit(module, trainer)

    def _fit_on(
        self,
        trainer: Trainer,
        module: LightningModule,
        callbacks: Sequence[Callback],
        loader: object,
        make_loader: Callable[[object], object],
        validation: object,
    ) -> None:
        """Fit on the copy's data, which also takes the place of the user's wherever their code could look for it."""
        validation = local_loaders(validation) if self.validates else None
        owner = module if self.datamodule is None else self.datamodule
        reloads = bool(self.settings.reload_dataloaders_every_n_epochs) and overrides(owner, "train_dataloader")
        users, ask_user = self.source.loader, owner.train_dataloader

        def train_dataloader() -> object:
            current = make_loader(ask_user()) if reloads and trainer.current_epoch else loader
            combines = self.source.mode != "max_size_cycle" and isinstance(current, list | tuple | dict)
            return self.namespace.utilities.CombinedLoader(current, self.source.mode) if combines else current

        proxy = None if self.datamodule is None else datamodule_with_loaders(self.datamodule, loader, validation)
        cut = {id(users): loader, id(getattr(users, "dataset", users)): getattr(loader, "dataset", loader)}
        for holder in (proxy, *([] if reloads and proxy is None else [module]), *callbacks):
            attributes = getattr(holder, "__dict__", {})
            attributes.update({name: cut[id(value)] for name, value in attributes.items() if id(value) in cut})
        if proxy is None:
            with replaced(module, "train_dataloader", train_dataloader):
                trainer.fit(module, val_dataloaders=validation)
            return
        vars(proxy).update(train_dataloader=train_dataloader)
        if reloads and validation is not None:
            vars(proxy)["val_dataloader"] = lambda: (
                local_loaders(owner.val_dataloader()) if trainer.current_epoch else validation
            )
        # A `collate_fn` is a method of the original, and so is what builds a loader anew.
        _write_through(proxy, self.datamodule)
        with replaced(self.datamodule, "trainer", _TrainerOf(proxy)):
            trainer.fit(module, datamodule=proxy)

    def _new_copy(self) -> tuple[LightningModule, list[Callback], object]:
        module, callbacks, factory, plugin = opened(self._parcel)
        for holder, attribute, (home, name) in self._links:
            vars(holder)[attribute] = vars(sys.modules[home])[name]
        if factory is None:
            return remove_wandb_hooks(module), callbacks, plugin
        built = factory()
        if not isinstance(built, self.namespace.LightningModule):
            raise SetupError(f"`model_factory` must return a LightningModule like yours, not a {type(built).__name__}.")
        if built is module or {id(p) for p in built.parameters()} & {id(p) for p in module.parameters()}:
            raise SetupError("`model_factory` returned parameters that are already in use. It must build new ones.")
        for callback in callbacks:
            vars(callback).update({name: built for name, value in vars(callback).items() if value is module})
        return built, callbacks, plugin

    def _new_trainer(
        self, arguments: dict[str, object], callbacks: list[Callback], plugin: object, folder: str
    ) -> Trainer:
        checkpointers = callbacks_of_kind(callbacks, ModelCheckpoint)
        for checkpointer in checkpointers:
            # A hook may read from a folder that it knows. What a copy writes there stays in its own view.
            if checkpointer.dirpath is None or "://" in str(checkpointer.dirpath):
                checkpointer.dirpath = folder
        return self.namespace.Trainer(
            **{**arguments, **({"precision": None} if self.own_precision else {})},
            accelerator=self.device.type,
            devices=[self.device.index or 0] if self.device.type == "cuda" else 1,
            callbacks=callbacks,
            logger=silent_loggers(self.namespace, self._loggers, folder),
            default_root_dir=folder,
            benchmark=torch.backends.cudnn.benchmark,
            inference_mode=self._inference_mode,
            plugins=[local_environment(self.namespace), *([plugin] if self.own_precision else [])],
            enable_checkpointing=any(is_a(callback, "callbacks.Checkpoint") for callback in callbacks),
            enable_model_summary=False,
            enable_progress_bar=any(is_a(callback, "callbacks.ProgressBar") for callback in callbacks),
        )


def _write_through(proxy: object, original: object) -> None:
    """Have the original get each attribute that is set on its proxy, as by a hook that changes the batch size."""
    kind: Any = type(proxy)

    def __setattr__(self: object, name: str, value: object) -> None:
        kind.__setattr__(self, name, value)
        if name != "trainer":
            setattr(original, name, value)

    proxy.__class__ = type(kind.__name__, (kind,), {"__setattr__": __setattr__, "__module__": kind.__module__})


class _TrainerOf:
    """Whatever Trainer a datamodule has at the moment."""

    def __init__(self, datamodule: LightningDataModule) -> None:
        self._datamodule = datamodule

    def __getattr__(self, name: str) -> object:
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
