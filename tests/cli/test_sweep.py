import csv
import importlib
import sys
from pathlib import Path
from pydoc import locate

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from scipy.stats import kendalltau

from gencallbacks import GeneralizationCallback, load_report
from gencallbacks._cli import run as command
from gencallbacks._cli.main import main
from gencallbacks._cli.sweep import Sweep
from gencallbacks._examples import from_loader
from gencallbacks._plan import Plan
from tests.support.pretrained import skip_without_weights
from tests.support.reports import QUICK_TOY
from tests.support.training import ROOT, blobs, files_of

TOY = ["run", str(ROOT / "configs/toy.yaml"), "--generalization.runs=4", "--generalization.twins=0"]
TOY += QUICK_TOY
SHIPPED = sorted((ROOT / "configs").rglob("*.yaml"))


def rows(name):
    return list(csv.DictReader(Path(f"sweep/{name}.csv").open()))


@pytest.mark.slow
def test_a_sweep_gives_means_spreads_and_rank_correlations_and_resumes(monkeypatch, capsys):
    arguments = [*TOY, "--sweep.grid={data.size: [8, 20, 80]}", "--sweep.pools=2"]
    main(arguments)
    studies, points = rows("studies"), rows("points")
    for point in points:
        gaps = [
            load_report(f"sweep/studies/{s['study']}").gap.value
            for s in studies
            if s["data.size"] == point["data.size"]
        ]
        assert gaps[0] != gaps[1]
        assert [float(point["gap"]), float(point["gap_sd"])] == pytest.approx(
            [np.mean(gaps), np.std(gaps, ddof=1)], rel=0.01
        )
    found = {row["figure"]: row for row in rows("correlations")}
    tau = kendalltau(*([float(point[name]) for point in points] for name in ("weight_norm", "gap"))).statistic
    assert (float(found["weight_norm"]["tau"]), found["weight_norm"]["restates_gap"]) == (
        pytest.approx(tau, abs=1e-3),
        "no",
    )
    assert (found["heldout_loss"]["tau"], found["heldout_loss"]["restates_gap"], found["parameters"]["tau"]) == (
        "1.0",
        "yes",
        "",
    )
    assert {"n-bounds.png", "n-bounds.pdf", "figures.csv"} <= {file.name for file in Path("sweep/figures").iterdir()}
    assert "Kendall" in (printed := capsys.readouterr().out)
    ranking = rows("ranking")
    assert [row["data.size"] for row in ranking] == ["80", "20", "8"]
    losses = np.array([float(row["heldout_loss"]) for row in ranking])
    assert [float(row["behind"]) for row in ranking] == pytest.approx(losses - losses[0], abs=1e-4)
    assert "size=80" in printed.splitlines()[0]

    fitted, fit = [], command._fit
    monkeypatch.setattr(command, "_fit", lambda *given: fitted.append(fit(*given)))
    Path(f"sweep/studies/{studies[3]['study']}/config.yaml").unlink()
    main(arguments)
    assert (len(fitted), rows("studies")) == (1, studies)


SCRIPT = """
import lightning as L, torch
from torch.utils.data import DataLoader, TensorDataset
from tests.support.reporting import is_copy
from tests.support.training import Net

class Model(Net):
    def __init__(self):
        super().__init__()
    def on_train_epoch_start(self):
        self.net[0].bias.data *= {decay} * torch.load("factor.pt")
        print(file=open("epochs", "a")) if not is_copy(self.trainer) else None

class Data(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(*torch.load("train.pt")), 16)
    def test_dataloader(self):
        return DataLoader(TensorDataset(*torch.load("test.pt")), 16)
"""
CONFIG = """
model: {class_path: swept.Model}
data: {class_path: swept.Data}
trainer: {max_epochs: 1, accelerator: cpu, enable_progress_bar: false}
generalization: {runs: 4, twins: 0, checkpoints: 0}
sweep: {grid: {seed_everything: [0]}}
"""


@pytest.fixture
def sweep(monkeypatch, capsys):
    """Runs a sweep of one point on these data and code. Gives its row, the epochs trained so far, and what it said."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("config.yaml").write_text(CONFIG)

    def run(train=None, test=None, decay=0.5, in_a_file=1.0):
        torch.save(in_a_file, "factor.pt")
        torch.save((train or blobs()).tensors, "train.pt")
        torch.save((test or blobs(50, seed=1)).tensors, "test.pt")
        Path("swept.py").write_text(SCRIPT.format(decay=decay))
        importlib.invalidate_caches()
        try:
            main(["run", "config.yaml"])
        finally:
            sys.modules.pop("swept", None)
        return *rows("studies"), len(Path("epochs").read_text()), "".join(capsys.readouterr())

    return run


def changed_late():
    """The same examples, but for the last of the pool."""
    data = blobs()
    data.tensors[0][Plan(64, 32, 4, 0, 0, 0).pool()[-1, 0]] += 1
    return data


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"train": blobs(seed=2)}, "data"),
        ({"train": changed_late()}, "data"),
        ({"decay": 0.0}, "module"),
        ({"in_a_file": 0.0}, "course"),
    ],
    ids=["data", "beyond the sample", "code", "a setting in a file"],
)
def test_a_point_that_has_changed_starts_anew_and_the_earlier_study_is_kept(change, part, sweep, monkeypatch):
    monkeypatch.setattr(from_loader, "HASHED", 4)
    first, *_ = sweep()
    before = files_of(f"sweep/studies/{first['study']}")
    second, epochs, said = sweep(**change)
    assert (second["study"], epochs) == (f"{first['study']}-2", 2)
    assert second["distance"] != first["distance"]
    assert f"changed in its {part}" in " ".join(said.split())
    assert [sweep(**change)[:2], sweep()[:2]] == [(second, 2), (first, 2)]
    assert files_of(f"sweep/studies/{first['study']}") == before


@pytest.mark.slow
def test_other_test_data_gives_a_new_gap_of_the_own_model_and_keeps_the_runs(sweep):
    first, *_ = sweep()
    before = files_of(f"sweep/studies/{first['study']}/runs")
    second, epochs, _ = sweep(test=blobs(seed=3))
    assert (epochs, files_of(f"sweep/studies/{second['study']}/runs")) == (2, before)
    assert float(first["model_gap"]) != float(second["model_gap"])
    assert sweep(test=blobs(seed=3))[:2] == (second, 2)


@pytest.mark.slow
def test_a_study_that_ran_out_of_time_is_not_marked_as_done():
    main([*TOY, "--sweep.grid={generalization.max_time: [1e-9, null]}"])
    done = {row["runs"]: Path("sweep/studies", row["study"], "config.yaml").exists() for row in rows("studies")}
    assert done == {"0": False, "4": True}


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("{data.size: [20, many]}", "many"),
        ("{data.sise: [20]}", "'sise'"),
        ("{generalization.runs: [4, 2]}", "at least 4"),
        ("{data.size: []}", "cannot vary"),
        ("{" + ", ".join(f"key{i}: {list(range(10))}" for i in range(9)) + "}", "over 10,000"),
    ],
)
def test_a_bad_grid_is_refused_before_any_study(grid, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*TOY, f"--sweep.grid={grid}"])
    assert message in capsys.readouterr().err
    assert not Path("sweep").exists()


@pytest.fixture(scope="module")
def tiny_data(tmp_path_factory):
    """Random pixels, in MNIST's own files and as a folder of images."""
    root, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    (raw := root / "MNIST/raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        images, labels = rng.integers(256, size=(200, 28, 28), dtype=np.uint8), np.arange(200, dtype=np.uint8) % 10
        (raw / f"{split}-images-idx3-ubyte").write_bytes(
            np.array([2051, 200, 28, 28], ">i4").tobytes() + images.tobytes()
        )
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(np.array([2049, 200], ">i4").tobytes() + labels.tobytes())
    for index in range(30):
        (folder := root / "images" / str(index % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(folder / f"{index}.png")
    return root


@pytest.mark.parametrize("config", SHIPPED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_each_shipped_config_parses_and_its_model_takes_its_images(config, capsys):
    """A sweep is checked at a point that has the last value of every key."""
    settings = Sweep(yaml.safe_load(config.read_text()).get("sweep", {}).get("grid")).settings()
    point = {key: value for setting in settings for key, value in setting.items()}
    main(["run", str(config), *(f"--{key}={value}" for key, value in point.items()), "--print_config"])
    found = yaml.safe_load(capsys.readouterr().out)
    GeneralizationCallback(**found["generalization"])
    if "network" in found["model"].get("init_args", {}):
        skip_without_weights()
    model = locate(found["model"]["class_path"])(**found["model"].get("init_args", {}))
    if source := found["data"]["init_args"].get("source"):
        shape = (1, 28, 28) if source == "mnist" else (3, 32, 32)
        # A ResNet-18 has 512 features.
        assert len(model(torch.zeros(2, *((512,) if found["data"]["init_args"].get("network") else shape)))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mnist", "linear-sweep", "experiments/cifar10-regularisers", "experiments/f-cmi"])
def test_shipped_configs_run_at_tiny_size(name, tiny_data):
    """A sweep is cut to one point that has the last value of every key but those of size."""
    content = yaml.safe_load((ROOT / f"configs/{name}.yaml").read_text())
    tiny = [
        "--generalization.runs=4",
        "--generalization.twins=0",
        "--generalization.repeats=0",
        "--generalization.engine=lightning",
        "--trainer.max_epochs=1",
    ]
    if "mnist" in str(content["data"]):
        tiny += [f"--data.root={tiny_data}", "--data.download=false"]
    if "cifar" in str(content["data"]):
        tiny += [f"--data.root={tiny_data / 'images'}", "--data.source=folder"]
    if "sweep" in content:
        point = {key: value for setting in Sweep(content["sweep"]["grid"]).settings() for key, value in setting.items()}
        point.update({"data.size": 24, "trainer.max_epochs": 1})
        content["sweep"] = {"grid": {key: [value] for key, value in point.items()}}
    Path("tiny.yaml").write_text(yaml.safe_dump(content))
    main(["run", "tiny.yaml", *tiny, "--data.size=24"])
    (file,) = Path().glob("**/report.json")
    assert (load_report(file).runs, load_report(file).n) == (4, 12)


@pytest.mark.slow
def test_the_fine_tuning_configs_run_at_tiny_size(tiny_images):
    skip_without_weights()
    tiny = ["--data.source=folder", f"--data.root={tiny_images}", "--data.size=24", "--trainer.max_epochs=1"]
    main(["run", str(ROOT / "configs/finetune.yaml"), *tiny, "--model.side=32", "--generalization.out=whole"])
    few = ["--generalization.runs=4", "--generalization.twins=2", "--generalization.out=head"]
    main(["run", str(ROOT / "configs/finetune-head.yaml"), *tiny, "--data.side=32", *few])
    whole, head = load_report("whole"), load_report("head")
    assert (whole.runs, whole.model.n, whole.model.against) == (0, 24, "test")
    assert (head.runs, head.n, head.model.n, head.model.against) == (4, 12, 24, "test")
    assert "Your K is too low" not in head.bounds["transport_weights"].note
    assert head.bounds["transport_weights"].value == pytest.approx(2**0.5 * head.transport.upper.value, rel=1e-3)
