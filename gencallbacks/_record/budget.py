"""The budget of the probes. It counts passes through the network and not seconds, so a study always gets the same."""

from torch.utils.flop_counter import FlopCounterMode

from gencallbacks._errors import log
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.scorers import Scorer
from gencallbacks._store.records import Manifest

FEWEST_PAIRS = 250
# Of the cost of a run's training.
_SHARE = 0.5
# A training step costs as much as three forward passes.
_PASSES_PER_STEP = 3
# A fraction of a second on one core, which is not worth saving however short the training is.
_FREE_OPERATIONS = 3e10


def operations_per_example(host: EvalModule, scorer: Scorer, examples: Examples) -> float:
    """The arithmetic in one forward pass. Where torch cannot count it, each weight counts as used once."""
    batch, counter = scorer.alone(examples, 0), FlopCounterMode(display=False)
    try:
        with counter:
            scorer.scores_of(host, batch)
    except Exception:
        log.debug("The operations in a forward pass cannot be counted.", exc_info=True)
    return max(counter.get_total_flops() / 2, 2 * sum(weight.numel() for weight in host.module.parameters()), 1)


def probe_passes(manifest: Manifest, layers: int, pairs: int) -> float:
    """The forward passes of one run's probes and stitches on so many pairs. Each skips half of the layers."""
    return (layers + 1) * (2 * pairs + len(manifest.checkpoints) * min(pairs, manifest.curve_pairs))


def pairs_in_budget(manifest: Manifest, layers: int, trained: float, operations: float) -> int | None:
    """How many pairs can be probed, or None if all of `probe_pairs` can.

    Args:
        trained: The examples in all steps of one run.
        operations: See `operations_per_example`.
    """
    allowed = max(_SHARE * _PASSES_PER_STEP * trained, _FREE_OPERATIONS / operations)
    if manifest.probe_pairs <= FEWEST_PAIRS or probe_passes(manifest, layers, manifest.probe_pairs) <= allowed:
        return None
    counts = range(FEWEST_PAIRS, manifest.probe_pairs, 50)
    return max((pairs for pairs in counts if probe_passes(manifest, layers, pairs) <= allowed), default=FEWEST_PAIRS)


def budget_note(manifest: Manifest) -> str:
    return (
        f"Layers are probed on {manifest.budget_pairs} of the {manifest.n} pairs, which keeps measuring from "
        "outweighing the training and makes the layers' intervals wider. A `probe_pairs` of your own lifts that limit."
    )
