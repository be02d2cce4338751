"""Watches which of a module's tensors a forward pass uses, and in which order."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gencallbacks._state.weights import tensors
from gencallbacks._trunk.chain import paused


def order_of_use(module: nn.Module, forward: Callable[[], object]) -> list[str]:
    """The names of the tensors that a forward pass uses, in that order."""
    with torch.no_grad(), FirstUse(module) as mode:
        forward()
    return list(mode.used)


class FirstUse(TorchFunctionMode):
    """A context that notes which of a module's tensors torch functions get.

    Attributes:
        used: Their names, in the order of first use.
        trained: Those through which a gradient can flow.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in tensors(module).items()}
        self.used: dict[str, None] = {}
        self.trained: set[str] = set()
        self._really_computed = ExitStack()

    def __enter__(self) -> "FirstUse":
        self._really_computed.enter_context(paused())
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        self._really_computed.close()
        super().__exit__(*error)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        # Asking for a parameter's dtype or shape is no use of it.
        if isinstance(result, torch.Tensor | tuple) and not isinstance(result, torch.Size):
            for argument in (*args, *(kwargs or {}).values()):
                for part in argument if isinstance(argument, list | tuple) else [argument]:
                    name = self._names.get(id(part))
                    if name is not None and isinstance(part, torch.Tensor):
                        self.used[name] = None
                        self.trained.update([name] if part.requires_grad and torch.is_grad_enabled() else [])
        return result
