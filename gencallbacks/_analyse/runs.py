"""A study's finished runs, as arrays by name."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from gencallbacks._analyse.faithfulness import another_learner
from gencallbacks._estimators.knn import distances
from gencallbacks._groups import by_pair, sums
from gencallbacks._plan import MIN_RUNS, Job, Plan
from gencallbacks._store.arrays import Arrays, LazyArrays
from gencallbacks._store.records import END, Record, Request
from gencallbacks._store.store import Store

LossRange = tuple[float, float]
# The share of the first runs' losses that the default loss range leaves out at each end.
_TAIL = 0.005
_POOL = ("pool", "source", "labels", "labelled", "paths")
_NO_POOL = "pool.safetensors is missing, so the stored runs are not used. The first run stores it when it is trained."


@dataclass(frozen=True, kw_only=True)
class Runs:
    """The runs of a study that did not diverge, with their twins and repeats.

    Attributes:
        request: The settings of the analysis.
        n: The size of a training set. At a checkpoint the arrays may cover fewer pairs.
        runs: The runs, in order.
        twins: Runs that were trained again with one coin flipped.
        repeats: Runs that were trained again with another seed.
        reruns: The first run trained again with nothing changed, if the training is not deterministic.
        other_sizes: The learning curve's trainings on fewer or more than n examples, also those that diverged.
        diverged: The runs, twins and repeats that ended in NaN or infinity, and are in none of those lists.
        finished: Whether every planned training is stored.
        clip_range: (low, high), to which the bounds clip the losses. None if it is unknown or has no width.
        withheld: Why there are no runs although some are stored, if they are another learner than the user's.
        epoch: The checkpoint that the arrays are from. None for the trained runs on all pairs.
        layers: The names of the layers.
        outside_distances: The names of the model's buffers, and of trained weights that are in no layer. Distances
            between runs leave them out.
        pool: What describes the pool's examples, by row: "pool", "source", "labels", "labelled" and the packed "paths",
            as far as known.
        sizes: The number of rows in each group of the flat pool. None without groups.
        classes: The names of the classes.
        parameters: The number of trained parameters.
        witnessed_pairs: The most pairs on which the information is measured.
        lean: See `Manifest.lean`.
        notes: What limits the study, as found when the first run was recorded.
    """

    request: Request
    n: int
    runs: Sequence[Record] = ()
    twins: Sequence[Record] = ()
    repeats: Sequence[Record] = ()
    reruns: Sequence[Record] = ()
    other_sizes: Sequence[Record] = ()
    diverged: Sequence[Job] = ()
    finished: bool = False
    clip_range: LossRange | None = None
    withheld: str = ""
    epoch: int | None = None
    layers: Sequence[str] = ()
    outside_distances: Sequence[str] = ()
    pool: Arrays = field(default_factory=dict)
    sizes: np.ndarray | None = None
    classes: Sequence[str] = ()
    parameters: int = 0
    witnessed_pairs: int = 0
    lean: bool = False
    notes: Sequence[str] = ()
    # It seeds the analysis, so that the same study always gives the same report.
    seed: int = 0

    @classmethod
    def read(cls, store: Store, first: int | None = None) -> "Runs":
        """What the store holds. With `first`, only the runs up to that number, and their twins and repeats."""
        if store.has_only_a_model():
            request = store.read_request()
            return cls(request=request, n=0, finished=True, clip_range=loss_range_of(request, None))
        request, manifest, (pool, records) = store.read_request(), store.manifest, store.read_all()
        if pool is None:
            notes = [_NO_POOL] if store.lacks_pool() else []
            return cls(request=request, n=manifest.n, clip_range=loss_range_of(request, None), notes=notes)
        withheld = another_learner(manifest, request, records)
        if withheld:
            return cls(request=request, n=manifest.n, clip_range=loss_range_of(request, None), withheld=withheld)
        plan = Plan(manifest.size, manifest.n, request.runs, manifest.twins, manifest.repeats, manifest.seed)
        used = [record for record in records if first is None or record.job.run <= first]
        stored = {record.job.name for record in records}
        sound = [record for record in used if not record.diverged]
        # Runs that stop before a layer is unfrozen have fewer.
        fullest = max(sound, key=lambda record: len(record.layers), default=None)
        layers = [] if fullest is None else fullest.layers
        sound = [record if record.layers == layers else _without_weights(record) for record in sound]
        runs = [run for run in sound if run.job.kind == "run"]
        final, prefix = pool.columns, "rows/" if "sizes" in pool.columns else ""
        return cls(
            request=request if first is None else replace(request, runs=min(request.runs, first)),
            n=manifest.n,
            runs=runs,
            twins=[run for run in sound if run.job.kind == "twin"],
            repeats=[run for run in sound if run.job.kind == "repeat"],
            reruns=[run for run in sound if run.job.kind == "rerun"],
            other_sizes=[run for run in used if run.job.share != 1],
            diverged=[run.job for run in used if run.diverged and run.job.share == 1],
            finished=stored >= {*(job.name for job in plan.jobs()), *request.other_sizes},
            clip_range=loss_range_of(request, _labelled_losses(runs[:MIN_RUNS], final)),
            layers=layers,
            outside_distances=[] if fullest is None else fullest.outside_layers,
            pool={name: final[prefix + name].ravel() for name in _POOL if prefix + name in final},
            sizes=final["sizes"].ravel() if prefix else None,
            classes=pool.classes,
            parameters=0 if fullest is None else fullest.parameters,
            witnessed_pairs=manifest.witnessed_pairs,
            lean=manifest.lean,
            notes=[note for record in used for note in record.notes],
            seed=int(pool.signature.sum()),
        )

    @property
    def enough(self) -> bool:
        """Whether there are enough runs to tell anything from noise."""
        return len(self.runs) >= MIN_RUNS

    @property
    def has_only_scores(self) -> bool:
        """Whether these are the runs at a checkpoint of a study that is too short to pay for more there."""
        return self.lean and self.epoch is not None

    def has(self, *names: str) -> bool:
        """Whether every run has these arrays."""
        return all(name in run.final for run in self.runs for name in names)

    def failure(self, *names: str) -> str:
        """Why the measurement of one of these arrays failed. Empty if it never did."""
        records = (*self.runs, *self.twins, *self.repeats)
        return next((why for record in records for name, why in record.failures if name in names), "")

    def each(self, name: str) -> list[np.ndarray]:
        """The array of each run that has it. Some are measured on the first few runs only."""
        return [run.final[name] for run in self.runs if name in run.final]

    def of_layer(self, name: str, index: int) -> np.ndarray:
        """One layer's part of an array [layers, ...] that every run has, as [runs, ...] in float64."""
        return np.array([run.final[name][index] for run in self.runs], dtype=np.float64)

    def stack(self, name: str) -> np.ndarray:
        """An array that every run has, as [runs, ...] in float64."""
        return np.array([run.final[name] for run in self.runs], dtype=np.float64)

    def outputs(self, pairs: int) -> np.ndarray:
        """[runs, examples, 2]: the loss and the smoothest score of the first pairs' members."""
        names = ("loss", "log_odds" if self.has("log_odds") else "score")
        return np.array([np.stack([run.final[name][:pairs].ravel() for name in names], axis=1) for run in self.runs])

    def witnesses(self, layer: str, pairs: int) -> np.ndarray:
        """[runs, examples, 3]: their witnesses in one layer. They are 0 in a run that has not trained it."""
        untrained = np.zeros((3, pairs, 2), dtype=np.float32)
        return np.array([run.witnesses.get(layer, untrained)[:, :pairs].reshape(3, -1).T for run in self.runs])

    def rows(self, name: str) -> np.ndarray:
        """The score, loss or prediction of each row of the flat pool, [runs, rows]."""
        return self.stack(name if self.sizes is None else f"rows/{name}").reshape(len(self.runs), -1)

    @cached_property
    def trained_rows(self) -> np.ndarray:
        """[runs, rows]: whether each run trained on each row."""
        trained = membership(self.coins).reshape(len(self.runs), -1)
        return trained if self.sizes is None else np.repeat(trained, self.sizes, axis=1)

    @cached_property
    def group_of_row(self) -> np.ndarray:
        """[rows]: the number of each row's group. Without groups each row is its own."""
        return np.arange(2 * self.n).repeat(1 if self.sizes is None else self.sizes)

    @property
    def source_rows(self) -> np.ndarray:
        """[rows]: each one's index in the dataset beneath any Subsets, as far as the study knows it."""
        return self.pool.get("source", self.pool.get("pool", np.arange(len(self.group_of_row))))

    @cached_property
    def labelled_rows(self) -> np.ndarray:
        """[rows]: False where the loss ignores a row, as it does for a label of -100."""
        return self.pool.get("labelled", np.ones(2 * self.n if self.sizes is None else self.sizes.sum(), dtype=bool))

    @cached_property
    def weight(self) -> np.ndarray:
        """[n, 2]: 0 for a member without a label, and for the others what makes a mean over all that over them."""
        labelled = self.labelled_rows if self.sizes is None else sums(self.labelled_rows, self.sizes) > 0
        return (labelled / max(labelled.mean(), 1 / len(labelled))).reshape(-1, 2)

    @cached_property
    def loss_range(self) -> LossRange | None:
        """The range of `bounded_loss`: that of the clipping, stretched by `weight`."""
        if self.clip_range is None or self.weight.all():
            return self.clip_range
        return min(self.clip_range[0], 0) * float(self.weight.max()), max(self.clip_range[1], 0) * float(
            self.weight.max()
        )

    @property
    def fixed_range(self) -> LossRange | None:
        """The range that the user or the 0-1 error has fixed. Only that one clips the losses that are reported."""
        return loss_range_of(self.request, None)

    @property
    def reported_range(self) -> LossRange | None:
        """The range of `loss`, if it has one."""
        return None if self.fixed_range is None else self.loss_range

    @cached_property
    def clipped_share(self) -> float:
        """The share of the losses that lie outside of `clip_range`."""
        loss = self.stack("loss")
        return float(np.mean((clip(loss, self.clip_range) != loss) & (self.weight[: loss.shape[1]] > 0)))

    def twin_weights(self, reruns: bool = False) -> list[tuple[Arrays, Arrays]]:
        """Each twin's weights by layer, or each rerun's, with those of its run."""
        runs, others = {run.job.run: run.weights for run in self.runs}, self.reruns if reruns else self.twins
        return [(each.weights, runs[each.job.run]) for each in others if each.weights and runs.get(each.job.run)]

    def at_epoch(self, epoch: int, pairs: int) -> "Runs":
        """The same runs at a checkpoint. One that was not measured there has no arrays."""
        groups = {"runs": self.runs, "twins": self.twins, "reruns": self.reruns}
        then: dict[str, Any] = {name: [_at_epoch(run, epoch, pairs) for run in each] for name, each in groups.items()}
        return replace(self, **then, epoch=epoch)

    def at_end(self, epoch: int, pairs: int) -> "Runs":
        """The trained runs as the last point of a curve, whose other points are measured on `pairs` pairs."""
        return replace(self, runs=[_at_end(run, pairs) for run in self.runs], epoch=epoch)

    @cached_property
    def coins(self) -> np.ndarray:
        """[runs, pairs]: which member of each pair each run trained on."""
        return np.stack([run.coins for run in self.runs])

    @cached_property
    def distances(self) -> np.ndarray:
        """[runs, runs]: the distances between the runs' weights. Only one layer is in memory at a time."""
        squares = [distances(np.stack([run.weights[name] for run in self.runs])) ** 2 for name in self.layers]
        return np.sqrt(np.sum(squares, axis=0))

    @cached_property
    def loss(self) -> np.ndarray:
        """[runs, pairs, 2]: the loss, weighted."""
        return clip(self.stack("loss"), self.fixed_range) * self.weight[: self.coins.shape[1]]

    @cached_property
    def bounded_loss(self) -> np.ndarray:
        """The same as the bounds need it: clipped to a range, even if nobody has fixed one."""
        if self.fixed_range is not None:
            return self.loss
        return clip(self.stack("loss"), self.clip_range) * self.weight[: self.coins.shape[1]]

    @cached_property
    def lipschitz_loss(self) -> np.ndarray:
        """[runs, pairs, 2]: the loss of the transport bounds. For a classifier it is the ramp loss, which is smooth."""
        if not self.request.classification:
            return self.bounded_loss
        return by_pair(ramp(self.rows("score")), self.labelled_rows, self.sizes) * self.weight


def ramp(score: np.ndarray) -> np.ndarray:
    return np.clip(1 - score, 0, 1)


def _labelled_losses(runs: Sequence[Record], pool: Arrays) -> np.ndarray:
    return np.array([run.final["loss"][pool.get("labelled", ...)] for run in runs])


def _without_weights(record: Record) -> Record:
    """The record of a training that has other layers than the rest, less what could not be compared with theirs."""
    if record.job.share != 1:
        return record
    unlike, reason = ("weights", "projection"), "the runs have trained different layers."

    def kept(arrays: Arrays) -> Arrays:
        return LazyArrays(arrays.__getitem__, [name for name in arrays if not name.startswith(unlike)])

    failures = [*record.failures, *([name, reason] for name in unlike)]
    by_epoch = {epoch: kept(arrays) for epoch, arrays in record.by_epoch.items()}
    return replace(record, final=kept(record.final), by_epoch=by_epoch, failures=failures)


def last_epoch(run: Record) -> int:
    """The number of epochs that a run trained for, or 0 if that is not known."""
    return max(run.epochs, default=0)


def _at_epoch(run: Record, epoch: int, pairs: int) -> Record:
    """The run at a checkpoint, which is measured on the first `pairs` pairs. After its end it stays as it ended."""
    if run.epochs and last_epoch(run) <= epoch:
        return _at_end(run, pairs)
    return replace(run, coins=run.coins[:pairs], final=run.by_epoch.get(epoch, {}))


def _at_end(run: Record, pairs: int) -> Record:
    """The trained run as a checkpoint is measured: on the first `pairs` pairs."""
    fewer = {name: run.final[name][:pairs] for name in ("score", "loss", "log_odds") if name in run.final}
    parts: list[Any] = [run.by_epoch.get(END, {}), fewer, run.final]
    return replace(run, coins=run.coins[:pairs], final=ChainMap(*parts))


def loss_range_of(request: Request, losses: np.ndarray | None) -> LossRange | None:
    """The range that the user fixed, or else the one that these losses show, if they are given."""
    if request.classification:
        return 0.0, 1.0
    if request.loss_range is not None:
        return request.loss_range[0], request.loss_range[1]
    if losses is None or not losses.size:
        return None
    low, high = np.quantile(losses.astype(np.float64), [_TAIL, 1 - _TAIL])
    return (float(low), float(high)) if high > low else None


def clip(loss: np.ndarray, loss_range: LossRange | None) -> np.ndarray:
    return loss if loss_range is None else np.clip(loss, *loss_range)


def membership(coins: np.ndarray) -> np.ndarray:
    """Whether each run trained on each pool example, [runs, n, 2]."""
    return np.stack([coins == 0, coins == 1], axis=-1)
