"""Lets DDP's other ranks wait for rank 0's report. A collective would time out, and could not be interrupted."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pytorch_lightning import Trainer

from gencallbacks._compat.private import shared_store

_fits = itertools.count()


class Ranks:
    """The ranks of one fit. Each of them makes one, in the same order."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._key, self._reports = trainer, f"gencallbacks/{next(_fits)}", 0

    def all_agree(self, decision: bool) -> bool:
        """Whether it is true on every rank. Call it on all of them, during the fit."""
        return bool(self._trainer.strategy.reduce_boolean_decision(decision, all=True))

    @contextmanager
    def ending_together(self) -> Iterator[None]:
        """No rank leaves the block before rank 0 does, unless it is interrupted."""
        self._reports += 1
        interrupted = False
        try:
            yield
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            self.let_go()
            if not interrupted:
                self._wait()

    def let_go(self) -> None:
        """On rank 0, tell the others that they need not wait for a report."""
        if self._trainer.world_size > 1 and self._trainer.is_global_zero:
            with suppress(RuntimeError):
                shared_store().add(self._key, 1)

    def _wait(self) -> None:
        # The store lives in rank 0, so it fails once that has exited.
        with suppress(RuntimeError):
            while not self._trainer.is_global_zero and shared_store().add(self._key, 0) < self._reports:
                time.sleep(0.1)
