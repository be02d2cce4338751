"""What the store holds. docs/store.md describes the format; a new field needs a default."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What makes a study this study. Written once."""

    fingerprint: dict[str, str]
    # The first release did not write it.
    fingerprint_version: int = 1
    size: int
    n: int
    twins: int
    repeats: int
    seed: int
    stop_after: int | None = None
    # Probes use the first pairs, which are a random sample. So do all measurements at the `checkpoints`, in epochs.
    probe_pairs: int = 4000
    curve_pairs: int = 400
    checkpoints: list[int] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the latest caller asked for. It changes the report, never a run."""

    runs: int
    loss: str
    classification: bool
    loss_range: list[float] | None = None
    eta: float | list[float] | None = None
    vc_dimension: int | None = None
    replay: bool | None = None
    engine: str = ""
    engine_note: str = ""
    settings: dict[str, bool | int | float | str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Record:
    """One finished training. The pool's examples are laid out as [n, 2]: pair, member.

    Every record has `coins` and `diverged`. Twins and repeats add only `weights`. The reference adds the scores,
    the description of the layers and its `state`. A run that waits for the reference keeps its `state` too.
    """

    kind: str
    run: int
    number: int
    coins: np.ndarray
    diverged: bool = False
    # The digest of the reference that this record was probed against.
    reference: str = ""

    score: np.ndarray | None = None
    loss: np.ndarray | None = None
    predicted: np.ndarray | None = None
    # Per layer: its flat parameters, or their sketch.
    weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    # [snapshots, 3] per layer (per parameter while waiting): norm, distance from the start, step.
    trajectory: dict[str, np.ndarray] = field(default_factory=dict)
    epochs: list[int] = field(default_factory=list)
    # [layers, probed pairs, 2]: the reference's scores with one layer from this run, and [layers]: its mean loss.
    probes: np.ndarray | None = None
    swapped_loss: np.ndarray | None = None
    # [layers, pairs, 2]: gradient of the score at the reference, times the weights; and that gradient's norm.
    witness: np.ndarray | None = None
    gradient_norm: np.ndarray | None = None
    # [layers + 1, examples]: Ross's terms of J_0 .. J_H. A row of NaN is a place where the network cannot be cut.
    chain: np.ndarray | None = None
    # [1]: the sum of log10 of the spectral norms. Only the first runs have it.
    spectral: np.ndarray | None = None
    # "<epoch>/<field>" and "<epoch>/weights/<layer>": the same fields at a checkpoint, on the curve's pairs.
    earlier: Mapping[str, np.ndarray] = field(default_factory=dict)
    # "<epoch>/<tensor>": the weights at the checkpoints, until they are probed.
    snapshots: dict[str, np.ndarray] = field(default_factory=dict)

    # Per layer: the names of its parameters and of its buffers, and the modules that it starts and ends with.
    layers: list[dict] = field(default_factory=list)
    pool: np.ndarray | None = None
    pool_digest: str = ""
    # The pool's indices in what the user's Subsets wrap.
    source: np.ndarray | None = None
    labels: np.ndarray | None = None
    classes: list[str] = field(default_factory=list)
    parameters: int = 0
    cells: np.ndarray | None = None
    chain_note: str = ""
    notes: list[str] = field(default_factory=list)
    state: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    """The losses of the user's own model, one per example, or the reason that there are none."""

    n: int
    against: str | None = None
    train_loss: np.ndarray | None = None
    heldout_loss: np.ndarray | None = None
    note: str = ""


@dataclass(frozen=True)
class Weights:
    """The initial weights that the runs of a `Study` share, and the number and settings of the run that gave them."""

    state: dict[str, np.ndarray] = field(default_factory=dict)
    number: int = 0
    settings: list[list] = field(default_factory=list)


@dataclass(frozen=True)
class Pictures:
    """Small copies [height, width, channels] of the inputs that a report shows, by their row in the flat pool."""

    images: dict[str, np.ndarray] = field(default_factory=dict)
