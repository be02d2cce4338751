"""Every use of the libraries' private API. tests/test_compat.py fails when one of them changes."""

import multiprocessing
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import lru_cache
from subprocess import Popen
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree
from torch.utils.data import DataLoader

from gencallbacks._compat.namespaces import Callback, classes, is_a
from gencallbacks._errors import log
from gencallbacks._replaced import replaced

BatchNorm = _BatchNorm
TreeSpec = _pytree.TreeSpec
# The attribute under which `torch.compile` keeps the module that it wraps.
COMPILED = "_orig_mod"
# The function through which every `torch.save` opens its file, and its argument.
SAVE_OPENER = "torch.serialization:_open_zipfile_writer", "name_or_buffer"
# The methods in which a DataLoader reads its dataset, or starts the processes that do.
FETCHING = (
    "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch",
    "torch.utils.data._utils.fetch:_IterableDatasetFetcher.__init__",
    "torch.utils.data._utils.fetch:_IterableDatasetFetcher.fetch",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter.__init__",
)
# Take nested containers apart and put them together again. Libraries register their own, such as a model's outputs.
flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
LRU_CACHE = type(lru_cache(print))
# What Lightning and torch keep on a module for themselves, and where it runs. None of it is in a fingerprint.
BOOKKEEPING = frozenset({
    "_trainer", "_fabric", "_fabric_optimizers", "_device", "_dtype", "_current_fx_name", "_compiler_ctx",
    "_metric_attributes", "_param_requires_grad_state", "_hparams_initial", "_parameters", "_buffers",
    "_non_persistent_buffers_set", "_is_full_backward_hook", "log", "log_dict",
})  # fmt: skip
_COMPILED_METHODS = ("forward", "training_step", "validation_step", "test_step", "predict_step", "_compiler_ctx")
_SAMPLER_WRAPPERS = classes("trainer.connectors.data_connector.DistributedSamplerWrapper")


def batches_done(trainer: Trainer) -> int:
    """The number of training batches so far, those before a resumed checkpoint included.

    Inside the hooks of a batch, that batch counts too.
    """
    return trainer.fit_loop.total_batch_idx + 1


def has_forward_hook(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """`trainer.callbacks`, which Lightning sets from outside the class, where mypy cannot see it."""
    return trainer.callbacks  # type: ignore[attr-defined]


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    """`trainer.datamodule`, which Lightning sets from outside the class, where mypy cannot see it."""
    return trainer.datamodule  # type: ignore[attr-defined]


def stop_now(trainer: Trainer) -> None:
    """End a fit after this batch, whatever its `min_epochs` and `min_steps`."""
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
    trainer.should_stop = True


def replace_fit_loop(trainer: Trainer, run: Callable[[], None]) -> None:
    """Have a Trainer that has been set up call `run` in place of its own training loop."""
    trainer.fit_loop.run = run  # type: ignore[method-assign]


def validation_loaders(trainer: Trainer) -> object:
    """The Trainer's validation loaders, or None.

    `trainer.val_dataloaders` is not enough: it is None before the first validation, and without `validation_step`.
    """
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    if trainer.val_dataloaders is not None or not source.is_defined():
        return trainer.val_dataloaders
    try:
        return source.dataloader()
    except Exception:
        # A training that never validates need not have a `val_dataloader` that works.
        log.warning("`val_dataloader` failed, so there is no validation data.", exc_info=True)
        return None


def validates_by_time(trainer: Trainer) -> bool:
    """Whether `val_check_interval` is a duration. The Trainer then has no attribute of that name."""
    return getattr(trainer, "_val_check_time_interval", None) is not None


def combining_mode(trainer: Trainer) -> str:
    """The mode of the `CombinedLoader` into which Lightning has put the training loaders."""
    return trainer.fit_loop._combined_loader._mode  # type: ignore[union-attr]


def uses_inference_mode(trainer: Trainer) -> bool:
    """The Trainer's argument `inference_mode`."""
    return trainer.validate_loop.inference_mode


def is_spawned(trainer: Trainer) -> bool:
    """Whether the fit runs in other processes than the one that called it, as under ddp_spawn."""
    return is_a(trainer.strategy.launcher, "strategies.launchers._MultiProcessingLauncher")


def requeue_handlers(trainer: Trainer) -> dict[int, Callable[..., None]]:
    """Lightning's handler that checkpoints and requeues a SLURM job, by its signal. Empty outside of SLURM."""
    environment: Any = trainer._accelerator_connector.cluster_environment
    requeues = is_a(environment, "plugins.environments.SLURMEnvironment") and environment.auto_requeue
    return {environment.requeue_signal: trainer._signal_connector._slurm_sigusr_handler_fn} if requeues else {}


def communication_hook(strategy: Any) -> Callable[..., object] | None:
    """The `ddp_comm_hook` that a strategy was given, through which gradients pass. None if it has none."""
    return strategy._ddp_comm_hook if is_a(strategy, "strategies.DDPStrategy") else None


def last_call_of_fit(trainer: Trainer) -> tuple[object, str]:
    """The owner and name of the method that a fit calls last, after all hooks and the loggers' `finalize`."""
    return trainer.profiler, "describe"  # type: ignore[attr-defined]


def attached_trainer(module: LightningModule) -> Trainer | None:
    """The module's Trainer, or None where `module.trainer` would raise."""
    return module._trainer


def compiled_attributes(module: LightningModule) -> list[str]:
    """The attributes that Lightning has set on a module that came from `torch.compile`."""
    return [name for name in _COMPILED_METHODS if name in vars(module)] if module._compiler_ctx else []


def state_of_uncompiled(module: nn.Module) -> dict[str, object] | None:
    """What to pickle of a LightningModule that came from `torch.compile`. None for any other module."""
    if not vars(module).get("_compiler_ctx"):
        return None
    state = {name: value for name, value in module.__getstate__().items() if name not in _COMPILED_METHODS}
    return {**state, "_compiler_ctx": None}


def mark_uncompiled(module: LightningModule) -> None:
    """Make Lightning treat a module as one that never went through `torch.compile`."""
    module._compiler_ctx = None


def move_except(module: nn.Module, device: torch.device, staying: Collection[str]) -> None:
    """`module.to(device)`, but for the submodules with these names."""
    with ExitStack() as stack:
        for name, part in module.named_modules():
            if name in staying:
                stack.enter_context(replaced(part, "_apply", lambda *_, **__: None))
        module.to(device)


def forward_hooks(module: nn.Module) -> dict[int, Callable[..., object]]:
    """The module's own table of forward hooks. Removing an entry removes the hook."""
    return module._forward_hooks


def has_gradient_hook(weight: torch.Tensor) -> bool:
    """Whether a hook is registered that sees or changes this tensor's gradient."""
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def forget_workers(loader: DataLoader[object]) -> None:
    """Make a shallow copy of a loader start workers of its own, and leave the original's persistent ones alone."""
    loader._iterator = None


def wrapped_sampler(sampler: Any) -> object:
    """The user's sampler inside the wrapper that Lightning adds under DDP. None for any other sampler."""
    return sampler.dataset._sampler if type(sampler) in _SAMPLER_WRAPPERS else None


def version_of(tensor: torch.Tensor) -> int:
    """A count that rises whenever the tensor, or a view of it, is changed in place."""
    return tensor._version


def constants_of(node: object) -> list[float]:
    """The numbers that a node of autograd's graph has kept: a power, a threshold, or a factor."""
    saved = [getattr(node, f"_saved_{name}", None) for name in ("exponent", "beta", "delta", "other")]
    return [
        float(f"{float(each):.4g}")
        for each in saved
        if each is not None and not getattr(each, "ndim", 0) and not getattr(each, "requires_grad", False)
    ]


def skip_capture_check(optimizer: torch.optim.Optimizer) -> None:
    """Stop an optimiser from asking whether a CUDA graph is being recorded, which can outlast a small step."""
    for name in ("_cuda_graph_capture_health_check", "_accelerator_graph_capture_health_check"):
        setattr(optimizer, name, lambda: None)


def launch(process: Any) -> Popen[bytes]:
    """Start one of loky's processes, and return its `Popen`.

    `start` would refuse inside a pool's worker, and list it in `active_children`, which a script may wait for.
    """
    return process._Popen(process)


def set_socket_folder(folder: str) -> None:
    """Have multiprocessing make its sockets in this folder."""
    multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]


def threads_of(pool: ThreadPoolExecutor) -> int:
    return pool._max_workers


def resolved_interpolation(node: Any) -> dict[str, object] | None:
    """What to pickle of an OmegaConf value that calls a resolver, which a worker would lack. None for anything else."""
    text = vars(node).get("_val") if type(node).__module__.startswith("omegaconf") else None
    if not isinstance(text, str):
        return None
    resolved = node._maybe_dereference_node() if "${" in text and ":" in text else None
    return {**node.__getstate__(), "_val": resolved._val} if hasattr(resolved, "_val") else None  # type: ignore[union-attr]


def is_pairwise(estimator: object) -> bool:
    """Whether a scikit-learn estimator takes a precomputed kernel or distance. Its tags are public from version 1.6."""
    if hasattr(estimator, "__sklearn_tags__"):
        return bool(estimator.__sklearn_tags__().input_tags.pairwise)
    return hasattr(estimator, "_get_tags") and bool(estimator._get_tags()["pairwise"])


def shared_store() -> "torch.distributed.Store":
    """The key-value store through which DDP's ranks have found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which this is a view, such as a slice or a transposition, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base
