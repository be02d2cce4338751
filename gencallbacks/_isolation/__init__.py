"""Runs copies of the user's module so that they cannot reach the user's files, trackers or process.

docs/safety.md says what is covered and what can still leak.
"""
