"""Transport cost: how far one example's presence moves the law of the weights, or of its own loss."""

from dataclasses import dataclass, replace

import numpy as np

from gencallbacks._analyse.ensemble import Ensemble, membership
from gencallbacks._analyse.gap import RULE_OF_THREE
from gencallbacks._analyse.quantities import NULLS, all_but_a_block, measured, over_pairs, redrawn_coins, unavailable
from gencallbacks._estimators.intervals import Estimate, mean_of_grid, mean_of_samples
from gencallbacks._estimators.knn import distances
from gencallbacks._estimators.transport import coupling_costs, w1_between_clouds, w1_on_line, witness_terms
from gencallbacks._report import Bracket, Quantity, Transport

_UNIT = "weights"
_CLOUD_EXAMPLES = 64


@dataclass(frozen=True)
class LossTransport:
    cost: Quantity
    gap: float | None
    examples: int
    skipped: int


def weight_transport(ensemble: Ensemble, rng: np.random.Generator) -> tuple[Transport, list[Bracket]]:
    """The bracket, K and R for the whole network, and the bracket for each layer."""
    if not ensemble.layers:
        missing = unavailable("the model has no layer that training changes.", _UNIT)
        return Transport(missing, missing, missing, missing, missing), []
    costs = _twin_costs(ensemble)
    witness, norm = ensemble.stack("witness"), ensemble.stack("gradient_norm")
    if witness is None or norm is None:
        K = unavailable("the score has no finite gradient at the reference.")
        lowers = [unavailable("the score has no finite gradient at the reference.", _UNIT)] * (len(ensemble.layers) + 1)
    else:
        whole = np.linalg.norm(norm, axis=1)
        K = _supremum(float(whole.max()), "", "gradient norm of an example's score, at the reference")
        lowers = [_lower(witness[:, index], norm[:, index], ensemble.coins, rng) for index in range(norm.shape[1])]
        lowers.append(_lower(witness.sum(axis=1), whole, ensemble.coins, rng))
    squares = [distances(np.stack([run.weights[name] for run in ensemble.runs])) ** 2 for name in ensemble.layers]
    distance = np.sqrt(np.sum(squares, axis=0))
    R = _supremum(float(distance.max()), _UNIT, "distance between two runs")
    network = Transport(lowers[-1], _upper(np.linalg.norm(costs, axis=1)), K, R, _clouds(distance, ensemble.coins, rng))
    return network, [Bracket(lower, _upper(cost)) for lower, cost in zip(lowers[:-1], costs.T, strict=True)]


def bracket(ensemble: Ensemble, rng: np.random.Generator, nulls: int) -> Bracket:
    """For the whole network alone."""
    witness, norm = ensemble.stack("witness"), ensemble.stack("gradient_norm")
    upper = _upper(np.linalg.norm(_twin_costs(ensemble), axis=1) if ensemble.layers else np.zeros(0))
    if witness is None or norm is None:
        return Bracket(unavailable("the score has no finite gradient at the reference.", _UNIT), upper)
    return Bracket(_lower(witness.sum(axis=1), np.linalg.norm(norm, axis=1), ensemble.coins, rng, nulls), upper)


def loss_transport(loss: np.ndarray, coins: np.ndarray, B: float, rng: np.random.Generator) -> LossTransport:
    """The mean over examples of W1 between an example's losses [runs, n, 2] in runs with it and without it."""
    order = np.argsort(loss, axis=0)
    line = np.take_along_axis(loss, order, axis=0)

    def mean_cost(some_coins: np.ndarray) -> float:
        return _mean_of_known(w1_on_line(line, np.take_along_axis(membership(some_coins), order, axis=0)))

    by_pair = _pair_costs(loss, coins)
    known = ~np.isnan(by_pair)
    if not known.any():
        return LossTransport(
            unavailable("no example was both trained on and held out.", "loss"), None, 0, 2 * len(known)
        )
    jackknife = np.array([_mean_of_known(_pair_costs(loss[runs], coins[runs])) for runs in all_but_a_block(len(coins))])
    estimate = over_pairs(by_pair, jackknife)
    high = estimate.high or B * min(RULE_OF_THREE / len(by_pair), 1)
    skipped = 2 * int(np.sum(~known))
    cost = measured(
        Estimate(estimate.value, max(estimate.low, 0), high),
        "loss",
        f"It bounds the same examples' gaps, and nearly restates them. {skipped} examples lack a side.",
        nulls=np.array([mean_cost(redraw) for redraw in redrawn_coins(coins.shape, rng)]),
    )
    gap = float(witness_terms(loss, ~membership(coins))[:, known].mean())
    return LossTransport(cost, gap, 2 * int(known.sum()), skipped)


def _pair_costs(loss: np.ndarray, coins: np.ndarray) -> np.ndarray:
    order = np.argsort(loss, axis=0)
    return w1_on_line(*(np.take_along_axis(array, order, axis=0) for array in (loss, membership(coins)))).mean(axis=-1)


def _mean_of_known(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else 0.0


def _twin_costs(ensemble: Ensemble) -> np.ndarray:
    """The distance from each twin to its run, [twins, layers]."""
    runs = {run.run: run for run in ensemble.runs}
    costs = [
        [coupling_costs(twin.weights[name], runs[twin.run].weights[name]) for name in ensemble.layers]
        for twin in ensemble.twins
        if twin.run in runs and runs[twin.run].weights
    ]
    return np.array(costs).reshape(-1, len(ensemble.layers))


def _upper(costs: np.ndarray) -> Quantity:
    if not len(costs):
        return unavailable("no twin is finished. It needs `twins` of 1 or more.", _UNIT)
    if not costs.any():
        return unavailable(f"none of {len(costs)} twins moved, which does not show a cost of 0. Raise `twins`.", _UNIT)
    note = f"The mean distance between a run and its twin, over {len(costs)}."
    if len(costs) == 1:
        return Quantity(value=float(costs[0]), unit=_UNIT, status="ok", note=f"{note} One twin gives no interval.")
    estimate = mean_of_samples(costs)
    rough = " Twins' distances are skewed, so with this few the interval tends to be too low." * (len(costs) < 30)
    return measured(Estimate(estimate.value, max(estimate.low, 0), estimate.high), _UNIT, note + rough)


def _lower(
    witness: np.ndarray, norm: np.ndarray, coins: np.ndarray, rng: np.random.Generator, count: int = NULLS
) -> Quantity:
    """Project the weights on each example's unit gradient, and compare the runs with it to those without."""
    pairs = min(witness.shape[1], coins.shape[1])
    projection = np.divide(witness, norm, out=np.zeros_like(witness), where=norm > 0)[:, :pairs]
    coins = coins[:, :pairs]

    def terms(some_coins: np.ndarray) -> np.ndarray:
        return witness_terms(projection, membership(some_coins)).mean(axis=-1)

    observed = terms(coins)
    observed = observed[:, ~np.isnan(observed[0])]
    if not observed.size:
        return unavailable("no example was both trained on and held out.", _UNIT)
    nulls = np.array([_mean_of_known(terms(redraw)) for redraw in redrawn_coins(coins.shape, rng, count)])
    note = f"From a 1-Lipschitz witness on {2 * observed.shape[1]} examples."
    return measured(mean_of_grid(observed), _UNIT, note, nulls=nulls)


def _clouds(distance: np.ndarray, coins: np.ndarray, rng: np.random.Generator) -> Quantity:
    """W1 between all runs and the runs with an example, beside the same for shuffled membership."""
    sides = [side for side in coins[:, :_CLOUD_EXAMPLES].T == 1 if side.any()]
    if len(sides) < 2:
        return unavailable("too few examples were trained on.", _UNIT)
    costs = np.array([[w1_between_clouds(distance[:, s]) for s in (side, rng.permutation(side))] for side in sides])
    # Under the null an example's true and shuffled costs are exchangeable, so no further transport is solved.
    nulls = np.where(rng.integers(0, 2, (NULLS, len(costs))), costs[:, 0], costs[:, 1]).mean(axis=1)
    note = "Exact W1 between clouds of runs. Noise inflates it: compare it with `null`. The interval is missing."
    quantity = measured(mean_of_samples(costs[:, 0]), _UNIT, note, nulls=nulls)
    return replace(quantity, low=None, high=None, null=float(costs[:, 1].mean()))


def _supremum(value: float, unit: str, what: str) -> Quantity:
    if value == 0:
        return unavailable(f"every {what} is 0.", unit)
    note = f"The largest {what}. A lower estimate of a supremum, so the interval is missing."
    return Quantity(value=value, unit=unit, status="ok", note=note)
