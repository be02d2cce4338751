"""The table of torch's functions whose products with a trained weight are tapped.

An entry gets the `Taps`, the function and its arguments. It calls the function, and says by `taps.tapped` which of the
arguments are the input, the weight and the bias. A weight that no entry taps gets only the witness of `fallback.py`.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from gencallbacks._witness.products import Convolution, Dense, Lookup, Product, TransposedConvolution

Operation = Callable[..., Tensor]
PerAxis = int | Sequence[int]
_Attended = tuple[Tensor, Tensor | None]
_ATTENTION = inspect.signature(F.multi_head_attention_forward)


class Tapper(Protocol):
    """What an entry needs of `Taps`."""

    def is_trained(self, weight: Tensor) -> bool: ...

    def tapped(
        self, product: Product, given: Tensor, weight: Tensor, bias: Tensor | None, output: Tensor
    ) -> Tensor: ...


def _linear(taps: Tapper, func: Operation, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output = func(input, weight, bias)
    return taps.tapped(Dense(), input, weight, bias, output) if weight.ndim == 2 else output


def _matmul(taps: Tapper, func: Operation, input: Tensor, *rest: object, **options: object) -> Tensor:
    output = func(input, *rest, **options)
    if options or not isinstance(rest[0], Tensor) or rest[0].ndim != 2 or not taps.is_trained(rest[0]):
        return output
    return taps.tapped(Dense(), input, rest[0].T, None, output)


def _addmm(taps: Tapper, func: Operation, *args: Tensor, **options: object) -> Tensor:
    output = func(*args, **options)
    if options or not taps.is_trained(args[2]):
        return output
    return taps.tapped(Dense(), args[1], args[2].T, args[0], output)


def _embedding(
    taps: Tapper, func: Operation, input: Tensor, weight: Tensor, *rest: object, **options: object
) -> Tensor:
    return taps.tapped(Lookup(), input, weight, None, func(input, weight, *rest, **options))


def _convolution(
    taps: Tapper,
    func: Operation,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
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
    return taps.tapped(product, input, weight, bias, output)


def _transposed_convolution(
    taps: Tapper,
    func: Operation,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    output, axes = func(input, weight, bias, stride, padding, output_padding, groups, dilation), weight.ndim - 2
    # With groups, no view of the weight is [outputs, inputs, ...].
    if input.ndim != weight.ndim or groups != 1:
        return output
    product = TransposedConvolution(
        function=func,
        kernel=tuple(weight.shape[2:]),
        stride=_per_axis(stride, axes),
        padding=_per_axis(padding, axes),
        output_padding=_per_axis(output_padding, axes),
        dilation=_per_axis(dilation, axes),
    )
    return taps.tapped(product, input, weight.transpose(0, 1), bias, output)


def _attention(taps: Tapper, func: Callable[..., _Attended], *args: object, **kwargs: object) -> _Attended:
    """torch's attention hides its four linear maps, so they are applied here, and it gets identities for them."""
    given = _ATTENTION.bind(*args, **kwargs).arguments
    if given.get("use_separate_proj_weight"):
        matrices = [given[f"{name}_proj_weight"] for name in "qkv"]
    else:
        matrices = list(given["in_proj_weight"].chunk(3))
    last = given["out_proj_weight"]
    if not any(map(taps.is_trained, (*matrices, last))):
        return func(*args, **kwargs)
    biases = [None] * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
    names, identity = ("query", "key", "value"), torch.eye(len(last), dtype=last.dtype, device=last.device)
    projected = {
        name: _linear(taps, F.linear, given[name], matrix, bias)
        for name, matrix, bias in zip(names, matrices, biases, strict=True)
    }
    identities = dict.fromkeys(("q_proj_weight", "k_proj_weight", "v_proj_weight", "out_proj_weight"), identity)
    plain = {"use_separate_proj_weight": True, "in_proj_weight": None, "in_proj_bias": None, "out_proj_bias": None}
    mixed, attention = func(**{**given, **projected, **identities, **plain})
    return _linear(taps, F.linear, mixed, last, given["out_proj_bias"]), attention


def _per_axis(setting: PerAxis, axes: int) -> tuple[int, ...]:
    values = (setting,) if isinstance(setting, int) else tuple(setting)
    return values * axes if len(values) == 1 else values


OPERATIONS: dict[object, Callable[..., object]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _convolution),
    **dict.fromkeys((F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), _transposed_convolution),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm), _matmul),
    torch.addmm: _addmm,
    F.multi_head_attention_forward: _attention,
}
