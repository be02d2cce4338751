"""Witnesses: a few numbers per layer and example that show whether training has written the example into the layer."""
