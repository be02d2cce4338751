"""The budget of the witnesses. It counts passes through the network and not seconds, so a fit always gets the same."""

from torch.utils.flop_counter import FlopCounterMode

from gencallbacks._errors import log
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.heldout import audited_beside
from gencallbacks._record.scorers import Scorer
from gencallbacks._store.records import Manifest

# In forward passes: a training step, and the witnesses of one example.
_STEP, WITNESSES = 3, 6
# What the witnesses may cost: as a share of one run's training, and without a study as one of the user's own.
_SHARE_OF_A_RUN, _SHARE_OF_THE_FIT = 0.5, 0.02
# However short the training is. Fewer would show next to nothing.
FEWEST_PAIRS, FEWEST_OWN_PAIRS = 250, 500
# About a second on one core, which is not worth saving.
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


def witnessed_examples(manifest: Manifest, pairs: int, outside: int) -> int:
    """The examples that get one run's witnesses, at all of its checkpoints, if the user has so many held-out ones."""
    points = len(manifest.checkpoints) + bool(manifest.checkpoints and manifest.curve_pairs < manifest.n)
    return 2 * pairs + min(outside, audited_beside(pairs)) + 2 * points * min(pairs, manifest.curve_pairs)


def pairs_in_budget(manifest: Manifest, trained: float, operations: float) -> int | None:
    """How many pairs can get witnesses, or None if all of `probe_pairs` can.

    Args:
        trained: The examples in all steps of one run.
        operations: See `operations_per_example`.
    """
    allowed = _examples_within(_SHARE_OF_A_RUN, trained, operations)
    # The audit's examples do not count, so that the pairs do not depend on the user's held-out data.
    if manifest.probe_pairs <= FEWEST_PAIRS or witnessed_examples(manifest, manifest.probe_pairs, 0) <= allowed:
        return None
    counts = range(FEWEST_PAIRS, manifest.probe_pairs, 50)
    return max((pairs for pairs in counts if witnessed_examples(manifest, pairs, 0) <= allowed), default=FEWEST_PAIRS)


def own_examples_in_budget(trained: float, operations: float) -> int:
    """How many examples can get the witnesses of the user's model, whose fit had so many in all of its steps."""
    return max(int(_examples_within(_SHARE_OF_THE_FIT, trained, operations)), 2 * FEWEST_OWN_PAIRS)


def _examples_within(share: float, trained: float, operations: float) -> float:
    return max(share * _STEP * trained, _FREE_OPERATIONS / operations) / WITNESSES


def budget_note(manifest: Manifest) -> str:
    return (
        f"The information is measured on {manifest.budget_pairs} of the {manifest.n} pairs, which keeps measuring from "
        "outweighing the training and makes its intervals wider. A `probe_pairs` of your own lifts that limit."
    )
