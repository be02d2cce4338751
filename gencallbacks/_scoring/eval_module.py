"""Runs a module's own step outside of training: in eval mode, with nothing logged and nothing optimised."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, cast

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import LightningDataModule, LightningModule, Trainer

from gencallbacks._compat.namespaces import classes, namespace_of, overrides
from gencallbacks._compat.private import attached_trainer, datamodule_of, move_except
from gencallbacks._loaders.stand_ins import datamodule_with_loaders
from gencallbacks._replaced import replaced
from gencallbacks._scoring.averagers import WeightAveragers
from gencallbacks._state.randomness import Randomness
from gencallbacks._state.stubs import do_nothing, returning
from gencallbacks._workers.process_state import apply_torch_settings, torch_settings

BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_MUTED = ("log", "log_dict", "print", "clip_gradients", "toggle_optimizer", "untoggle_optimizer")


class EvalModule:
    """A module that is ready to be scored, as `evaluating` gives it.

    Attributes:
        module: The LightningModule, in eval mode.
        device: Where it is, and where `feed` puts batches.
        holders: The callbacks and optimisers that hold weights for it.
        keeps_batches_on: The accelerator on which batches may stay. None if a hook wants them before they move.
        tolerance: The share by which a score may change through rounding alone.
    """

    def __init__(
        self,
        module: LightningModule,
        datamodule: LightningDataModule | None,
        device: torch.device,
        averagers: WeightAveragers,
    ) -> None:
        self.module, self.device, self.averagers = module, device, averagers
        # Accelerators pick other kernels, and may use fewer bits, for other batch sizes.
        self.tolerance = 1e-3 if device.type == "cpu" else 1e-2
        self._hooks = [getattr(datamodule if overrides(datamodule, hook) else module, hook) for hook in BATCH_HOOKS]
        hooked = any(overrides(owner, hook) for owner in (module, datamodule) for hook in BATCH_HOOKS[:2])
        self.keeps_batches_on = device if device.type != "cpu" and not hooked else None
        floats = {parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()}
        self._dtype = floats.pop() if len(floats) == 1 and floats != {torch.float32} else None

    @cached_property
    def randomness(self) -> Randomness:
        """The generators that the module may draw from."""
        return Randomness(self.module)

    def seed(self, seed: int | None) -> None:
        if seed is not None:
            self.randomness.seed(seed)

    def feed(self, data: Any) -> object:
        """A batch as Lightning would hand it to a step. It is copied first, since steps may change it in place."""
        flat = type(data) is list and all(type(part) is torch.Tensor for part in data)
        data = [part.clone() for part in data] if flat else copy.deepcopy(data)
        if self._dtype is not None:
            data = apply_to_collection(data, torch.Tensor, self._cast, allow_frozen=True)
        before, transfer, after = self._hooks
        return after(transfer(before(data, 0), self.device, 0), 0)

    @contextmanager
    def with_own_optimizers(self) -> Iterator[None]:
        """Let the module reach the optimisers among its `averagers`, in place of their stand-ins."""
        trainer, own = self.module.trainer, self.averagers.optimizers
        wrapper = namespace_of(type(self.module)).core.optimizer.LightningOptimizer
        raw = [own.get(place, stand_in) for place, stand_in in enumerate(trainer.optimizers)]
        wrapped = [wrapper(each) if place in own else each for place, each in enumerate(raw)]
        optimizers = returning(wrapped[0] if len(wrapped) == 1 else wrapped)
        with replaced(trainer, "optimizers", raw), replaced(self.module, "optimizers", optimizers):
            yield

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor


@contextmanager
def evaluating(
    module: LightningModule, trainer: Any, averagers: WeightAveragers | None = None, on_cpu: Collection[str] = ()
) -> Iterator[EvalModule]:
    """Make a module ready to be scored, for the length of the block.

    It is put in eval mode, on the Trainer's device, in at least float32, and its logging and optimisers do nothing.
    Afterwards it has its own modes, device, precision and Trainer again. `trainer` is a Trainer or a `TrainerView`,
    and the submodules that are named in `on_cpu` stay there.
    """
    eval_trainer = _EvalTrainer(trainer, module)
    with ExitStack() as undo:
        # A module's own autocast would keep its casts until this block ends, and so miss all weights loaded later.
        undo.enter_context(torch.autocast(trainer.strategy.root_device.type, enabled=False, cache_enabled=False))
        if trainer.strategy.root_device.type == "cuda":
            # TF32 rounds to three digits, in a way that depends on the batch's size. A close fit's loss is smaller.
            undo.callback(apply_torch_settings, torch_settings())
            torch.set_float32_matmul_precision("highest")
            torch.backends.cudnn.allow_tf32 = False
        for part in module.modules():
            undo.callback(setattr, part, "training", part.training)
        # A step that reads gradients, as SAM does, must not find those of the last training step.
        for parameter in [each for each in module.parameters() if each.grad is not None]:
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        undo.callback(setattr, module, "trainer", attached_trainer(module))
        places = [each.device for each in module.parameters()]
        undo.callback(move_except, module, max(places, key=lambda d: d.type != "cpu", default=module.device), on_cpu)
        module.trainer = eval_trainer  # type: ignore[assignment]
        move_except(module, trainer.strategy.root_device, on_cpu)
        # Rounding in half precision would drown the differences between runs.
        dtypes = {parameter.dtype for parameter in module.parameters()}
        if dtypes in ({torch.float16}, {torch.bfloat16}):
            undo.callback(module.to, dtypes.pop())
            module.float()
        evaluator = EvalModule(
            module, eval_trainer.datamodule, trainer.strategy.root_device, averagers or WeightAveragers()
        )
        optimizers = eval_trainer.optimizers
        schedulers = [config.scheduler for config in eval_trainer.lr_scheduler_configs]
        stubs: dict[str, Callable[..., object]] = {
            **dict.fromkeys(_MUTED, do_nothing),
            "manual_backward": lambda loss, *args, **kwargs: loss.backward(),
            "optimizers": returning(optimizers[0] if len(optimizers) == 1 else optimizers),
            "lr_schedulers": returning(schedulers[0] if len(schedulers) == 1 else schedulers or None),
            "toggled_optimizer": lambda *args, **kwargs: nullcontext(),
            "all_gather": _unchanged,
        }
        for name, stub in stubs.items():
            undo.enter_context(replaced(module, name, stub))
        module.eval()
        yield evaluator


class _EvalTrainer:
    """What a step sees as `self.trainer` while it is scored: a Trainer that is validating and logs nothing.

    Its optimisers, schedules, strategy and metrics are stand-ins, so that the step cannot change the real training.
    """

    training = sanity_checking = testing = predicting = False
    validating = evaluating = True
    save_checkpoint = staticmethod(do_nothing)

    def __init__(self, trainer: Trainer, module: LightningModule) -> None:
        self._real, self.lightning_module, self.model = trainer, module, module
        states = namespace_of(type(module)).trainer.states
        self.state = states.TrainerState(
            states.TrainerStatus.RUNNING, states.TrainerFn.FITTING, states.RunningStage.VALIDATING
        )
        self.optimizers = [_NoOpOptimizer(optimizer) for optimizer in trainer.optimizers]
        configs: list[Any] = trainer.lr_scheduler_configs
        self.lr_scheduler_configs = [replace(config, scheduler=_NoOpOptimizer(config.scheduler)) for config in configs]
        self.callback_metrics, self.logged_metrics = dict(trainer.callback_metrics), dict(trainer.logged_metrics)
        self.strategy = SimpleNamespace(
            root_device=trainer.strategy.root_device,
            optimizers=self.optimizers,
            lr_scheduler_configs=self.lr_scheduler_configs,
            barrier=do_nothing,
            **dict.fromkeys(("all_gather", "broadcast", "reduce"), _unchanged),
        )
        self.logger = classes("loggers.logger.DummyLogger")[0]()
        self.loggers = [self.logger]
        real = datamodule_of(trainer)
        self.datamodule = None if real is None else datamodule_with_loaders(real)
        if self.datamodule is not None:
            self.datamodule.trainer = cast(Trainer, self)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_real"), name)


class _NoOpOptimizer:
    """A read-only view of an optimiser or scheduler. Attributes come as copies, and only `get_*` methods work."""

    def __init__(self, real: object) -> None:
        self._real = real

    def step(self, closure: object = None, *args: object, **kwargs: object) -> object:
        return closure() if callable(closure) else None

    def __getattr__(self, name: str) -> object:
        real = object.__getattribute__(self, "_real")
        # Lightning's wrapper has the optimiser under this name.
        return self if name == "optimizer" and not hasattr(real, name) else _detached(name, getattr(real, name))


def _detached(name: str, value: Any) -> object:
    """An attribute of an optimiser or scheduler, in a form through which the original cannot be changed."""
    if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        return _NoOpOptimizer(value)
    if name == "param_groups":
        return [{**copy.deepcopy({k: v for k, v in group.items() if k != "params"}), "params": []} for group in value]
    if callable(value):
        return (lambda: copy.deepcopy(value())) if name.startswith("get_") else do_nothing
    return defaultdict(dict) if name == "state" else copy.deepcopy(value)


def _unchanged(data: object, *args: object, **kwargs: object) -> object:
    return data
