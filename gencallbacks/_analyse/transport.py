"""Transport cost: how far one training example moves the distribution of the weights, or of its own loss.

The distance between distributions is Wasserstein's, W1. All runs draw from one pool, so the cost of the weights is that
given the pool. On average over pools it is at least the paper's Opt, and K times it bounds the gap too.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gencallbacks._analyse.inputs import WEIGHT_TRANSPORT, Inputs
from gencallbacks._analyse.quantities import measured, unavailable
from gencallbacks._analyse.runs import Runs, membership
from gencallbacks._estimators import intervals
from gencallbacks._estimators.intervals import NULLS, Estimate, jackknife_masks, mean_of_samples, mean_of_skewed
from gencallbacks._estimators.redraws import Redraws
from gencallbacks._estimators.transport import (
    coupling_costs,
    w1_between_clouds,
    w1_on_line,
    witness_means,
    witness_terms,
)
from gencallbacks._report.quantity import Quantity
from gencallbacks._store.arrays import Arrays

_UNIT = "weights"
_CLOUD_EXAMPLES = 64
FEW_TWINS = 30
# Where both distances are mere noise, either is the larger by chance.
_CLEAR_OF_A_RERUN = 1.5
# The losses that are sorted and compared at once, which keeps the work in the processor's cache.
_BATCH = 2**17


def lower(inputs: Inputs, layer: int | None = None) -> Quantity:
    """A lower estimate of the weights' transport cost given the pool, for one layer or the whole network.

    The weights are projected on each example's unit gradient at the start, and the runs with the example are compared
    to those without it. A projection cannot stretch a distance, so the difference is at most the cost. The gradients
    know the pool, so it can be above Opt.
    """
    witness, norms = (
        inputs.runs.stack(name) if layer is None else inputs.runs.of_layer(name, layer)[:, None]
        for name in ("projection", "projection_norm")
    )
    product, norm = witness.sum(axis=1), np.linalg.norm(norms, axis=1)
    coins = inputs.runs.coins[:, : product.shape[1]]
    projection = np.divide(product, norm, out=np.zeros_like(product), where=norm > 0)[:, : coins.shape[1]]
    observed = witness_terms(projection, membership(coins)).mean(axis=-1)
    observed = observed[:, ~np.isnan(observed[0])]
    if not observed.size:
        return unavailable("no example was both trained on and held out.", _UNIT)
    # A coin of 1 means that the run has the second member and lacks the first.
    difference = (projection[..., 1] - projection[..., 0]) / 2
    centred = difference - difference.mean(axis=0)
    redraws = Redraws.draw(coins.shape, inputs.stream(WEIGHT_TRANSPORT), inputs.nulls)
    nulls = np.array([_mean_without_nan(witness_means(centred, redraw)) for redraw in redraws])
    note = f"A lower end for the cost given the pool, from a 1-Lipschitz witness on {2 * observed.shape[1]} examples."
    return measured(intervals.mean_of_grid(observed), _UNIT, note, nulls=nulls)


def upper(inputs: Inputs, layer: int | None = None) -> Quantity:
    """An upper estimate of the same cost: the mean distance between a run and its twin, which differ in one example.

    It is `noise` if a rerun, which differs in nothing, ends about as far from its run.
    """
    names = inputs.runs.layers if layer is None else [inputs.runs.layers[layer]]

    def distances(pairs: list[tuple[Arrays, Arrays]]) -> np.ndarray:
        return np.array([np.linalg.norm([coupling_costs(one[n], other[n]) for n in names]) for one, other in pairs])

    pairs = inputs.runs.twin_weights()
    # A twin differs from its run in one example, so it is taken to end no farther away than another run does.
    cost = _mean_distance(distances(pairs), distances([(pairs[0][0], run) for run, _ in pairs]).max(initial=0))
    strayed = distances(inputs.runs.twin_weights(reruns=True))
    if cost.value is None or not len(strayed):
        return cost
    cost = replace(cost, null=float(strayed.mean()))
    if cost.value > _CLEAR_OF_A_RERUN * strayed.mean():
        return cost
    why = f"Training again on the same data and seed moves the weights by {cost.null:.3g}, about as far as a twin."
    remedy = "`Trainer(deterministic=True)` and seeded augmentation remove that."
    return replace(cost, status="noise", note=f"{why} {remedy} {cost.note}")


def _mean_distance(costs: np.ndarray, farthest: float) -> Quantity:
    if not costs.any():
        return unavailable(f"none of {len(costs)} twins moved, which does not show a cost of 0. Raise `twins`.", _UNIT)
    note = f"The mean distance between a run and its twin, over {len(costs)}."
    if len(costs) < FEW_TWINS:
        why = f"A few twins move much farther than the rest, so this may well be low. An interval needs {FEW_TWINS}."
        return Quantity(value=float(costs.mean()), unit=_UNIT, status="ok", note=f"{note} {why}")
    return measured(mean_of_skewed(costs, farthest), _UNIT, note)


def has_checked_gradients(runs: Runs) -> bool:
    """Whether some runs' gradients were measured, and all that were have passed their check."""
    return bool(runs.each("gradient_norm")) and not runs.failure("gradient_norm")


def lipschitz_constant(inputs: Inputs) -> Quantity:
    """K: how fast an example's score can change with the weights."""
    largest = max(np.linalg.norm(norms, axis=0).max() for norms in inputs.runs.each("gradient_norm"))
    return _supremum(float(largest), "", "gradient norm of an example's score, at the first runs' weights")


def local_terms(runs: Runs) -> np.ndarray:
    """For each twin that has one, the gradient norm of the example that it dropped times its distance from its run.

    The dropped example is in the run's training set and not in the twin's, so the gap is the mean of its loss at the
    twin minus that at the run. A score that is concave in the weights lies below its tangent at the twin, and then
    each term is at least that difference. Empty unless the runs' gradients have passed their check.
    """
    by_number, terms = {run.job.run: run for run in runs.runs}, []
    if has_checked_gradients(runs):
        for twin in runs.twins:
            run = by_number.get(twin.job.run)
            if run is not None and run.weights and twin.weights and "dropped_norm" in twin.final:
                distance = np.linalg.norm(
                    [coupling_costs(twin.weights[name], run.weights[name]) for name in runs.layers]
                )
                pair = np.argmax(twin.coins != run.coins)
                terms.append(runs.weight[pair, run.coins[pair]] * twin.final["dropped_norm"][0] * distance)
    return np.array(terms)


def diameter(inputs: Inputs) -> Quantity:
    """R: how far apart two runs' weights can be."""
    return _supremum(float(inputs.runs.distances.max()), _UNIT, "distance between two runs")


def between_clouds(inputs: Inputs) -> Quantity:
    """W1 between the weights of all runs and of the runs with an example. Its null shuffles which runs those are."""
    distance, rng = inputs.runs.distances, inputs.stream(WEIGHT_TRANSPORT)
    sides = [side for side in inputs.runs.coins[:, :_CLOUD_EXAMPLES].T == 1 if side.any()]
    if len(sides) < 2:
        return unavailable("too few examples were trained on.", _UNIT)
    costs = np.array([[w1_between_clouds(distance[:, s]) for s in (side, rng.permutation(side))] for side in sides])
    # Under the null an example's true and shuffled costs are exchangeable, so no further transport is solved.
    nulls = np.where(rng.integers(0, 2, (NULLS, len(costs))), costs[:, 0], costs[:, 1]).mean(axis=1)
    note = "Exact W1 between clouds of runs. Noise inflates it: compare it with `null`. The interval is missing."
    quantity = measured(mean_of_samples(costs[:, 0]), _UNIT, note, nulls=nulls)
    return replace(quantity, low=None, high=None, null=float(costs[:, 1].mean()))


@dataclass(frozen=True)
class LossTransport:
    """The loss's transport cost, and the gap of the same `examples`. `skipped` ones were in every run or in none."""

    cost: Quantity
    gap: float
    examples: int
    skipped: int


def loss_transport(loss: np.ndarray, coins: np.ndarray, B: float, rng: np.random.Generator) -> LossTransport | None:
    """The mean over examples of W1 between an example's losses [runs, n, 2] in runs with it and without it.

    None if no example has both sides.
    """
    # The distance is the same whichever side is which, so a pair's coins serve for both of its members.
    sides = np.repeat(coins == 1, 2, axis=1)
    by_pair = example_costs(loss.reshape(sides.shape), sides).reshape(-1, 2).mean(axis=-1)
    known = ~np.isnan(by_pair)
    if not known.any():
        return None
    left_out = [example_costs(loss.reshape(sides.shape), sides, kept) for kept in jackknife_masks(len(coins))]
    estimate = intervals.over_pairs(by_pair, np.array(list(map(_mean_without_nan, left_out))))
    high = estimate.high or B * intervals.rule_of_three(len(by_pair))
    skipped = 2 * int(np.sum(~known))
    note = f"It bounds the same examples' gaps, and nearly restates them. {skipped} examples lack a side."
    nulls = _mean_costs(loss, Redraws.draw(coins.shape, rng))
    cost = measured(Estimate(estimate.value, max(estimate.low, 0), high), "loss", note, nulls=nulls)
    difference = (loss[..., 0] - loss[..., 1]) / 2
    gap = float(witness_means(difference - difference.mean(axis=0), coins == 1)[known].mean())
    return LossTransport(cost, gap, 2 * int(known.sum()), skipped)


def example_costs(loss: np.ndarray, trained: np.ndarray, runs: np.ndarray | slice = slice(None)) -> np.ndarray:
    """For each example, W1 between its losses [runs, examples] in those `runs` that trained on it and in the others."""
    costs = []
    for block in _blocks(loss):
        order, steps = _sorted(loss[runs, block])
        costs.append(w1_on_line(steps, trained[runs, block].take(order)))
    return np.concatenate(costs)


def _mean_costs(loss: np.ndarray, redraws: Redraws) -> np.ndarray:
    """For each draw, the mean of `example_costs` over the examples [runs, n, 2] that have both sides."""
    sums, counts = np.zeros((2, redraws.count))
    for block in _blocks(loss):
        order, steps = _sorted(loss[:, block].reshape(len(loss), -1))
        for index, side in enumerate(redraws.part(pairs=block).take(order // 2)):
            costs = w1_on_line(steps, side)
            known = costs[~np.isnan(costs)]
            sums[index] += known.sum()
            counts[index] += len(known)
    return sums / np.maximum(counts, 1)


def _blocks(loss: np.ndarray) -> Iterator[slice]:
    step = max(_BATCH // loss[:, 0].size, 1)
    return (slice(start, start + step) for start in range(0, loss.shape[1], step))


def _sorted(loss: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat indices that sort each column of losses, and the steps between the sorted ones."""
    order = np.ascontiguousarray(np.argsort(loss, axis=0)) * loss.shape[1] + np.arange(loss.shape[1])
    return order, np.diff(loss.take(order), axis=0)


def _mean_without_nan(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else 0.0


def _supremum(value: float, unit: str, what: str) -> Quantity:
    if value == 0:
        return unavailable(f"every {what} is 0.", unit)
    note = f"The largest {what}. A lower estimate of a supremum, so the interval is missing."
    return Quantity(value=value, unit=unit, status="ok", note=note)
