"""Tells glibc what to do with freed memory. Elsewhere these do nothing."""

import ctypes
from contextlib import suppress

# M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
_MALLOC_OPTIONS = {-1: 2**28, -3: 2**25}


def reuse_freed_memory() -> None:
    """Keep one batch's memory for the next. Fetching new pages from the system can take as long as scoring does."""
    with suppress(AttributeError, OSError, TypeError):
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    """Give the system the freed pages that are kept."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
