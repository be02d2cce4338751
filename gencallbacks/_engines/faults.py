"""What happens when a fast engine fails. Plain fits take over, but a fault of ours must not pass for a slow study."""

from gencallbacks._errors import EngineNotSupported, first_line, log, warn
from gencallbacks._state.memory import is_out_of_memory

# The attribute of a log record by which the tests find such a fault.
FAULT = "engine_fault"


def reason_for(engine: str, error: Exception) -> str:
    """Log an engine's failure with its traceback, and return it as a reason."""
    if not isinstance(error, EngineNotSupported):
        log.warning("`%s` failed.", engine, exc_info=error)
    return first_line(error)


def warn_if_unexplained(engine: str, error: Exception) -> None:
    """Call it once plain fits have done what the engine failed at, so that the cause is not in the user's training."""
    if not (is_out_of_memory(error) or isinstance(error, EngineNotSupported | ChildProcessError)):
        log.error("`%s` failed where plain fits work.", engine, exc_info=error, extra={FAULT: True})
        warn(f"`{engine}` failed unexpectedly ({first_line(error)}), which may be our fault. See errors.log.")
