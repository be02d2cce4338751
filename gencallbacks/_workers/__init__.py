"""Runs the user's code in a worker process, from which it cannot reach their files, servers or trackers.

`worker` is the user's side, and `serve` the worker's. docs/reference/safety.md states the promise.
"""
