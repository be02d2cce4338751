"""Watches a forward pass for products with trained weights, and hands over their inputs and their outputs' gradients.

It watches torch's functions and not modules. So it also finds a weight that is tied, transposed or sliced.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gencallbacks._compat.private import base_of
from gencallbacks._witness.operations import OPERATIONS, Operation
from gencallbacks._witness.products import Product


@dataclass(frozen=True)
class View:
    """A trained tensor, or a part or transposition of one."""

    name: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    whole: Tensor = field(compare=False)

    def change(self, start: Tensor | None) -> Tensor:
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


Listener = Callable[[Site, Tensor, Tensor], None]


class Taps(TorchFunctionMode):
    """A context in which each product with one of the `weights` is tapped. `backward` then visits them all.

    With `opens_attention`, that includes the products inside torch's attention.
    """

    def __init__(self, weights: Mapping[str, Tensor], opens_attention: bool = True) -> None:
        super().__init__()
        real = {name: weight for name, weight in weights.items() if weight.is_floating_point()}
        self._weights = {id(weight): (name, weight) for name, weight in real.items()}
        # It is added to each output. Its gradient needs those of all outputs, and none of a weight.
        self._anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        self._listener: Listener | None = None
        self._operations = dict(OPERATIONS)
        if not opens_attention:
            del self._operations[F.multi_head_attention_forward]

    def backward(self, total: Tensor, listener: Listener, weights: Sequence[Tensor] = ()) -> Sequence[Tensor | None]:
        """Give the listener each site, its input and the gradient of `total` at its output, from the last one back.

        Returns the gradients of the `weights`.
        """
        # A step may call autograd itself, and that is not our backward pass.
        self._listener = listener
        try:
            return torch.autograd.grad(total, [self._anchor, *weights], allow_unused=True)[1:]
        finally:
            self._listener = None

    def __torch_function__(
        self, func: Operation, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        handler = self._operations.get(func)
        if handler is None or not torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        return handler(self, func, *args, **(kwargs or {}))

    def is_trained(self, weight: Tensor) -> bool:
        """Whether it is one of the `weights`, or a view of one."""
        return self._view(weight) is not None

    def tapped(self, product: Product, given: Tensor, weight: Tensor, bias: Tensor | None, output: Tensor) -> Tensor:
        """The output of a product, which `backward` will visit if the weight is trained.

        The weight is [outputs, inputs, ...], or [rows, outputs] for a `Lookup`. Pass a transposed view of any other.
        """
        view = self._view(weight)
        if view is None or output.ndim < 2 or given.layout != torch.strided or given.is_nested:
            return output
        has_bias = bias is not None and bias.shape == weight.shape[:1]
        site = Site(product, view, self._view(bias) if bias is not None and has_bias else None, output.ndim - 1)
        # The sum is a new tensor, so the hook gets its gradient even if it is changed in place later.
        output = output + self._anchor
        output.register_hook(partial(self._hear, site, given.detach()))
        return output

    def _hear(self, site: Site, given: Tensor, gradient: Tensor | None) -> None:
        if self._listener is not None and gradient is not None:
            self._listener(site, given, site.product.channels_last(gradient).float())

    def _view(self, tensor: Tensor) -> View | None:
        name, whole = self._weights.get(id(base_of(tensor)), (None, None))
        if name is None or whole is None:
            return None
        offset = int(tensor.storage_offset() - whole.storage_offset())
        return View(name, tuple(tensor.shape), tensor.stride(), offset, whole)
