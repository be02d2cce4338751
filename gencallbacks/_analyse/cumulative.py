"""The information about the training set in the first l layers, I(S_n; W_1..W_l), for each l.

Whatever depends on a run through those layers alone gives a lower estimate of it: the stitched scores after any of
them, and their probes. So each point is the best of the estimates up to there, tested against the best of their nulls.
"""

from dataclasses import replace

import numpy as np

from gencallbacks._analyse.information import (
    LOWER,
    Information,
    MIEstimate,
    NullTest,
    by_neighbours,
    by_quantile,
    guessed_coins,
    highest_lower_end,
    largest_of,
    pair_difference,
)
from gencallbacks._analyse.quantities import estimate_of, unavailable
from gencallbacks._analyse.runs import Runs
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


def cumulative_information(runs: Runs, whole: Information, rng: np.random.Generator) -> list[Quantity]:
    """For each layer, the information in it and all before it. `whole` is what the same runs gave without stitching."""
    rows = [row for row, run in enumerate(runs.runs) if "stitched" in run.final]
    if len(rows) < MIN_RUNS:
        return [unavailable(_why_unstitched(runs, len(rows)), "nats")] * len(runs.layers)
    stitched, test = replace(runs, runs=[runs.runs[row] for row in rows]), whole.test.of_runs(rows)
    obstacles = [Obstacle(code) for code in np.max(stitched.each("stitch_obstacles"), axis=0)]
    ends_as_the_run = _ends_as_the_run(stitched)
    wanted = [obstacle == Obstacle.NONE for obstacle in obstacles[: -1 if ends_as_the_run else None]]
    by_layer = [
        [*own, *(whole.probes[index] if whole.probes else ())]
        for index, own in enumerate(_stitched_estimates(stitched, wanted, test, rng))
    ]
    note = LOWER if len(rows) == len(runs.runs) else f"{LOWER} Only {len(rows)} of the runs were stitched."
    family, so_far, curve = [each for found in by_layer for each in found], [], []
    for found, obstacle in zip(by_layer, obstacles, strict=False):
        so_far += found
        curve.append(unavailable(_REASONS[obstacle], "nats") if obstacle else _best(so_far, family, runs.n, note))
    return [*curve, _last_point(whole.network, curve)] if ends_as_the_run else curve


def _why_unstitched(runs: Runs, count: int) -> str:
    if runs.reference_diverged:
        return "the reference run diverged, so nothing was stitched to it."
    some = (
        f"it needs {MIN_RUNS} runs that have it, and all but {count} were stored by a version that did not measure it."
    )
    return runs.failure("stitched") or (some if count else NOT_STITCHED)


def _ends_as_the_run(runs: Runs) -> bool:
    """Whether the layers alone give the runs' own scores. They do not if other weights are trained too."""
    last = np.array([scores[-1] for scores in runs.each("stitched")], dtype=np.float64)
    own = runs.stack("score")[:, : last.shape[1]]
    # Scores are rounded differently in other batches, and those of a padded last batch may differ by more.
    return bool(np.mean(np.abs(last - own) <= 0.01 * own.std(axis=0) + 1e-4 * np.abs(own)) > 0.95)


def _stitched_estimates(
    runs: Runs, wanted: list[bool], test: NullTest, rng: np.random.Generator
) -> list[list[MIEstimate]]:
    """The estimates from the stitched scores after each of the first layers. One that is not wanted gets none."""
    found: list[list[MIEstimate]] = []
    differences: list[np.ndarray] = []
    for index, is_wanted in enumerate(wanted):
        if runs.has("probes"):
            differences.append(pair_difference(_of_layer(runs, "probes", index)))
        found.append([])
        if is_wanted:
            score = _of_layer(runs, "stitched", index)
            difference, pairs = pair_difference(score), score.shape[1]
            guess = guessed_coins(differences, score, test.coins[:, :pairs])
            bins = min(max(guess.size // _SAMPLES_PER_BIN, _FEWEST_BINS), _MOST_BINS)
            statistics = [by_neighbours(guess, rng), by_quantile(guess, bins), by_quantile(difference, bins)]
            found[-1] += test.estimate(statistics, pairs)
            differences.append(difference)
        differences = differences[-2 * _LAYERS_SEEN :]
    return found


def _of_layer(runs: Runs, name: str, index: int) -> np.ndarray:
    """One layer's scores [runs, pairs, 2]. An example that overflows in some run tells nothing, and counts as 0."""
    score = np.array([scores[index] for scores in runs.each(name)], dtype=np.float64)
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
