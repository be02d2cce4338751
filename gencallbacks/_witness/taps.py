"""Watches a forward pass for products with trained weights, and hands over their inputs and their outputs' gradients.

It watches torch's functions and not modules. So it also finds a weight that is tied, transposed or sliced.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from gencallbacks._compat.private import base_of
from gencallbacks._witness.products import Convolution, Dense, Lookup, Product

_ATTENTION = inspect.signature(F.multi_head_attention_forward)


@dataclass(frozen=True)
class View:
    """A trained tensor, or a part or transposition of one."""

    name: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    whole: torch.Tensor = field(compare=False)

    def change(self, start: torch.Tensor | None) -> torch.Tensor:
        """How far it has moved, if the whole tensor began as `start`. Without that, it is taken to have begun at 0."""
        whole = self.whole.detach()
        moved = torch.empty_strided(whole.shape, whole.stride(), dtype=torch.float32, device=whole.device).copy_(whole)
        if start is not None:
            moved -= start.to(moved)
        return moved.as_strided(self.size, self.stride, self.offset)


@dataclass(frozen=True)
class Site:
    """One use of a trained weight. `axes` counts the axes of its positions, and `bias` is None unless it is trained."""

    product: Product
    weight: View
    bias: View | None
    axes: int


Listener = Callable[[Site, torch.Tensor, torch.Tensor], None]


class Taps(TorchFunctionMode):
    """A context in which each product with one of the `weights` is tapped. `backward` then visits them all.

    With `opens_attention`, that includes the products inside torch's attention.
    """

    def __init__(self, weights: Mapping[str, torch.Tensor], opens_attention: bool = True) -> None:
        super().__init__()
        real = {name: weight for name, weight in weights.items() if weight.is_floating_point()}
        self._weights = {id(weight): (name, weight) for name, weight in real.items()}
        # It is added to each output. Its gradient needs those of all outputs, and none of a weight.
        self._anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        self._listener: Listener | None = None
        self._handlers: dict[Any, Callable[..., Any]] = {
            F.linear: self._linear,
            F.embedding: self._embedding,
            **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), self._convolution),
            **dict.fromkeys((torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__), self._matmul),
            **dict.fromkeys((torch.mm, torch.Tensor.mm), self._matmul),
            torch.addmm: self._addmm,
        }
        if opens_attention:
            self._handlers[F.multi_head_attention_forward] = self._attention

    def backward(
        self, total: torch.Tensor, listener: Listener, weights: Sequence[torch.Tensor] = ()
    ) -> Sequence[torch.Tensor | None]:
        """Give the listener each site, its input and the gradient of `total` at its output, from the last one back.

        Returns the gradients of the `weights`.
        """
        # A step may call autograd itself, and that is not our backward pass.
        self._listener = listener
        try:
            return torch.autograd.grad(total, [self._anchor, *weights], allow_unused=True)[1:]
        finally:
            self._listener = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = self._handlers.get(func)
        if handler is None or not torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        return handler(func, *args, **(kwargs or {}))

    def _linear(self, func: Any, input: Any, weight: Any, bias: Any = None) -> Any:
        output = func(input, weight, bias)
        return self._tapped(Dense(), input, weight, bias, output) if weight.ndim == 2 else output

    def _matmul(self, func: Any, input: Any, *rest: Any, **options: Any) -> Any:
        output = func(input, *rest, **options)
        if options or not isinstance(rest[0], torch.Tensor) or rest[0].ndim != 2 or self._view(rest[0]) is None:
            return output
        return self._tapped(Dense(), input, rest[0].T, None, output)

    def _addmm(self, func: Any, *args: Any, **options: Any) -> Any:
        output = func(*args, **options)
        if options or self._view(args[2]) is None:
            return output
        return self._tapped(Dense(), args[1], args[2].T, args[0], output)

    def _embedding(self, func: Any, input: Any, weight: Any, *rest: Any, **options: Any) -> Any:
        return self._tapped(Lookup(), input, weight, None, func(input, weight, *rest, **options))

    def _convolution(
        self,
        func: Any,
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        output, kernel = func(input, weight, bias, stride, padding, dilation, groups), tuple(weight.shape[2:])
        if input.ndim != weight.ndim:
            return output
        product = Convolution(
            groups=groups,
            function=func,
            kernel=kernel,
            stride=_per_axis(stride, len(kernel)),
            padding=padding if isinstance(padding, str) else _per_axis(padding, len(kernel)),
            dilation=_per_axis(dilation, len(kernel)),
        )
        return self._tapped(product, input, weight, bias, output)

    def _attention(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """torch's attention hides its four linear maps, so they are applied here, and it gets identities for them."""
        given = _ATTENTION.bind(*args, **kwargs).arguments
        if given.get("use_separate_proj_weight"):
            matrices = [given[f"{name}_proj_weight"] for name in "qkv"]
        else:
            matrices = list(given["in_proj_weight"].chunk(3))
        last = given["out_proj_weight"]
        if all(self._view(matrix) is None for matrix in (*matrices, last)):
            return func(*args, **kwargs)
        biases = [None] * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
        names, identity = ("query", "key", "value"), torch.eye(len(last), dtype=last.dtype, device=last.device)
        projected = {
            name: self._linear(F.linear, given[name], matrix, bias)
            for name, matrix, bias in zip(names, matrices, biases, strict=True)
        }
        identities = dict.fromkeys(("q_proj_weight", "k_proj_weight", "v_proj_weight", "out_proj_weight"), identity)
        plain = {"use_separate_proj_weight": True, "in_proj_weight": None, "in_proj_bias": None, "out_proj_bias": None}
        mixed, attention = func(**{**given, **projected, **identities, **plain})
        return self._linear(F.linear, mixed, last, given["out_proj_bias"]), attention

    def _tapped(self, product: Product, given: Any, weight: Any, bias: Any, output: torch.Tensor) -> torch.Tensor:
        view = self._view(weight)
        if view is None or output.ndim < 2 or given.layout != torch.strided or given.is_nested:
            return output
        has_bias = bias is not None and bias.shape == weight.shape[:1]
        site = Site(product, view, self._view(bias) if has_bias else None, output.ndim - 1)
        # The sum is a new tensor, so the hook gets its gradient even if it is changed in place later.
        output = output + self._anchor
        output.register_hook(partial(self._hear, site, given.detach()))
        return output

    def _hear(self, site: Site, given: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if self._listener is not None and gradient is not None:
            self._listener(site, given, site.product.channels_last(gradient).float())

    def _view(self, tensor: torch.Tensor) -> View | None:
        name, whole = self._weights.get(id(base_of(tensor)), (None, None))
        if name is None or whole is None:
            return None
        offset = int(tensor.storage_offset() - whole.storage_offset())
        return View(name, tuple(tensor.shape), tensor.stride(), offset, whole)


def _per_axis(setting: int | Sequence[int], axes: int) -> tuple[int, ...]:
    values = (setting,) if isinstance(setting, int) else tuple(setting)
    return values * axes if len(values) == 1 else values
