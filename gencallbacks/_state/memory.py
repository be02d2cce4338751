"""How much memory a study may take, and what it does when that runs out."""

import errno
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from pytorch_lightning.utilities.memory import is_oom_error

from gencallbacks._workers.heap import return_freed_memory
from gencallbacks._workers.worker import WorkerDied

_LARGE_BYTES = 2**22


def free_bytes(device: torch.device) -> int:
    """What this process could still get on a GPU, or else in the machine's main memory."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + unused)
    if device.type == "mps":
        return int(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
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
    # torch gives an Apple GPU's lack of memory no class of its own.
    on_mps = isinstance(error, RuntimeError) and "MPS backend out of memory" in str(error)
    return own or on_mps or is_out_of_memory(error.__cause__)


def is_out_of_room(error: BaseException) -> bool:
    """The same for any room: also a full disk, and a worker that the system has ended."""
    refused = isinstance(error, OSError) and error.errno in (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT)
    return refused or is_out_of_memory(error) or (isinstance(error, WorkerDied) and error.was_killed)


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


def free_device_memory(device: torch.device) -> None:
    """Free the copies that are no longer used, which refer to their Trainers in cycles, and the device's cache."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()


def wait_for(device: torch.device) -> None:
    """Return when the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def free_if_large(size: int) -> None:
    """Give back the main memory of what has just been dropped, if that had so many bytes that it is worth the time."""
    if size > _LARGE_BYTES:
        gc.collect()
        return_freed_memory()
