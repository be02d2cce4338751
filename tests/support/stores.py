"""Studies that are written straight into a store, for tests of the analysis."""

from functools import partial
from pathlib import Path

import numpy as np

from gencallbacks._plan import REFERENCE, Job, Plan
from gencallbacks._store.records import Manifest, Record, Reference, Request
from gencallbacks._store.store import Store

FORMAT_1 = Path(__file__).parents[1] / "store/format-1"
# Every study that a release stored, by name. Tests that write work on a copy.
RELEASED = {
    "format-1": FORMAT_1,
    **{
        f"{file.parents[1].name}/{file.parent.name}": file.parent
        for file in sorted(FORMAT_1.parent.glob("released/*/*/request.json"))
    },
}


def errors(rate):
    """For `simulated`: no error on training examples, and this rate on held-out ones."""
    return lambda trained, rng: ~trained & (rng.random(trained.shape) < rate)


def simulated(out, loss_of, *, n=200, runs=8, seed=0, classification=True, loss_range=None, extra=None):
    """`loss_of(trained, rng)` gives a run's losses [n, 2]; `extra(trained, rng)` gives further fields."""
    plan, store, rng = Plan(2 * n, n, runs, 0, 0, seed), Store(out), np.random.default_rng(seed)
    store.create(Manifest(fingerprint={"plan": str(seed)}, size=2 * n, n=n, twins=0, repeats=0, seed=seed), {})
    name = "0-1 error" if classification else "loss"
    store.write_request(Request(runs=runs, loss=name, classification=classification, loss_range=loss_range))
    digest = Reference(job=REFERENCE, coins=plan.coins(REFERENCE)).digest
    for job in [REFERENCE, *(Job("run", run) for run in range(1, runs + 1))]:
        coins = plan.coins(job)
        trained = np.stack([coins == 0, coins == 1], axis=1)
        loss = np.asarray(loss_of(trained, rng), dtype=np.float32)
        fields = {"score": 0.5 - loss, "loss": loss, **(extra(trained, rng) if extra else {})}
        kind = partial(Reference, layers=fields.get("layers", [])) if job == REFERENCE else Record
        fields.pop("layers", None)
        store.write(kind(job=job, coins=coins, reference=digest, final=fields))
    return store
