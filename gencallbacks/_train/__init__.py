"""Trains copies of the user's module as their Trainer would, but on other examples."""
