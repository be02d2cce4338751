"""Faithful copies of the user's training."""
