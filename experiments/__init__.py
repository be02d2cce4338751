"""The experiments and benchmarks behind docs/results.md and docs/reference/speed.md."""
