"""The `gencallbacks` command."""
