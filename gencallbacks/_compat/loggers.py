"""The private API of Lightning's loggers. It imports nothing, so that the displays need no torch."""


def key_prefix(logger: object) -> str:
    """What a W&B, TensorBoard or CSV logger puts before each key: its `prefix` and a dash, or nothing."""
    prefix = getattr(logger, "_prefix", "")
    return f"{prefix}{getattr(logger, 'LOGGER_JOIN_CHAR', '-')}" if prefix else ""
