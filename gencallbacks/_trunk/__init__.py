"""Computes the frozen trunk of a fine-tuned network once for all runs."""
