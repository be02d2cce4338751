"""The information about the training set in the first l layers, I(S_n; W_1..W_l), for each l.

Whatever depends on a run through those layers alone gives a lower estimate of it: the stitched scores after any of
them, and their probes. So each point is the best of the estimates up to there, tested against the best of their nulls.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from gencallbacks._analyse.guesses import guessed_coins, pair_difference
from gencallbacks._analyse.information import (
    LOWER,
    Information,
    MIEstimate,
    NullTest,
    by_neighbours,
    by_quantile,
    highest_lower_end,
    largest_of,
)
from gencallbacks._analyse.quantities import estimate_of, unavailable
from gencallbacks._analyse.runs import Runs
from gencallbacks._analyse.threads import Once
from gencallbacks._plan import MIN_RUNS
from gencallbacks._report import NOT_STITCHED, Quantity
from gencallbacks._store.obstacles import MOST_CHANNELS, Obstacle

# The classifier sees the differences of so many layers, which keeps its cost from growing with the depth.
_LAYERS_SEEN = 4
# A count has far less noise than Ross's estimator. More bins see more, but each adds 1 / (2 runs) nats by chance.
_FEWEST_BINS, _MOST_BINS, _SAMPLES_PER_BIN = 4, 16, 500
_REASONS = {
    Obstacle.NO_INPUT: "the next layer takes in no activations of real numbers, so nothing can be stitched to it.",
    Obstacle.BYPASSED: "a path from the layers up to here bypasses the next one's input. `layers` can group them.",
    Obstacle.USES_LATER_WEIGHTS: "the next layer's input depends on the weights of that layer or of a later one.",
    Obstacle.TOO_WIDE: f"the next layer's input has more than {MOST_CHANNELS} channels, too many to fit a map.",
    Obstacle.STEP_FAILS: "your step fails when the next layer's input is replaced.",
}


class Stitching:
    """The runs that have stitched scores, and what those scores tell.

    Attributes:
        wanted: The indices of the layers whose stitched scores are estimated from.
    """

    def __init__(self, runs: Runs) -> None:
        self._all, self._rows = runs, [row for row, run in enumerate(runs.runs) if "stitched" in run.final]
        self._runs = replace(runs, runs=[runs.runs[row] for row in self._rows])
        codes = np.max(self._runs.each("stitch_obstacles"), axis=0) if self._runs.enough else ()
        self._obstacles = [Obstacle(code) for code in codes]
        self._ends_as_the_run = self._runs.enough and _ends_as_the_run(self._runs)
        self._estimated = range(len(self._obstacles) - self._ends_as_the_run)
        self.wanted = [index for index in self._estimated if self._obstacles[index] == Obstacle.NONE]
        self._guesses = {index: Once[np.ndarray]() for index in self.wanted}

    def cumulative_information(self, whole: Information, rng: np.random.Generator) -> list[Quantity]:
        """For each layer, the information in it and all before it. `whole` is what the runs gave without stitching."""
        runs, count = self._all, len(self._rows)
        if not self._runs.enough:
            return [unavailable(_why_unstitched(runs, count), "nats")] * len(runs.layers)
        test = whole.test if count == len(runs.runs) else whole.test.of_runs(self._rows)
        by_layer = [
            [*self._estimates(index, test, rng), *(whole.probes[index] if whole.probes else ())]
            for index in self._estimated
        ]
        note = LOWER if count == len(runs.runs) else f"{LOWER} Only {count} of the runs were stitched."
        family, so_far, curve = [each for found in by_layer for each in found], [], []
        for found, obstacle in zip(by_layer, self._obstacles, strict=False):
            so_far += found
            curve.append(unavailable(_REASONS[obstacle], "nats") if obstacle else _best(so_far, family, runs.n, note))
        return [*curve, _last_point(whole.network, curve)] if self._ends_as_the_run else curve

    def guess(self, index: int) -> np.ndarray:
        """The guesses at the coins from the scores up to a wanted layer. They are made once, by any thread."""
        return self._guesses[index].get(partial(self._guess, index))

    def _guess(self, index: int) -> np.ndarray:
        runs, has_probes = self._runs, self._runs.has("probes")
        before = [
            (name, layer)
            for layer in range(index)
            for name, is_there in (("probes", has_probes), ("stitched", layer in self._guesses))
            if is_there
        ]
        seen = [*before[-2 * _LAYERS_SEEN :], *([("probes", index)] if has_probes else [])]
        differences = [pair_difference(_of_layer(runs, name, layer)) for name, layer in seen]
        score = _of_layer(runs, "stitched", index)
        return guessed_coins(differences, score, runs.coins[:, : score.shape[1]])

    def _estimates(self, index: int, test: NullTest, rng: np.random.Generator) -> list[MIEstimate]:
        """The estimates from the stitched scores after a layer. One that is not wanted gets none."""
        if index not in self.wanted:
            return []
        guess, difference = self.guess(index), pair_difference(_of_layer(self._runs, "stitched", index))
        bins = min(max(guess.size // _SAMPLES_PER_BIN, _FEWEST_BINS), _MOST_BINS)
        statistics = [by_neighbours(guess, rng), by_quantile(guess, bins), by_quantile(difference, bins)]
        return test.estimate(statistics, guess.shape[1])


def _why_unstitched(runs: Runs, count: int) -> str:
    if runs.reference_diverged:
        return "the reference run diverged, so nothing was stitched to it."
    some = (
        f"it needs {MIN_RUNS} runs that have it, and all but {count} were stored by a version that did not measure it."
    )
    return runs.failure("stitched") or (some if count else NOT_STITCHED)


def _ends_as_the_run(runs: Runs) -> bool:
    """Whether the layers alone give the runs' own scores. They do not if other weights are trained too."""
    last = runs.of_layer("stitched", -1)
    own = np.array([score[: last.shape[1]] for score in runs.each("score")], dtype=np.float64)
    # Scores are rounded differently in other batches, and those of a padded last batch may differ by more.
    return bool(np.mean(np.abs(last - own) <= 0.01 * own.std(axis=0) + 1e-4 * np.abs(own)) > 0.95)


def _of_layer(runs: Runs, name: str, index: int) -> np.ndarray:
    """One layer's scores [runs, pairs, 2]. An example that overflows in some run tells nothing, and counts as 0."""
    score = runs.of_layer(name, index)
    return np.where(np.isfinite(score).all(axis=0), score, 0.0)


def _best(so_far: list[MIEstimate], family: list[MIEstimate], n: int, note: str) -> Quantity:
    """The estimate with the highest lower end. It is tested against the nulls of the whole curve."""
    return largest_of(so_far, n, note, family=family, candidates=[highest_lower_end(so_far)])


def _last_point(network: Quantity, curve: list[Quantity]) -> Quantity:
    """The network's information, unless the layers before the last have shown clearly more."""
    before = next((each for each in reversed(curve) if each.value is not None), None)
    if before is not None and before.is_clearly_positive and estimate_of(before).low > estimate_of(network).high:
        return replace(before, note=f"The layers before show more than the whole network's estimate. {before.note}")
    return network
