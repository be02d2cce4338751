"""Pretrained networks from timm, which is optional, and the images that they take."""

import torch
from torch import nn

from gencallbacks._errors import SetupError, first_line

_BATCH_SIZE = 64


def pretrained_network(name: str, classes: int) -> nn.Module:
    """The network with a new head, or with none if `classes` is 0. Raises `SetupError` if it cannot be had."""
    try:
        import timm
    except ImportError as error:
        raise SetupError("A pretrained `network` needs timm. Install it: pip install 'gencallbacks[timm]'.") from error
    try:
        return timm.create_model(name, pretrained=True, num_classes=classes)
    # What a failed download raises depends on the HTTP library of the hub's client.
    except Exception as error:
        raise SetupError(
            f"timm cannot load the `network` {name!r} ({first_line(error)}). Check its name, and that this machine "
            "can reach the Hugging Face Hub."
        ) from error


def resized(images: torch.Tensor, side: int) -> torch.Tensor:
    """Grey or colour images as [images, 3, side, side]."""
    return nn.functional.interpolate(images, (side, side), mode="bilinear").expand(-1, 3, -1, -1)


def features_of(network: nn.Module, images: torch.Tensor, side: int) -> torch.Tensor:
    """What a network without a head makes of each image. In eval mode no image acts on another's features."""
    network.eval()
    with torch.no_grad():
        return torch.cat([network(resized(batch, side)) for batch in images.split(_BATCH_SIZE)])
