"""The held-out examples on which every run is scored too, for the outside check and the audit."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from gencallbacks._errors import describe, log
from gencallbacks._examples.comparable import other_randomness
from gencallbacks._examples.examples import Examples
from gencallbacks._examples.from_loader import overlap
from gencallbacks._examples.heldout import NO_HELDOUT, TRAINED_ON, Heldout, HeldoutSource, some_of
from gencallbacks._plan import AUDITED_EXAMPLES, OUTSIDE_EXAMPLES
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._state.memory import raise_if_out_of_memory
from gencallbacks._store.pool_arrays import outside_arrays

_FEWEST_AUDITED = 1000


class OutsideExamples:
    """Some of the held-out examples, on which every run is scored too.

    They are read at their first use, since that runs the user's code and so must happen in isolation.
    """

    def __init__(self, source: HeldoutSource) -> None:
        self.source = source

    def compare_with(self, train: Examples) -> None:
        """Give the examples up unless they are new, and prepared as these are."""
        examples = self._found[0]
        if examples is None:
            return
        reason = TRAINED_ON if overlap(train, examples) else other_randomness(train, examples, train.is_random())
        if reason:
            vars(self)["_found"] = None, reason

    @cached_property
    def _found(self) -> tuple[Examples | None, str]:
        """The examples and their digest, or None and the reason."""
        try:
            heldout = Heldout(self.source, OUTSIDE_EXAMPLES)
            if heldout.examples is not None:
                return heldout.examples, heldout.examples.digest()
        except Exception as error:
            raise_if_out_of_memory(error)
            log.warning("The held-out data cannot be read.", exc_info=True)
            return None, f"your held-out data cannot be read ({describe(error)})."
        return None, NO_HELDOUT if heldout.loader is None else f"your {heldout.against} data cannot be indexed."

    @cached_property
    def _most_audited(self) -> Examples | None:
        return None if self._found[0] is None else Heldout(self.source, AUDITED_EXAMPLES).examples

    def audited(self, pairs: int) -> Examples | None:
        """Those against which the audit sets the first so many pairs of the pool. None if there are none."""
        if self._most_audited is None:
            return None
        return replace(some_of(self._most_audited, audited_beside(pairs)), shuffled=True)

    def describe(self) -> tuple[str, str]:
        """The examples' digest and the reason that there are none. One of the two is empty."""
        examples, text = self._found
        return ("", text) if examples is None else (text, "")

    def __len__(self) -> int:
        return len(self._found[0] or ())

    def forget_batches(self) -> None:
        examples = self._found[0]
        if examples is not None:
            examples.forget_batches()

    def losses(self, evaluator: EvalModule, scorer: Scorer) -> dict[str, np.ndarray]:
        """The model's `outside_arrays`. Nothing if there are no examples, or they cannot be scored."""
        examples, digest = self._found
        if examples is None:
            return {}
        try:
            return outside_arrays(scorer.score(evaluator, examples, scorer.with_predictions(len(examples))), digest)
        except Exception as error:
            raise_if_out_of_memory(error)
            log.debug("The held-out data cannot be scored.", exc_info=True)
            return {}


def audited_beside(pairs: int) -> int:
    """The most held-out examples that get witnesses beside so many pairs of a pool."""
    return min(max(2 * pairs, _FEWEST_AUDITED), AUDITED_EXAMPLES)
