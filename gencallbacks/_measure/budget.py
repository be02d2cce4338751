"""The budget of the witnesses. It counts passes through the network and not seconds, so a fit always gets the same."""

from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from gencallbacks._errors import log
from gencallbacks._examples.examples import Examples
from gencallbacks._measure.outside import audited_beside
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._store.records import Manifest

# In forward passes: a training step, and the witnesses of one example.
_STEP, WITNESSES = 3, 5
# What the witnesses may cost: as a share of one run's training, and without a study as one of the user's own.
_SHARE_OF_A_RUN, _SHARE_OF_THE_FIT = 0.1, 0.02
# However short the training is. Fewer would show next to nothing.
FEWEST_PAIRS, FEWEST_OWN_PAIRS = 250, 500
# About a second on one core, and on a GPU, which is not worth saving.
_FREE_OPERATIONS, _FREE_ON_A_GPU = 3e10, 1e12


class Budget(NamedTuple):
    """What a study can afford: see `Manifest.budget_pairs` and `Manifest.lean`."""

    pairs: int | None = None
    lean: bool = False


def operations_per_example(evaluator: EvalModule, scorer: Scorer, examples: Examples) -> float:
    """The arithmetic in one example's forward pass, padded as in a training's batch.

    Where torch cannot count it, each weight counts as used once.
    """
    batch, counter = scorer.alone(examples, 0), FlopCounterMode(display=False)
    if batch.size > 1 and not examples.is_stacked:
        batch = examples.batch(range(max(examples.step_size, 2)))
    try:
        with counter:
            scorer.scores_of(evaluator, batch)
    except Exception:
        log.debug("The operations in a forward pass cannot be counted.", exc_info=True)
    return max(
        counter.get_total_flops() / max(batch.size, 2),
        2 * sum(weight.numel() for weight in evaluator.module.parameters()),
        1,
    )


def witnessed_examples(manifest: Manifest, outside: int) -> int:
    """The examples that get one run's witnesses, at all of its checkpoints, if the user has so many held-out ones."""
    pairs = manifest.witnessed_pairs
    return 2 * pairs + min(outside, audited_beside(pairs)) + 2 * witnessed_checkpoints(manifest) * manifest.curve_pairs


def witnessed_checkpoints(manifest: Manifest) -> int:
    """How often a run gets witnesses on the curve's pairs. Its end counts too, unless those are all of the pairs."""
    if manifest.lean or not manifest.checkpoints:
        return 0
    return len(manifest.checkpoints) + (manifest.curve_pairs < manifest.n)


def budget_of(manifest: Manifest, trained: float, operations: float, device: torch.device) -> Budget:
    """What the runs can afford. The checkpoints' witnesses are given up first, and then pairs.

    Args:
        manifest: Of the study without a budget.
        trained: The examples in all steps of one run.
        operations: See `operations_per_example`.
    """
    allowed = _examples_within(_SHARE_OF_A_RUN, trained, operations, device)
    # The audit's examples do not count, so that the pairs do not depend on the user's held-out data.
    if witnessed_examples(manifest, 0) <= allowed:
        return Budget()
    pairs = max(int(allowed / 2) // 50 * 50, FEWEST_PAIRS)
    return Budget(pairs if pairs < manifest.probe_pairs else None, lean=True)


def own_examples_in_budget(trained: float, operations: float, device: torch.device) -> int:
    """How many examples can get the witnesses of the user's model, whose fit had so many in all of its steps."""
    return max(int(_examples_within(_SHARE_OF_THE_FIT, trained, operations, device)), 2 * FEWEST_OWN_PAIRS)


def _examples_within(share: float, trained: float, operations: float, device: torch.device) -> float:
    free = _FREE_OPERATIONS if device.type == "cpu" else _FREE_ON_A_GPU
    return max(share * _STEP * trained, free / operations) / WITNESSES


def budget_note(manifest: Manifest) -> str:
    return (
        f"The information is measured on {manifest.budget_pairs} of the {manifest.n} pairs, which keeps measuring from "
        "outweighing the training and makes its intervals wider. A `probe_pairs` of your own lifts that limit."
    )
