"""Guesses at each pair's coin, from the scores that a run gives the pair's two examples."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

# Only the order of the guesses is used, and more or larger trees do not improve it.
_TREES = {"max_iter": 20, "learning_rate": 0.3, "max_leaf_nodes": 12}
_HALVES = slice(0, None, 2), slice(1, None, 2)


def pair_difference(score: np.ndarray) -> np.ndarray:
    """[runs, n]: the difference within each pair, after each example's score is standardised across runs."""
    # A swapped layer can overflow the reference; such an example tells nothing.
    standard = np.where(np.isfinite(score).all(axis=0), score, 0.0)
    deviation = np.where(np.ptp(standard, axis=0) > 0, standard.std(axis=0), np.inf)
    standard -= standard.mean(axis=0)
    standard /= deviation
    return standard[..., 1] - standard[..., 0]


def guessed_coins(differences: list[np.ndarray], score: np.ndarray, coins: np.ndarray) -> np.ndarray:
    """One number per run and pair: a classifier's guess at the coin, from a classifier that never saw that pair."""
    features = [*differences, pair_difference(score), *np.moveaxis(score, -1, 0), *score.mean(axis=0).T[:, None]]
    guess = np.zeros(coins.shape)
    for held, seen in (_HALVES, _HALVES[::-1]):
        if guess[:, held].size and coins[:, seen].any() and not coins[:, seen].all():
            classifier = HistGradientBoostingClassifier(**_TREES, early_stopping=False, random_state=0)
            classifier.fit(_table(features, coins, seen), coins[:, seen].ravel())
            guess[:, held] = classifier.decision_function(_table(features, coins, held)).reshape(len(coins), -1)
    return guess


def _table(features: list[np.ndarray], coins: np.ndarray, pairs: slice) -> np.ndarray:
    """A row for each run and each of these pairs. The trees take a pair that was not probed as one with gaps."""
    table = np.full((len(features), *coins[:, pairs].shape), np.nan)
    for column, feature in zip(table, features, strict=True):
        column[:, : feature[:, pairs].shape[1]] = feature[:, pairs]
    return table.reshape(len(features), -1).T
