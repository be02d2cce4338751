"""How much memory a study may take, and what it does when that runs out."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from pytorch_lightning.utilities.memory import is_oom_error


def free_bytes(device: torch.device) -> int:
    """What this process could still get on a CUDA device, or else in the machine's main memory."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + unused)
    free = int(psutil.virtual_memory().available)
    # A container's limit does not show in the machine's figures.
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an error, or one that led to it, is a lack of memory."""
    if error is None:
        return False
    own = isinstance(error, MemoryError | torch.OutOfMemoryError) or is_oom_error(error)
    return own or is_out_of_memory(error.__cause__)


def raise_if_out_of_memory(error: Exception) -> None:
    """For handlers that store a failure as a finding. A lack of memory is none: another try may well succeed."""
    if is_out_of_memory(error):
        raise error


@contextmanager
def failure_ignored() -> Iterator[None]:
    """Suppress any error but a lack of memory."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)


def give_back(device: torch.device) -> None:
    """Free the copies that are no longer used, which refer to their Trainers in cycles, and the device's cache."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
