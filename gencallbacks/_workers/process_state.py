"""What a script has set in its process, and a new one would not inherit."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

import torch
from PIL import Image, ImageFile, PngImagePlugin
from torch.serialization import add_safe_globals, get_safe_globals

from gencallbacks._workers import trackers
from gencallbacks._workers.files import real_files

# What has an `fp32_precision` since torch 2.9. A parent comes before the parts that inherit its value.
_FP32_PRECISIONS = (
    *("", ".cuda.matmul", ".cudnn", ".cudnn.conv", ".cudnn.rnn"),
    *(".mkldnn.matmul", ".mkldnn.conv", ".mkldnn.rnn"),
)
_FLAGS = (
    *("cudnn.benchmark", "cudnn.deterministic", "cudnn.enabled", "cudnn.allow_tf32", "mkldnn.enabled"),
    *(f"cuda.matmul.allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
)
_PILLOW = {
    "truncated": (ImageFile, "LOAD_TRUNCATED_IMAGES"),
    "pixels": (Image, "MAX_IMAGE_PIXELS"),
    "text": (PngImagePlugin, "MAX_TEXT_CHUNK"),
}
Setting = tuple[Callable[[], object], Callable[..., None]]


def _attribute(path: str) -> Setting:
    """The functions that read and write an attribute of torch, by its dotted path."""
    owner, _, name = path.rpartition(".")
    return partial(attrgetter(path), torch), lambda value: setattr(attrgetter(owner)(torch), name, value)


def _attention(kernel: str) -> Setting:
    return getattr(torch.backends.cuda, f"{kernel}_sdp_enabled"), getattr(torch.backends.cuda, f"enable_{kernel}_sdp")


def _set_default_device(device: torch.device) -> None:
    """Naming the CPU would send each of torch's calls through a Python hook."""
    torch.set_default_device(None if device.type == "cpu" else device)


# They are applied in this order, since torch's older TF32 settings also write the newer ones.
_TORCH_SETTINGS: dict[str, Setting] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "device": (torch.get_default_device, _set_default_device),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "determinism": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{flag: _attribute(f"backends.{flag}") for flag in _FLAGS},
    **{kernel: _attention(kernel) for kernel in ("flash", "mem_efficient", "math", "cudnn")},
    **{f"fp32{owner}": _attribute(f"backends{owner}.fp32_precision") for owner in _FP32_PRECISIONS},
}


def torch_settings() -> dict[str, object]:
    """The values of torch's global settings that shape a training."""
    found = {}
    for name, (read, _) in _TORCH_SETTINGS.items():
        # The older TF32 settings cannot be read once the newer ones contradict them, and an older torch lacks those.
        with suppress(RuntimeError, AttributeError):
            found[name] = read()
    return found


def apply_torch_settings(settings: dict[str, object]) -> None:
    now = torch_settings()
    for name, value in settings.items():
        if now.get(name) != value:
            _TORCH_SETTINGS[name][1](value)
            now = torch_settings()


@dataclass
class ProcessState:
    """The state of the process that makes it."""

    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    folder: str = field(default_factory=os.getcwd)
    path: list[str] = field(default_factory=lambda: list(sys.path))
    arguments: list[str] = field(default_factory=lambda: list(sys.argv))
    start_method: str | None = field(default_factory=partial(multiprocessing.get_start_method, allow_none=True))
    pillow: dict[str, object] = field(
        default_factory=lambda: {name: getattr(*place) for name, place in _PILLOW.items()}
    )
    safe_globals: list[Callable[..., object] | tuple[Callable[..., object], str]] = field(
        default_factory=get_safe_globals
    )
    torch: dict[str, object] = field(default_factory=torch_settings)
    trackers: dict[str, dict[str, object]] = field(default_factory=trackers.describe_users)

    def apply(self, variables: dict[str, str]) -> None:
        """Bring a worker into this state, but for these environment variables."""
        os.environ.clear()
        os.environ.update({**self.environment, **variables})
        with real_files():
            os.chdir(self.folder)
        sys.path[:], sys.argv[:] = self.path, self.arguments
        # loky's own start method cannot start a DataLoader's workers.
        multiprocessing.set_start_method(None if self.start_method == "loky" else self.start_method, force=True)
        for name, value in self.pillow.items():
            setattr(*_PILLOW[name], value)
        add_safe_globals([each for each in self.safe_globals if each not in get_safe_globals()])
        apply_torch_settings(self.torch)
        trackers.stand_in(self.trackers)
