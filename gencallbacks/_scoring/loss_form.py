"""What a loss computes, by which `compare` knows whether two studies' losses mean the same."""

from collections import Counter

import torch
from torch.autograd.graph import Node

from gencallbacks._compat.private import constants_of
from gencallbacks._examples.examples import Examples
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._state.memory import failure_ignored

# These only move values around.
_ARRANGING = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Expand", "Stack", "Cat", "Clone"),
    *("TBackward", "Transpose", "Permute", "ToCopy", "Alias", "Split", "Unbind"),
)


def loss_form(evaluator: EvalModule, scorer: Scorer, examples: Examples) -> str:
    """The operations between the last weights and an example's loss, as autograd has recorded them.

    It is empty for a classifier, whose loss is always the 0-1 error, and if there is no gradient.
    """
    if scorer.classification:
        return ""
    with failure_ignored(), torch.enable_grad():
        waiting, seen = [scorer.read(evaluator, scorer.alone(examples.sample, 0)).loss.grad_fn], set()
        found: Counter[str] = Counter()
        while waiting:
            node = waiting.pop()
            if node is None or node in seen or _is_weight(node) or any(map(_is_weight, _inputs(node))):
                continue
            seen.add(node)
            if not node.name().startswith(_ARRANGING):
                found[f"{node.name().partition('Backward')[0]}{constants_of(node) or ''}"] += 1
            waiting += _inputs(node)
        return " ".join(sorted(found.elements()))
    return ""


def _inputs(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each is not None]


def _is_weight(node: Node) -> bool:
    """Whether a node is a weight, perhaps transposed or reshaped."""
    return hasattr(node, "variable") or (node.name().startswith(_ARRANGING) and all(map(_is_weight, _inputs(node))))
