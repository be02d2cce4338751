"""What depends on the packaging and the internals of Lightning and torch."""
