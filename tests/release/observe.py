"""What a user can see of gencallbacks, as plain data. Each function writes in the working folder.

golden.json is what these functions saw in the release, commit 24d979a. To lock more, add a function and write the
file again from that commit, never from later code. In the root of this repository:

    PYTHONPATH=<a checkout of the release>:. python tests/release/observe.py
"""

import contextlib
import csv
import inspect
import io
import json
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import yaml
from safetensors.numpy import load_file
from torch.utils.data import DataLoader, TensorDataset

import gencallbacks
from gencallbacks import bounds, data, models
from tests.release.user_script import CONFIG, QUIET, blobs, command, seeded_net

GOLDEN = Path(__file__).with_name("golden.json")
PREFIX = "generalization/"
SWEEP = """
model: {class_path: gencallbacks.models.Threshold}
data: {class_path: gencallbacks.data.ThresholdData}
trainer: {max_epochs: 1, accelerator: cpu, enable_progress_bar: false, enable_model_summary: false}
generalization: {runs: 4, twins: 0, loss_range: [0, 1], engine: lightning}
sweep: {grid: {data.a: [0.5]}}
"""


def exports():
    return {module.__name__: sorted(module.__all__) for module in (gencallbacks, bounds, data, models)}


def signatures():
    """[name, kind, default] of each argument of what is exported, and of its own public methods."""
    found = {name: thing for name, thing in _exported().items() if callable(thing)}
    for name, instance in _instances().items():
        members = {member: getattr(instance, member) for member in _own_names(instance)}
        found.update({f"{name}.{member}": value for member, value in members.items() if inspect.ismethod(value)})
    return {
        name: [
            [each.name, each.kind.name, "required" if each.default is each.empty else repr(each.default)]
            for each in inspect.signature(thing).parameters.values()
        ]
        for name, thing in found.items()
    }


def members():
    instances = _instances()
    weights = {
        f"{name} weights": list(each.state_dict()) for name, each in instances.items() if name.startswith("models.")
    }
    return {**{name: _own_names(instance) for name, instance in instances.items()}, **weights}


def flags():
    """The flags in each command's help. Those of `run` that belong to Lightning's Trainer are left out."""
    found = {}
    for name in ("", "demo", "toy", "run", "report", "compare"):
        listed = re.findall(r"(?<![\w-])--\w+(?:[.-]\w+)*", _printed(*name.split(), "--help"))
        ours = (flag for flag in listed if not flag.startswith(("--trainer", "--key")) and not flag.endswith(".help"))
        found[f"gencallbacks {name}".strip()] = sorted(set(ours))
    return found


def config():
    """Each key of a config with its default. Of the Trainer's, only those whose default is ours."""
    sections = yaml.safe_load(CONFIG)
    Path("bare.yaml").write_text(
        yaml.safe_dump({key: {"class_path": sections[key]["class_path"]} for key in ("model", "data")})
    )
    printed = yaml.safe_load(_printed("run", "bare.yaml", "--print_config"))
    printed["trainer"] = {key: printed["trainer"][key] for key in ("logger", "enable_checkpointing")}
    found = (f"{key}={json.dumps(value)}" for key, value in _walk(printed) if not isinstance(value, dict))
    return {"defaults": list(found)}


def toy():
    printed = json.loads(_printed("toy", "--json"))
    return {"keys": list(printed), "defaults": [f"{key}={printed[key]}" for key in ("n", "a")]}


def sweep():
    Path("sweep.yaml").write_text(SWEEP)
    _printed("run", "sweep.yaml")
    return {file.name: _columns(file) for file in sorted(Path("sweep").glob("*.csv"))}


def outputs(seed=0):
    """The keys that one fit with all three callbacks leaves in its files and in its CSV log."""
    logger = pl.loggers.CSVLogger("logs")
    report = _measured(logger, seed).report
    content = json.loads(Path("out/report.json").read_text())
    # The parts of a fingerprint belong to its version.
    content["fingerprint"] = None
    return {
        "files": sorted(file.name for file in Path("out").iterdir() if not file.name.startswith(".")),
        "report.json": list(dict.fromkeys(key for key, _ in _walk(content))),
        "Report": sorted(set(_attributes(report))),
        "examples.csv": _columns(Path("out/examples.csv")),
        "CSVLogger": sorted(key for key in _columns(Path(logger.log_dir, "metrics.csv")) if key.startswith(PREFIX)),
    }


def wandb_run(seed=0):
    """The keys of an offline W&B run, and the columns of its tables."""
    import wandb

    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(name, str(Path("home").absolute()))
        logger = pl.loggers.WandbLogger(save_dir=Path.cwd(), offline=True, project="test")
        try:
            _measured(logger, seed)
            summary = list(logger.experiment.summary.keys())
        finally:
            wandb.finish()
            wandb.teardown()
        (file,) = Path("wandb").glob("offline-run-*/*.wandb")
        reader = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
        records = map(json.loads, subprocess.run(reader, capture_output=True, check=True).stdout.splitlines())
    history = {key for record in records if "history" in record for key in record["history"]["item"]}
    tables = {
        f"table {re.sub(r'_[0-9]+_[0-9a-f]+[.].*', '', table.name)}": json.loads(table.read_text())["columns"]
        for table in sorted(file.parent.glob(f"files/media/table/{PREFIX}*.json"))
    }
    return {
        "history": sorted({re.sub(r"\.\D.*", "", key) for key in history if key.startswith(PREFIX)}),
        "summary": sorted(key for key in summary if key.startswith(PREFIX)),
        **tables,
    }


def subsets():
    """The training set of each run, twin and repeat. With more twins than runs, a run has several."""
    plans = {"defaults": {}, "twins and repeats": {"runs": 5, "seed": 3, "n": 9, "twins": 7, "repeats": 2}}
    studies = {name: gencallbacks.Study("out", blobs(25), **options) for name, options in plans.items()}
    return {name: [list(study.subset(i).indices) for i in range(len(study))] for name, study in studies.items()}


def launched():
    """The seed that each recorder gives to the user's own fit, and the pool and coins that it stores."""
    study, seeds = gencallbacks.Study("out", blobs(), 4, 3, twins=2, repeats=1, checkpoints=0, strict=True), []
    note = pl.callbacks.LambdaCallback(on_train_epoch_start=lambda *_: seeds.append(torch.initial_seed()))
    for i in range(len(study)):
        trainer = pl.Trainer(max_epochs=1, callbacks=[study.recorder(i), note], **QUIET)
        trainer.fit(seeded_net(), DataLoader(study.subset(i), 12))
    stored = _stored_runs()
    coins = {name: arrays["coins"].tolist() for name, arrays in stored.items()}
    return {"seeds": seeds, "pool": stored["reference"]["pool"].tolist(), **coins}


def learner_seeds():
    """The seed that `fit` gets in each run. The model is that seed, and so is each of its losses."""
    gencallbacks.measure_learner(
        lambda X, seed: seed, np.arange(12.0), loss=lambda model, X: model + X, runs=4, seed=3, out="out"
    )
    return {name: [int(arrays["loss"].min())] for name, arrays in _stored_runs().items()}


def _measured(logger, seed):
    """A model that learns random labels by heart, so that few figures are noise and left out of the logs."""
    torch.manual_seed(0)
    train, heldout = (DataLoader(TensorDataset(torch.randn(n, 64), torch.randint(4, (n,))), n) for n in (96, 16))
    study = gencallbacks.GeneralizationCallback(
        4,
        twins=2,
        repeats=2,
        seed=seed,
        checkpoints=2,
        out="out",
        eta=0.9,
        vc_dimension=5,
        test_loader=heldout,
        strict=True,
        engine="lightning",
    )
    callbacks = [study, gencallbacks.GapMonitor(4, test_loader=heldout), gencallbacks.WeightTracker()]
    trainer = pl.Trainer(max_epochs=8, callbacks=callbacks, **{**QUIET, "logger": logger})
    model = models.MLP(64, [32], 4, lr=0.03)
    trainer.fit(model, train)
    return study


def _exported():
    homes = {"": gencallbacks, "bounds.": bounds, "data.": data, "models.": models}
    return {prefix + name: getattr(home, name) for prefix, home in homes.items() for name in home.__all__}


def _instances():
    """One of each class of the release. Later classes may need arguments."""
    exported = _exported()
    names = ["GapMonitor", "GeneralizationCallback", "WeightTracker", "data.Images", "data.ThresholdData"]
    names += ["models.BatchNormCNN", "models.CNN", "models.MLP", "models.Threshold"]
    return {"Study": gencallbacks.Study("out", blobs()), **{name: exported[name]() for name in names}}


def _own_names(instance):
    """Public names, without those that come from Lightning: which hooks a class uses is its own affair."""
    bases = (base for base in (pl.Callback, pl.LightningModule, pl.LightningDataModule) if isinstance(instance, base))
    inherited = {name for base in bases for name in dir(base())}
    return [name for name in dir(instance) if not name.startswith("_") and name not in inherited]


def _attributes(thing, path="report"):
    if isinstance(thing, list | dict):
        for part in thing.values() if isinstance(thing, dict) else thing:
            yield from _attributes(part, f"{path}[]")
    elif type(thing).__module__.startswith("gencallbacks"):
        for name in _own_names(thing):
            yield f"{path}.{name}"
            yield from _attributes(getattr(thing, name), f"{path}.{name}")


def _walk(content, path=""):
    """(dotted key, value) at every depth of some JSON."""
    if isinstance(content, list):
        for part in content:
            yield from _walk(part, f"{path}[]")
    elif isinstance(content, dict):
        for key, value in content.items():
            yield (inner := f"{path}.{key}".lstrip(".")), value
            yield from _walk(value, inner)


def _printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        assert command(*arguments) == 0
    return stream.getvalue()


def _columns(file):
    return next(csv.reader(file.read_text(encoding="utf-8-sig").splitlines()))


def _stored_runs():
    return {file.stem: load_file(file) for file in sorted(Path("out/runs").glob("*.safetensors"))}


def _in_a_new_folder(look, *arguments):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return look(*arguments)


def _write_golden():
    # It keeps W&B offline.
    runpy.run_path(str(GOLDEN.parents[1] / "conftest.py"))
    looks = (exports, signatures, members, flags, config, toy, sweep, subsets, launched, learner_seeds)
    golden = {look.__name__: _in_a_new_folder(look) for look in looks}
    for look in (outputs, wandb_run):
        # A figure that is noise has no value, so keys that come and go with the seed are not locked.
        first, *others = (_in_a_new_folder(look, seed) for seed in range(3))
        golden[look.__name__] = {
            name: [key for key in keys if all(key in other[name] for other in others)] for name, keys in first.items()
        }
    text = json.dumps(golden, indent=1)
    GOLDEN.write_text(
        re.sub(r"\[\n {4}[^][]*?\]|\[[\d,\s]+\]", lambda row: json.dumps(json.loads(row[0])), text) + "\n"
    )


if __name__ == "__main__":
    _write_golden()
