"""Errors, warnings and the log."""

import logging
import warnings

from gencallbacks._terminal import printable, unrecorded

# Failures that the package goes on from are logged here, with their traceback. A study keeps them in errors.log.
log = logging.getLogger("gencallbacks")
log.addHandler(logging.NullHandler())


class SetupError(ValueError):
    """An argument, training, dataset or stored study that cannot be measured. The message gives cause and remedy.

    Example:
        >>> from gencallbacks import GeneralizationCallback
        >>> try:
        ...     GeneralizationCallback(runs=2)
        ... except SetupError as error:
        ...     print(error)
        `runs` must be a whole number of at least 4, not 2. With fewer runs nothing can be told from noise.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)


class EngineNotSupported(Exception):
    """An engine cannot train this learner as a plain Lightning fit would. The message is the reason."""


class GeneralizationWarning(UserWarning):
    """A warning that something went wrong, or limits what the numbers mean. The user's script goes on.

    Example:
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", GeneralizationWarning)  # stop at the first one
        ...     warn("A run diverged.")
        Traceback (most recent call last):
        gencallbacks._errors.GeneralizationWarning: gencallbacks: A run diverged.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)


def warn(message: str) -> None:
    """Issue a `GeneralizationWarning`, with control characters spelled out."""
    with unrecorded():
        warnings.warn(f"gencallbacks: {printable(message)}", GeneralizationWarning, stacklevel=2)


def describe(error: BaseException) -> str:
    """An error as text for a message. Its class is named unless it is one of ours, whose messages stand alone."""
    return str(error) if isinstance(error, SetupError | EngineNotSupported) else f"{type(error).__name__}: {error}"


def first_line(error: BaseException) -> str:
    """A short description of an error, for a note."""
    return describe(error).splitlines()[0][:160]
