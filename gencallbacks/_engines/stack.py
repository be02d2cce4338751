"""Many copies of one module, trained at once: their weights are stacked, and the step is mapped over the stack."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from gencallbacks._compat.private import has_gradient_hook
from gencallbacks._engines.unread import Unread
from gencallbacks._errors import EngineNotSupported
from gencallbacks._state.weights import tensors

# Each number's update depends on that number's gradient alone. Adafactor, Muon and their like would mix members.
_ELEMENTWISE = tuple(
    getattr(torch.optim, name) for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adamax", "Adadelta", "NAdam", "RAdam")
)


class Stack:
    """The weights of several copies, its *members*, as tensors [members, ...] that one `vmap`ped step trains.

    It puts these tensors into the module's optimiser, whose groups and schedules then drive all members. There is one
    member for each of the `seeds`, which fix their dropout masks. The step must draw no other random number.
    """

    def __init__(
        self, module: LightningModule, optimizer: Optimizer, step: Callable[[object, int], object], seeds: Sequence[int]
    ) -> None:
        if type(optimizer) not in _ELEMENTWISE or optimizer.state:
            raise EngineNotSupported(f"{type(optimizer).__name__} is not known to update each weight on its own")
        if any(has_gradient_hook(weight) for weight in module.parameters()):
            raise EngineNotSupported("a parameter has a gradient hook")
        self._step, self._size = _Step(module, step), len(seeds)
        self._names = {id(tensor): name for name, tensor in tensors(module).items()}
        self._paths = {id(t): name for name, t in (*self._step.named_parameters(), *self._step.named_buffers())}
        self._stacks = {id(buffer): self._repeated(buffer) for buffer in module.buffers()}
        # With a matrix stored transposed, its gradient arrives in the same layout and needs no copy.
        linear = {id(part.weight) for part in module.modules() if isinstance(part, nn.Linear)}
        self._originals = [weight for group in optimizer.param_groups for weight in group["params"]]
        self._flipped = linear & set(map(id, self._originals))
        optimizer.zero_grad()
        for weight in self._originals:
            stack = self._repeated(weight.mT if id(weight) in self._flipped else weight)
            self._stacks[id(weight)] = stack.requires_grad_(weight.requires_grad)
        for group in optimizer.param_groups:
            group["params"] = [self._stacks[id(weight)] for weight in group["params"]]
        self._leaves = [self._stacks[id(weight)] for weight in self._originals]
        self._mode = _Members([torch.Generator(module.device).manual_seed(seed) for seed in seeds])

    def loss(self, batches: object, batch_idx: int) -> torch.Tensor:
        """The members' losses, summed: a mean would shrink each one's gradient."""

        def member_loss(own: dict[str, torch.Tensor], batch: object) -> torch.Tensor:
            given = dict(own)
            with self._mode:
                loss = torch.func.functional_call(self._step, given, (batch, batch_idx))
            if any(given[name] is not own[name] for name in own):
                raise EngineNotSupported("the step replaces a buffer")
            return loss

        stacked = {self._paths[key]: self._view(key) for key in self._stacks}
        return torch.func.vmap(member_loss, randomness="same")(stacked, batches).sum()

    def check_gradients(self) -> None:
        """Raise `EngineNotSupported` if a gradient has reached one of the module's own parameters.

        A parameter that the step takes from a plain list is not swapped for its stack, which then misses that term.
        """
        if any(weight.grad is not None for weight in self._originals):
            raise EngineNotSupported("the step reaches a parameter other than through its layer")

    def clip_norm(self, limit: float) -> None:
        """Clip each member's gradients by that member's own norm."""
        gradients = [leaf.grad for leaf in self._leaves if leaf.grad is not None]
        norms = torch.stack([gradient.reshape(self._size, -1).norm(dim=1) for gradient in gradients]).norm(dim=0)
        factor = (limit / (norms + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factor.reshape(-1, *[1] * (gradient.ndim - 1)))

    def weights(self) -> dict[str, torch.Tensor]:
        """The optimised parameters and the buffers by name, each [members, ...]. The rest is equal for all members."""
        return {self._names[key]: self._view(key).detach() for key in self._stacks}

    def _view(self, key: int) -> torch.Tensor:
        return self._stacks[key].mT if key in self._flipped else self._stacks[key]

    def _repeated(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().expand(self._size, *tensor.shape).clone(memory_format=torch.contiguous_format)


class _Step(nn.Module):
    """A training step as a module's `forward`, which is all that `functional_call` can call."""

    def __init__(self, module: nn.Module, step: Callable[[object, int], object]) -> None:
        super().__init__()
        self.module, self.forward = module, step


class _Members(TorchFunctionMode):
    """Makes dropout draw each member's mask from that member's own generator, and their `item()` `Unread`.

    The masks are then the same for a twin and its run, and on the CPU they are those of a plain fit. It also gives
    BatchNorm under mixed precision the types that it has in a plain fit.
    """

    def __init__(self, generators: list[torch.Generator]) -> None:
        super().__init__()
        self._generators = generators

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if getattr(func, "__self__", None) is torch.Tensor.requires_grad:
            # Under vmap it reads False, and setting it does nothing.
            raise EngineNotSupported("the step uses `requires_grad`")
        if func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            mask = _Mask.apply(args[0].detach(), partial(self._draw, 1 - kwargs["p"]))
            return args[0].mul_(mask) if kwargs["inplace"] else args[0] * mask
        if func is F.batch_norm and args[1] is not None and args[0].dtype != args[1].dtype:
            # Under vmap, torch may refuse a half-precision input beside float32 statistics. A plain fit, too,
            # normalises in the statistics' precision and rounds once.
            return func(args[0].to(args[1].dtype), *args[1:], **kwargs).to(args[0].dtype)
        if func in (torch.Tensor.item, torch.Tensor.tolist):
            # It fails for a tensor that differs between members.
            with suppress(RuntimeError):
                return func(*args)
            return Unread("a number that differs from copy to copy")
        return func(*args, **kwargs)

    def _draw(self, keep: float, masks: torch.Tensor) -> torch.Tensor:
        for mask, generator in zip(masks, self._generators, strict=True):
            mask.bernoulli_(keep, generator=generator)
        return masks.div_(keep)


class _Mask(torch.autograd.Function):
    """A dropout mask for each member. Its `vmap` rule is the one place inside a mapped step that sees them all."""

    @staticmethod
    def forward(like: torch.Tensor, draw: object) -> torch.Tensor:
        raise EngineNotSupported("dropout is applied to something that all members share")

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        return None

    @staticmethod
    def vmap(
        info: object, in_dims: Sequence[int], like: torch.Tensor, draw: Callable[[torch.Tensor], torch.Tensor]
    ) -> tuple[torch.Tensor, int]:
        return draw(like.new_empty(like.movedim(in_dims[0], 0).shape)), 0
