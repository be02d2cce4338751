"""From a stored study to a report."""
