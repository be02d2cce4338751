"""Trains copies without a study around them: nothing is scored, stored or analysed."""

import lightning.pytorch as L

from gencallbacks._plan import Job
from gencallbacks._state.weights import state_of
from gencallbacks._study.options import Options
from gencallbacks._study.preflight import capture_fit, read_data
from gencallbacks._train.copies import try_a_copy
from gencallbacks._train.hooks import callbacks_for_copies
from gencallbacks._train.learner import Learner
from gencallbacks._workers.isolation import Isolation, Snapshot
from tests.support.training import fit, seeded

RUNS = (Job("run", 1), Job("run", 2))


class _Capture(L.Callback):
    def __init__(self, options):
        self.options, self.data = options, Snapshot()

    def setup(self, trainer, module, stage):
        copied = callbacks_for_copies(trainer, module, ())
        self.learner = Learner(trainer, module, None, copied, self.data, validate=self.options.validate)

    def on_fit_start(self, trainer, module):
        self.learner.start = state_of(module)

    def on_train_start(self, trainer, module):
        self.planned = capture_fit(self.options, self.learner, self.data)


def in_copies(
    look, module=None, train=None, val=None, *, others=(), match="epochs", validate=None, jobs=RUNS, **options
):
    """Fit the module, and give what `look(trainer, module)` sees in each job's trained copy."""
    capture = _Capture(Options(runs=4, n=None, twins=1, repeats=0, seed=0, match=match, validate=validate))
    fit(seeded() if module is None else module, [*others, capture], train, val, **options)
    with Isolation(capture.data, capture.learner.device) as local:
        planned = capture.planned
        return local.call(_looks, look, jobs, capture.options, planned.learner, planned.source, planned.heldout)


def _looks(look, jobs, *planned):
    copies = read_data(*planned)[0]
    try_a_copy(copies)
    return [look(trained.trainer, trained.module) for trained in map(copies.fit, jobs)]
