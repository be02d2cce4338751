"""Judges an engine's trial against plain fits. Neither other random draws nor rounding count against it."""

from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from operator import attrgetter

import numpy as np

from gencallbacks._engines.engine import Engine
from gencallbacks._engines.trial import PlainSteps, Trial, first_steps, plain_state
from gencallbacks._errors import EngineNotSupported
from gencallbacks._state.weights import State

# Of a tensor's move.
_TOLERANCE = 0.02
# How many times further than a nudged plain fit an engine may stray.
_DRIFTS = 3
_DRAW_FOR_DRAW = "It trains as plain fits do, draw for draw."
_IN_DISTRIBUTION = "It trains as plain fits do in distribution, not draw for draw."


class TrialJudge:
    """Makes the plain fits that a comparison needs, each once and only when it does."""

    def __init__(self, lightning: Engine) -> None:
        self._lightning, self._learner = lightning, lightning.runner.copies.learner
        self._plain = cache(partial(lightning.local.call, plain_state, lightning.runner))

    @cached_property
    def steps(self) -> PlainSteps:
        return self._lightning.local.call(first_steps, self._lightning.runner)

    def verdict(self, trial: Trial, deterministic_trial: Callable[[], Trial]) -> str:
        """In which sense the engine equals plain fits, as a sentence. Raises `EngineNotSupported` if it does not."""
        random, mixed = self.steps.random, self._learner.settings.precision.endswith("mixed")
        # Half precision drifts so far that other draws would pass for rounding.
        name = self._strays(trial, deterministic=False, drifts=not mixed)
        # Validation draws from the same stream, and a trial may end before the first.
        alike = not random or not (name or self._lightning.local.call(attrgetter("validates"), self._learner))
        if name and (random or mixed):
            name = self._strays(deterministic_trial(), deterministic=True, drifts=True)
        if name:
            raise EngineNotSupported(f"its trial differs from a plain fit in {name}")
        return _DRAW_FOR_DRAW if alike else _IN_DISTRIBUTION

    def _strays(self, trial: Trial, deterministic: bool, drifts: bool) -> str:
        run, start = trial.run, self._learner.start
        expected = self._plain(run, deterministic) if deterministic or run > 1 else self.steps.trial.state
        name = strays(expected, trial.state, start, {})
        if not name or not drifts:
            return name
        return strays(
            expected, trial.state, start, drift(expected, self._plain(run, deterministic, self._rounding()), start)
        )

    def _rounding(self) -> float:
        """Well above the relative error of one operation: in half precision, in a GPU's TF32, or in float32."""
        if self._learner.settings.precision in ("bf16-true", "16-true"):
            return 1e-2
        return 1e-5 if self._learner.device.type == "cpu" else 1e-3


def strays(expected: State, found: State, start: State, drifts: Mapping[str, float]) -> str:
    """The name of a tensor that is further from the expected one than 2% of its move and its drift allow, if any."""
    off = _distances(expected, found, start)
    return next((name for name in sorted(off) if not off[name] <= _TOLERANCE + _DRIFTS * drifts.get(name, 0)), "")


def drift(expected: State, nudged: State, start: State) -> dict[str, float]:
    """How far rounding can move each tensor. Adam magnifies it by chance, so none gets less than most do."""
    off = {name: size if np.isfinite(size) else 0.0 for name, size in _distances(expected, nudged, start).items()}
    usual = float(np.median([size for size in off.values() if size] or [0]))
    return {name: max(size, usual) for name, size in off.items()}


def _distances(expected: State, found: State, start: State) -> dict[str, float]:
    """Each tensor's distance, as a share of how far it has moved."""
    first = {**expected, **start}
    return {name: _distance(array, found.get(name, first[name]), first[name]) for name, array in expected.items()}


def _distance(expected: np.ndarray, found: np.ndarray, start: np.ndarray) -> float:
    if expected.shape != found.shape:
        return np.inf
    if np.array_equal(expected, found, equal_nan=True):
        return 0.0
    wide = expected.astype(np.promote_types(expected.dtype, np.float64))
    move = np.linalg.norm(wide - start if wide.shape == start.shape else wide)
    return float(np.linalg.norm(found - wide) / move) if move else np.inf
