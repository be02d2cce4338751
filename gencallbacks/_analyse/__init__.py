"""From a stored study to a report, in NumPy alone.

`runs` reads the records. `analyses` and `bounds` are the two tables of what is computed from them, and `analysis`
evaluates both and assembles the report.
"""
