"""The plan's draws never change: a stored study's pool and coins are drawn again from its seed when it is opened.

released/draws.json is what commit 24d979a drew. Never write it again. Its first job was the
reference, which no study has any more.
"""

import json
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch.callbacks import LambdaCallback
from safetensors.numpy import load_file
from torch.utils.data import DataLoader

from gencallbacks import Study, measure_learner
from gencallbacks._store.store import Store
from tests.support.training import blobs, fit, seeded

DRAWS = json.loads((Path(__file__).parent / "released/draws.json").read_text())


def stored_runs():
    return {file.stem: load_file(file) for file in Path("out/runs").glob("*.safetensors")}


def test_each_run_twin_and_repeat_has_the_training_set_that_it_had():
    plans = {"defaults": {}, "twins and repeats": {"runs": 5, "seed": 3, "n": 9, "twins": 7, "repeats": 2}}
    for name, options in plans.items():
        study = Study("out", blobs(25), **options)
        assert [list(study.subset(i).indices) for i in range(len(study))] == DRAWS["subsets"][name][1:]


def test_a_launched_run_gets_the_seed_and_stores_the_pool_and_coins_that_it_did():
    study, seeds = Study("out", blobs(24), 4, 3, twins=2, repeats=1, checkpoints=0, strict=True), []
    note = LambdaCallback(on_train_epoch_start=lambda *_: seeds.append(torch.initial_seed()))
    for i in range(len(study)):
        fit(seeded(), [study.recorder(i), note], DataLoader(study.subset(i), 12), max_epochs=1)
    stored = stored_runs()
    coins = {name: arrays["coins"].tolist() for name, arrays in stored.items()}
    pool, then = Store("out").read_pool(), DRAWS["launched"]
    # The reference's coins live on as the signature, by which a stored study's seed is checked.
    found = {"seeds": seeds, "pool": pool.columns["pool"].tolist(), "reference": pool.signature.tolist(), **coins}
    assert found == {**then, "seeds": then["seeds"][1:]}


def test_a_plain_learner_gets_the_seeds_that_it_did():
    # The model is the seed that `fit` got, and so is its least loss.
    measure_learner(lambda X, seed: seed, np.arange(12.0), loss=lambda model, X: model + X, runs=4, seed=3, out="out")
    seeds = {name: [int(arrays["loss"].min())] for name, arrays in stored_runs().items()}
    assert seeds == {name: seed for name, seed in DRAWS["learner_seeds"].items() if name != "reference"}
