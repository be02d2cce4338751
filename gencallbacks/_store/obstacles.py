"""Why a run cannot be stitched to the reference after some layer."""

from enum import IntEnum

# Fitting a map takes time with the cube of its width.
MOST_CHANNELS = 4096


class Obstacle(IntEnum):
    """The entries of a run's array "stitch_obstacles". The numbers are stored, so never change them."""

    NONE = 0
    NO_INPUT = 1
    BYPASSED = 2
    USES_LATER_WEIGHTS = 3
    TOO_WIDE = 4
    STEP_FAILS = 5
