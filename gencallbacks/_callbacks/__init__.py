"""The public callbacks."""
