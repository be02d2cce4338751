"""The models that the shipped configs name."""

from collections.abc import Sequence
from itertools import pairwise

import pytorch_lightning as pl
import torch
from torch import nn

from gencallbacks._builtin.pretrained import pretrained_network, resized
from gencallbacks._validation import number_between, whole_number, whole_numbers

__all__ = ["CNN", "MLP", "BatchNormCNN", "Logistic", "Pretrained", "Threshold"]

_MOST_BLOCKS = 10_000


class _Classifier(pl.LightningModule):
    def __init__(self, net: nn.Module, lr: float, weight_decay: float = 0.0, shift: int = 0) -> None:
        super().__init__()
        self.net, self.lr, self.weight_decay, self.shift = net, lr, weight_decay, shift

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor], batch_idx: int) -> torch.Tensor:
        x, y = batch
        return nn.functional.cross_entropy(self(_shifted(x, self.shift) if self.shift and self.training else x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        kind = torch.optim.AdamW if self.weight_decay else torch.optim.Adam
        return kind(self.parameters(), lr=self.lr, weight_decay=self.weight_decay)


class _Residual(nn.Module):
    def __init__(self, *parts: nn.Module) -> None:
        super().__init__()
        self.path = nn.Sequential(*parts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.path(x)


class MLP(_Classifier):
    """Linear layers with ReLU between them, trained with Adam.

    Args:
        inputs: The number of values in one example.
        widths: The sizes of the hidden layers.
        classes: The number of classes.
        lr: The learning rate.
        blocks: How many residual layers follow the last hidden one.
        dropout: The share of each hidden layer's outputs to drop.
        weight_decay: AdamW's decoupled decay.
        shift: Augmentation: the most pixels by which each training image is moved.

    Example:
        >>> MLP(inputs=64, widths=[32])(torch.zeros(5, 8, 8)).shape
        torch.Size([5, 10])
    """

    def __init__(
        self,
        inputs: int = 784,
        widths: Sequence[int] = (64, 64, 64),
        classes: int = 10,
        lr: float = 1e-3,
        *,
        blocks: int = 0,
        dropout: float = 0.0,
        weight_decay: float = 0.0,
        shift: int = 0,
    ) -> None:
        inputs = whole_number("inputs", inputs, 1)
        widths, classes, blocks, dropout = _checked_shape(widths, classes, blocks, dropout)
        lr, weight_decay, shift = _checked_training(lr, weight_decay, shift)
        sizes = [inputs, *widths]
        layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), *_activation(dropout))]
        layers += [_Residual(nn.Linear(sizes[-1], sizes[-1]), *_activation(dropout)) for _ in range(blocks)]
        super().__init__(nn.Sequential(nn.Flatten(), *layers, nn.Linear(sizes[-1], classes)), lr, weight_decay, shift)
        self.save_hyperparameters(logger=False)


class CNN(_Classifier):
    """3x3 convolutions of stride 2 with ReLU, then a linear layer, trained with Adam.

    Args:
        channels: The number of colour channels.
        image_size: The side of the square images.
        widths: The channels of each convolution.
        classes: The number of classes.
        lr: The learning rate.
        blocks: How many residual convolutions follow the last of those.
        dropout: The share of each convolution's outputs to drop.
        weight_decay: AdamW's decoupled decay.
        shift: Augmentation: the most pixels by which each training image is moved.

    Example:
        >>> CNN(channels=1, image_size=28)(torch.zeros(5, 1, 28, 28)).shape
        torch.Size([5, 10])
    """

    def __init__(
        self,
        channels: int = 3,
        image_size: int = 32,
        widths: Sequence[int] = (16, 32, 32),
        classes: int = 10,
        lr: float = 1e-3,
        *,
        blocks: int = 0,
        dropout: float = 0.0,
        weight_decay: float = 0.0,
        shift: int = 0,
    ) -> None:
        channels, image_size = whole_number("channels", channels, 1), whole_number("image_size", image_size, 1)
        widths, classes, blocks, dropout = _checked_shape(widths, classes, blocks, dropout)
        lr, weight_decay, shift = _checked_training(lr, weight_decay, shift)
        layers: list[nn.Module] = []
        last, side = channels, image_size
        for width in widths:
            layers += [nn.Conv2d(last, width, 3, stride=2, padding=1), *_activation(dropout)]
            last, side = width, (side + 1) // 2
        layers += [_Residual(nn.Conv2d(last, last, 3, padding=1), *_activation(dropout)) for _ in range(blocks)]
        super().__init__(
            nn.Sequential(*layers, nn.Flatten(), nn.Linear(last * side**2, classes)), lr, weight_decay, shift
        )
        self.save_hyperparameters(logger=False)


class BatchNormCNN(_Classifier):
    """The network of Harutyunyan, Raginsky, Ver Steeg and Galstyan (2021) for two of MNIST's digits.

    Args:
        classes: The number of classes.
        lr: Adam's learning rate.

    Example:
        >>> BatchNormCNN()(torch.zeros(5, 1, 28, 28)).shape
        torch.Size([5, 2])
    """

    def __init__(self, classes: int = 2, lr: float = 1e-3) -> None:
        classes, lr = whole_number("classes", classes, 1), number_between("lr", lr, 0)
        shapes = [(1, 32, 4, 2, 1), (32, 32, 4, 2, 1), (32, 64, 3, 2, 0), (64, 256, 3, 1, 0)]
        layers = [part for shape in shapes for part in (nn.Conv2d(*shape), nn.BatchNorm2d(shape[1]), nn.ReLU())]
        head = nn.Flatten(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, classes)
        super().__init__(nn.Sequential(*layers, *head), lr)


class Pretrained(_Classifier):
    """A pretrained network from timm with a new head, all of it trained with Adam. It needs the extra `[timm]`.

    Args:
        network: The network's name in timm, which downloads its weights once.
        side: The side to which images are scaled before they enter it.
        classes: The number of classes.
        lr: The learning rate.

    Example:
        >>> Pretrained(classes=3)(torch.zeros(2, 3, 32, 32)).shape
        torch.Size([2, 3])
    """

    def __init__(
        self, *, network: str = "resnet18.a1_in1k", side: int = 64, classes: int = 10, lr: float = 1e-3
    ) -> None:
        side, classes = whole_number("side", side, 1), whole_number("classes", classes, 1)
        lr = number_between("lr", lr, 0)
        super().__init__(pretrained_network(network, classes), lr)
        self.side = side
        self.save_hyperparameters(logger=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(resized(x, self.side))


class Logistic(pl.LightningModule):
    """Logistic regression whose K is known: 1 for two classes, and the root of 2 for more.

    K is the most that an example's margin can change per unit of distance between weights. It is known because each
    input is scaled to length 1 and there is no bias. The weights start at 0 and are trained with SGD.

    Args:
        inputs: The number of values in one example.
        classes: The number of classes. Two share one logit.
        lr: The learning rate.
        weight_decay: The strength of the L2 penalty.

    Example:
        >>> Logistic(inputs=3)(torch.ones(1, 3)).tolist()
        [[0.0, 0.0]]
    """

    def __init__(self, *, inputs: int = 784, classes: int = 2, lr: float = 4.0, weight_decay: float = 1e-3) -> None:
        super().__init__()
        inputs, classes = whole_number("inputs", inputs, 1), whole_number("classes", classes, 2)
        lr, weight_decay = number_between("lr", lr, 0), number_between("weight_decay", weight_decay, 0)
        self.lr, self.weight_decay = lr, weight_decay
        self.linear = nn.Linear(inputs, 1 if classes == 2 else classes, bias=False)
        nn.init.zeros_(self.linear.weight)
        self.save_hyperparameters(logger=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits = self.linear(nn.functional.normalize(x.flatten(1)))
        # Of two classes, the first has a logit of 0.
        return nn.functional.pad(logits, (1, 0)) if self.linear.out_features == 1 else logits

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor], batch_idx: int) -> torch.Tensor:
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.lr, weight_decay=self.weight_decay)


class Threshold(pl.LightningModule):
    """The threshold learner: `w` is the largest x with y = 0 that it has seen. A wrong answer costs abs(x - w).

    Example:
        >>> learner = Threshold()
        >>> _ = learner.training_step((torch.tensor([0.25, 0.5, 0.75]), torch.tensor([0, 0, 1])), 0)
        >>> learner.w.item()
        0.5
    """

    def __init__(self) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))
        self.automatic_optimization = False

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor], batch_idx: int) -> torch.Tensor:
        x, y = batch
        if self.training:
            with torch.no_grad():
                self.w.copy_(torch.maximum(self.w, torch.where(y == 0, x, 0).max()))
        return ((x - self.w).abs() * ((x >= self.w) != (y == 1))).mean()

    def configure_optimizers(self) -> None:
        return None


def _checked_shape(
    widths: object, classes: object, blocks: object, dropout: object
) -> tuple[Sequence[int], int, int, float]:
    """The arguments as plain values, so that the saved hyperparameters do not depend on the containers they came in."""
    return (
        whole_numbers("widths", widths, 1),
        whole_number("classes", classes, 1),
        whole_number("blocks", blocks, 0, most=_MOST_BLOCKS),
        number_between("dropout", dropout, 0, 1),
    )


def _checked_training(lr: object, weight_decay: object, shift: object) -> tuple[float, float, int]:
    return number_between("lr", lr, 0), number_between("weight_decay", weight_decay, 0), whole_number("shift", shift, 0)


def _activation(dropout: float) -> list[nn.Module]:
    return [nn.ReLU(), nn.Dropout(dropout)] if dropout else [nn.ReLU()]


def _shifted(images: torch.Tensor, most: int) -> torch.Tensor:
    """Each image [channels, height, width] moved by its own offset, with its edge repeated."""
    offsets = torch.randint(-most, most + 1, (2, len(images), 1, 1, 1), device=images.device)
    for axis, offset, shape in zip((2, 3), offsets, ((-1, 1), (-1,)), strict=True):
        places = torch.arange(images.shape[axis], device=images.device).reshape(shape) + offset
        images = images.gather(axis, places.clamp(0, images.shape[axis] - 1).expand_as(images))
    return images
