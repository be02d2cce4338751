"""A module's parameters and buffers by their plain names, and moving them in and out."""

import mmap
import tempfile
from collections.abc import Mapping
from itertools import chain

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from gencallbacks._compat.private import COMPILED
from gencallbacks._errors import SetupError
from gencallbacks._workers.parcel import check_disk

State = dict[str, np.ndarray]
Weights = Mapping[str, torch.Tensor]
_ALIGNMENT = 64
_WIDENED = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


def uncompiled_name(name: str) -> str:
    """A parameter's or submodule's name without the parts that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != COMPILED)


def tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The live parameters and buffers. Tied weights appear once, and lazy ones only when they exist."""
    named = chain(module.named_parameters(), module.named_buffers())
    return {uncompiled_name(name): tensor for name, tensor in named if not is_lazy(tensor) and not tensor.is_sparse}


def as_one_member(module: nn.Module) -> dict[str, torch.Tensor]:
    """The live parameters and buffers, each [1, ...]: the form in which a stack of one copy would hold them."""
    return {name: tensor.detach()[None] for name, tensor in tensors(module).items()}


def is_continuous(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds real or complex numbers, as opposed to counts, indices or flags."""
    return tensor.is_floating_point() or tensor.is_complex()


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as pairs of reals, [..., 2], and any other as it is. Weights are measured in this form."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def real_array(array: np.ndarray) -> np.ndarray:
    """`as_real` for an array. It shares the original's memory."""
    return as_real(torch.from_numpy(np.asarray(array))).numpy()


def sizes_of(module: nn.Module) -> dict[str, int]:
    """How many real numbers each of a module's parameters and buffers holds."""
    return {name: as_real(tensor).numel() for name, tensor in tensors(module).items()}


def widened(tensor: torch.Tensor, device: str | None = None) -> torch.Tensor:
    """A tensor in at least single precision, without its graph. It may share the original's memory."""
    return tensor.detach().to(device or tensor.device, _WIDENED.get(tensor.dtype, tensor.dtype))


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A NumPy copy of a tensor, which shares no memory with it. NumPy has no bfloat16, so half precision is widened."""
    dtype = _WIDENED.get(tensor.dtype, tensor.dtype)
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy()


def state_of(module: nn.Module) -> State:
    """NumPy copies of a module's parameters and buffers, by name."""
    return {name: as_array(tensor) for name, tensor in tensors(module).items()}


def state_on_disk(module: nn.Module) -> State:
    """The same, for copies that are kept for long. See `on_disk`."""
    return on_disk(tensors(module))


def on_disk(named: Weights) -> State:
    """NumPy copies of tensors, mapped from a temporary file, so that they take no memory that a training needs."""
    places = {}
    with tempfile.TemporaryFile() as file:
        for name, tensor in named.items():
            array = widened(tensor, "cpu").resolve_conj().contiguous().numpy()
            check_disk(array.nbytes)
            places[name] = array.shape, array.dtype, file.tell()
            file.write(array.reshape(-1).view(np.uint8).data)
            file.write(bytes(-file.tell() % _ALIGNMENT))
        file.write(bytes(_ALIGNMENT))
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0)
    return {name: np.ndarray(shape, dtype, mapped, offset) for name, (shape, dtype, offset) in places.items()}


def left_on_cpu(module: nn.Module, device: torch.device) -> list[str]:
    """The submodules that a training on this device keeps on the CPU, as is done with a large embedding."""
    places = {name: {each.device.type for each in part.parameters()} for name, part in module.named_modules()}
    if places[""] <= {"cpu"} or device.type == "cpu":
        return []
    return [uncompiled_name(name) for name, kinds in places.items() if kinds == {"cpu"}]


def load_state(module: nn.Module, state: Mapping[str, np.ndarray | torch.Tensor]) -> None:
    """Overwrite the named parameters and buffers in place, from arrays or from tensors on any device.

    Names that the module lacks are skipped. A buffer may change its shape; a parameter that would raises `SetupError`.
    A complex tensor may be given as pairs of reals.
    """
    live = {uncompiled_name(name): tensor for name, tensor in chain(module.named_parameters(), module.named_buffers())}
    parameters = {uncompiled_name(name) for name, _ in module.named_parameters()}
    with torch.no_grad():
        for name, array in state.items():
            if name not in live:
                continue
            tensor, value = live[name], array if isinstance(array, torch.Tensor) else torch.from_numpy(array)
            if tensor.is_complex() and not value.is_complex() and value.shape[-1:] == (2,):
                value = torch.complex(value[..., 0], value[..., 1])
            if is_lazy(tensor):
                tensor.materialize(value.shape)  # type: ignore[attr-defined]
            if tensor.shape == value.shape:
                tensor.copy_(value)
            elif name in parameters:
                raise SetupError(
                    f"The parameter {name} has the shape {tuple(tensor.shape)} here and {tuple(value.shape)} in "
                    "the study. Every run must build the same model; check `model_factory` if you gave one."
                )
            else:
                tensor.data = value.detach().to(tensor.device, tensor.dtype, copy=True)


def load_fitting(module: nn.Module, state: Mapping[str, np.ndarray]) -> None:
    """`load_state` for an earlier state of a module. What has changed its shape since then stays as it is."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors(module).items()}
    load_state(module, {name: array for name, array in state.items() if array.shape == shapes.get(name)})


def lay_out_convolutions(module: nn.Module, layout: torch.memory_format) -> None:
    """Store the kernels of all 2D convolutions in this layout. Their outputs then come in it too."""
    for part in module.modules():
        if isinstance(part, nn.Conv2d):
            part.weight.data = part.weight.data.to(memory_format=layout)


def changed(before: Mapping[str, np.ndarray], module: nn.Module) -> list[str]:
    """The names of the module's parameters and buffers whose values differ from `before`."""
    now = tensors(module)
    return [name for name, array in before.items() if name in now and not _is_same(now[name], array)]


def _is_same(tensor: torch.Tensor, array: np.ndarray) -> bool:
    """Whether the two have the same bytes, so that NaN equals NaN."""
    own = widened(tensor, "cpu").resolve_conj().contiguous().numpy()
    first, second = (np.ascontiguousarray(each).reshape(-1).view(np.uint8) for each in (own, array))
    return np.array_equal(first, second)


def is_finite(module: nn.Module) -> bool:
    """Whether no parameter diverged. Buffers may hold infinity by design, as attention masks do."""
    return all(bool(each.isfinite().all()) for each in tensors(module).values() if isinstance(each, nn.Parameter))
