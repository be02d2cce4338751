"""The experiments and benchmarks behind docs/results.md and docs/speed.md."""
