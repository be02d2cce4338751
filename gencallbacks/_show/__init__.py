"""Displays of a report, and of progress."""
