"""Trains copies without a study around them: nothing is scored, stored or analysed."""

import lightning.pytorch as L

from gencallbacks._plan import Design, Job
from gencallbacks._train.copies import Copies, try_a_copy
from gencallbacks._train.learner import Learner
from gencallbacks._train.training_data import read_training_loader, training_data
from gencallbacks._train.weights import state_of
from tests.support.training import fit, seeded

RUN = Job("run", 1)


class _Capture(L.Callback):
    def __init__(self, validate):
        self.validate = validate

    def setup(self, trainer, module, stage):
        self.learner = Learner(trainer, module, None, (), validate=self.validate)

    def on_fit_start(self, trainer, module):
        self.learner.start = state_of(module)


def copies_of(module=None, train=None, val=None, *, others=(), match="epochs", validate=None, **options):
    """Fit the module, and give its `Copies` after their trial."""
    module, capture = seeded() if module is None else module, _Capture(validate)
    spec = read_training_loader(fit(module, [*others, capture], train, val, **options), None, None)
    plan = Design(runs=4, n=None, twins=1, repeats=0, seed=0).plan(len(spec.indices))
    copies = Copies(
        learner=capture.learner, plan=plan, data=training_data(spec, None, module, plan.n, match == "steps")
    )
    try_a_copy(copies)
    return copies


def two_fits(*args, **options):
    """The first two runs, trained."""
    copies = copies_of(*args, **options)
    return [copies.fit(job) for job in (RUN, Job("run", 2))]
