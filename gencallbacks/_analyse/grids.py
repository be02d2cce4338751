"""A metric on each set of examples that a study has, as the pseudo-values from which its intervals are made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gencallbacks._analyse import predicted
from gencallbacks._analyse.runs import Runs
from gencallbacks._estimators.jackknife import EVALUATIONS, Grid, blocks_of, evaluations
from gencallbacks._estimators.performance import MetricFunction, Predictions
from gencallbacks._store.arrays import Arrays, checksum
from gencallbacks._store.records import FunctionResults, ModelRecord, Record


@dataclass(frozen=True)
class Grids:
    """Computes one metric. Each method gives None if there are no predictions, or the metric is not defined on them.

    Attributes:
        known: For a user's function, its `evaluations` by a digest of the predictions. New ones are added.
    """

    metric: MetricFunction
    known: dict[str, np.ndarray] | None = None

    @classmethod
    def of_stored(cls, results: FunctionResults) -> "Grids":
        """For a user's function that is no longer at hand."""
        name, (low, high) = results.metric, results.limits
        metric = MetricFunction(
            name, results.title, None, "nothing", results.higher_is_better, (low, high), "", results.identity
        )
        return cls(metric, dict(results.evaluations))

    def on_pool(
        self, runs: Runs, records: Sequence[Record], trained: bool = False, interval: bool = True
    ) -> Grid | None:
        """On the examples that each of these trainings has held out, or else has `trained` on."""
        first_of_group = np.unique(runs.group_of_row, return_index=True)[1]
        blocks, found = blocks_of(runs.source_rows[first_of_group])[runs.group_of_row], {}
        for record in records:
            sample = predicted.on_pool(runs, record)
            if sample is not None:
                rows = predicted.side_of_pool(runs, record, trained)
                found[record.job.run] = self._evaluations(sample.take(rows), blocks[rows] if interval else None)
        # An example is on one side in half of the runs.
        return Grid.of(self.metric, found, blocks, share=0.5)

    def on_outside(self, runs: Runs, trainings: Mapping[int, Arrays], design_effect: float) -> Grid | None:
        """On the user's held-out examples, for each training's arrays by its number."""
        samples = {number: predicted.on_outside(each, runs.request.outside) for number, each in trainings.items()}
        return self._on_the_same({number: x for number, x in samples.items() if x is not None}, None, design_effect)

    def of_model(self, record: ModelRecord, side: str, design_effect: float) -> Grid | None:
        """For the weights that the user ships, on the "train" or the "heldout" side."""
        sample = predicted.of_model(record, side)
        return self._on_the_same(
            {} if sample is None else {0: sample}, record.shipped.get(f"{side}_index"), design_effect
        )

    def _on_the_same(
        self, samples: Mapping[int, Predictions], index: np.ndarray | None, design_effect: float
    ) -> Grid | None:
        if not samples:
            return None
        blocks = blocks_of(np.arange(len(next(iter(samples.values())))) if index is None else index)
        grid = Grid.of(self.metric, {number: self._evaluations(x, blocks) for number, x in samples.items()}, blocks)
        return None if grid is None else replace(grid, widening=grid.widening * design_effect)

    def _evaluations(self, sample: Predictions, blocks: np.ndarray | None) -> np.ndarray:
        compute, missing = self.metric.compute, np.full(EVALUATIONS, np.nan)
        if self.known is None:
            return missing if compute is None or self.metric.why_not(sample) else evaluations(compute, sample, blocks)
        key = checksum({**sample.arrays(), "blocks": np.zeros(0) if blocks is None else blocks})[:24]
        if key not in self.known and compute is not None:
            self.known[key] = evaluations(compute, sample, blocks)
        return self.known.get(key, missing)
