"""Makes SIGTERM and SLURM's requeue signal stop the study as Ctrl-C does, so that the user's script can go on."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

# A signal often arrives twice, from the scheduler and through a child. Only a later one is a new request.
_ECHO_SECONDS = 2


def _in_main_thread() -> bool:
    """Only that one can set a signal's handler."""
    return threading.current_thread() is threading.main_thread()


class Interrupts:
    """Catches the signals that stop a study.

    Args:
        requeue: Lightning's handler of SLURM's signal, by its number. Lightning removes it before the study begins.
            If the user has a handler of their own for that signal, it is left alone, as Lightning leaves it.

    Attributes:
        is_requeued: Whether that signal has come. The job then goes on elsewhere, and has no time to lose.
    """

    def __init__(self, requeue: Mapping[int, Callable[..., None]]) -> None:
        self._requeue = {number: each for number, each in requeue.items() if signal.getsignal(number) == signal.SIG_DFL}
        self.is_requeued = False

    @contextmanager
    def requeuing(self) -> Iterator[None]:
        """Let Lightning's handler requeue the job during the block, as it would have during the fit."""
        with ExitStack() as stack:
            if _in_main_thread():
                for number, handler in self._requeue.items():
                    stack.callback(signal.signal, number, signal.signal(number, handler))
            yield

    @contextmanager
    def caught(self, at_once: bool = True) -> Iterator[None]:
        """Turn a signal during the block into a `KeyboardInterrupt`: at once, or else when the block has ended.

        The handler that the signal would have had, such as Lightning's that requeues the job, is called afterwards.
        """
        handlers: dict[int, object] = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        handlers.update(self._requeue)
        received: dict[int, float] = {}

        def interrupt(number: int, frame: object) -> None:
            self.is_requeued |= number in self._requeue
            if time.monotonic() > max(received.values(), default=0) + _ECHO_SECONDS:
                received[number] = time.monotonic()
                if at_once:
                    raise KeyboardInterrupt
            received.setdefault(number, 0)

        try:
            with ExitStack() as stack:
                if _in_main_thread():
                    for number in handlers:
                        before = signal.getsignal(number)
                        if before not in (signal.SIG_IGN, None):
                            stack.callback(signal.signal, number, before)
                            signal.signal(number, interrupt)
                yield
            if received:
                raise KeyboardInterrupt
        finally:
            for number in received:
                handler = handlers[number]
                if callable(handler) and handler is not signal.default_int_handler:
                    handler(number, None)
