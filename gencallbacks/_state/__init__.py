"""Reads, seeds and restores what a training holds: weights, generators, the attributes of datasets, and memory."""
