"""Studies that are written straight into a store, for tests of the analysis."""

from pathlib import Path

import numpy as np

from gencallbacks._plan import Job, Plan
from gencallbacks._store.arrays import under
from gencallbacks._store.records import Manifest, Pool, Record, Request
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


def simulated(out, loss_of, *, n=200, runs=8, seed=0, classification=True, loss_range=None, extra=None, columns=None):
    """`loss_of(trained, rng)` gives a run's losses [n, 2], and `extra(trained, rng)` further arrays.

    Its layers are those that have "weights/<layer>" among them. `columns` are the pool's.
    """
    plan, store, rng = Plan(2 * n, n, runs, 0, 0, seed), Store(out), np.random.default_rng(seed)
    store.create(Manifest(fingerprint={"plan": str(seed)}, size=2 * n, n=n, twins=0, repeats=0, seed=seed), {})
    name = "0-1 error" if classification else "loss"
    store.write_request(Request(runs=runs, loss=name, classification=classification, loss_range=loss_range))
    store.write(Pool(signature=plan.signature(), columns=columns or {}))
    for job in (Job("run", run) for run in range(1, runs + 1)):
        coins = plan.coins(job)
        trained = np.stack([coins == 0, coins == 1], axis=1)
        loss = np.asarray(loss_of(trained, rng), dtype=np.float32)
        final = {"score": 0.5 - loss, "loss": loss, **(extra(trained, rng) if extra else {})}
        store.write(Record(job=job, coins=coins, layers=list(under(final, "weights/")), final=final))
    return store


def witnessed(*strengths):
    """For `simulated`'s `extra`: a layer for each strength, by which training on an example moves its first witness."""

    def extra(trained, rng):
        arrays = {}
        for layer, strength in enumerate(strengths):
            arrays[f"weights/L{layer}"] = rng.normal(size=3)
            arrays[f"witnesses/L{layer}"] = rng.normal(size=(3, *trained.shape))
            arrays[f"witnesses/L{layer}"][0] += strength * trained
        return arrays

    return extra
