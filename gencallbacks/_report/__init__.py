"""The report: its dataclasses, its files and its tables."""
