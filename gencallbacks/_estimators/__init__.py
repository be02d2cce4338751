"""Estimators of information and transport cost: pure NumPy and SciPy functions. Information is in nats."""
