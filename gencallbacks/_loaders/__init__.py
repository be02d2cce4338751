"""Reads how the user's loaders draw their batches, and builds loaders that do the same on other examples."""
