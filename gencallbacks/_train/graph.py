"""A step's forward and backward pass as a CUDA graph, which is launched with one call in place of hundreds.

A graph repeats the kernels that it has recorded and runs no Python. So the step must not depend on anything in Python
that changes: counters, random numbers from the CPU, or values read back from the GPU. Each of these is checked.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn
from torch.overrides import TorchFunctionMode

from gencallbacks._compat.private import COMPILED
from gencallbacks._errors import EngineNotSupported
from gencallbacks._train.attributes import PythonState
from gencallbacks._train.held_data import tensors_in
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.unread import Unread

# More gain nothing, and cuBLAS keeps a workspace for each until the process ends.
STREAMS = 4
_EAGER_STEPS = 2
_READING = {torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu}


@cache
def stream_of(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Graphed:
    """Calls `backward(batch, batch_idx)` on the current stream: as it is at first, and then by replaying its graph.

    Batches of another shape than the first are not replayed. Gradients must be zeroed in place between calls.

    Args:
        recording: Gives a context in which the Trainer's counters cannot be acted on.
        pool: The memory that the graphs on this stream share.
        generators: Gives the CUDA generators that the step draws from, other than the default one.
    """

    def __init__(
        self,
        backward: Callable[[Any, Any], None],
        module: nn.Module,
        recording: Callable[[], Any],
        pool: Any,
        generators: Callable[[], list[torch.Generator]],
    ) -> None:
        self._backward, self._module, self._recording = backward, module, recording
        self._pool, self._generators = pool, generators
        self._compiled = any(COMPILED in name for name, _ in module.named_modules())
        self._shapes: list[Any] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[torch.Tensor] = []
        self._state: PythonState | None = None
        self._calls = 0
        self._warnings: set[str] = set()

    def __call__(self, batch: Any, batch_idx: int) -> None:
        given = tensors_in(batch)
        shapes = [(tensor.shape, tensor.dtype) for tensor in given]
        self._shapes = self._shapes or shapes
        if shapes != self._shapes:
            return self._run(batch, batch_idx)
        self._calls += 1
        if self._calls <= _EAGER_STEPS:
            return self._rehearse(batch)
        if self._calls == _EAGER_STEPS + 1:
            self._record(batch)
        assert self._graph is not None
        for target, source in zip(self._inputs, given, strict=True):
            target.copy_(source)
        return self._graph.replay()

    def check(self) -> None:
        """Raise `EngineNotSupported` if something that the step can see has changed since it was recorded."""
        if self._state is not None and (name := self._state.changed()):
            raise EngineNotSupported(f"`{name}` changes during the training, which a CUDA graph would miss")

    def record_again(self) -> None:
        """For a step that depends on the epoch. The old graph stays until then, since it keeps the pool alive."""
        self._calls, self._state = 0, None

    def _run(self, batch: Any, batch_idx: Any) -> None:
        # A mode would make torch compile the module again.
        with nullcontext() if self._compiled else _NothingReadBack():
            self._backward(batch, batch_idx)

    def _rehearse(self, batch: Any) -> None:
        """A real step. The second also shows whether it waits for the GPU, which would wreck a recording."""
        host, last = Randomness(self._module, devices=False), self._calls == _EAGER_STEPS
        with _warned_of_waits(last) as caught, self._recording(), host.watched() as drew:
            self._run(batch, Unread("`batch_idx`"))
        if drew():
            raise EngineNotSupported("the step draws random numbers on the CPU, which a CUDA graph would repeat")
        before, self._warnings = self._warnings, {str(each.message) for each in caught}
        if last and self._warnings - before:
            raise EngineNotSupported("the step waits for the GPU, which a CUDA graph cannot")

    def _record(self, batch: Any) -> None:
        own = apply_to_collection(batch, torch.Tensor, torch.clone)
        graph, inputs, self._state = torch.cuda.CUDAGraph(), tensors_in(own), PythonState(self._module)
        for generator in self._generators():
            graph.register_generator_state(generator)
        # Other threads, such as one that pins the user's batches, may go on using the GPU.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        try:
            with self._recording():
                self._run(own, Unread("`batch_idx`"))
        finally:
            graph.capture_end()
        self._graph, self._inputs = graph, inputs
        self.check()


@contextmanager
def _warned_of_waits(on: bool) -> Iterator[list[warnings.WarningMessage]]:
    """Collects warnings. If `on`, each operation that waits for the GPU gives one."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("warn" if on else before)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        torch.cuda.set_sync_debug_mode(before)


class _NothingReadBack(TorchFunctionMode):
    """Makes what a step reads from the GPU `Unread`, as `loss.item()` for a log."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READING and args[0].is_cuda:
            return Unread("a value that it reads from the GPU")
        return func(*args, **(kwargs or {}))
