import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from torchvision.datasets import cifar

from gencallbacks import bounds, load_report
from gencallbacks._cli.main import main
from tests.support.reports import QUICK_TOY
from tests.support.training import ROOT

TOY = (ROOT / "configs/toy.yaml").read_text()
MNIST = (ROOT / "configs/mnist.yaml").read_text()
# "auto" would first try the other engines, which takes longer than a tiny study.
PLAIN = "--generalization.engine=lightning"
TINY = [
    PLAIN,
    "--generalization.runs=4",
    "--generalization.twins=1",
    "--generalization.repeats=0",
    "--trainer.max_epochs=1",
]
IMAGE_FOLDER = """
model:
  class_path: gencallbacks.models.MLP
  init_args: {inputs: 48, widths: [6], classes: 2, lr: 0.02}
data:
  class_path: gencallbacks.data.Images
  init_args: {source: folder, root: images, image_size: 4, batch_size: 8}
trainer: {max_epochs: 2, accelerator: cpu, enable_progress_bar: false, enable_model_summary: false}
generalization: {twins: 0, checkpoints: 0, engine: lightning}
"""


def run(config, *overrides):
    main(
        [
            "run",
            str(ROOT / "configs" / config),
            "--generalization.out=study",
            "--trainer.enable_progress_bar=false",
            *overrides,
        ]
    )
    return load_report("study")


def parsed(capsys, content, *overrides):
    Path("my config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    main(["run", "my config.yaml", *overrides, "--print_config"])
    return yaml.safe_load(capsys.readouterr().out)


def refusal(capsys, content, *overrides):
    Path("config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(SystemExit, match="2"):
        main(["run", "config.yaml", *overrides])
    assert not Path("generalization").exists()
    return capsys.readouterr().err


def test_the_toy_config_runs_with_overrides():
    report = run("toy.yaml", "--generalization.runs", "6", "--generalization.twins=2", "--data.size=30", *QUICK_TOY)
    assert (report.runs, report.n, report.model_gap.against) == (6, 15, "test")
    assert report.train_loss.value == 0 < report.heldout_loss.value


@pytest.mark.slow
def test_a_folder_of_images_with_a_tilde_and_spaces_in_its_path(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for split in ("train", "test"):
        for shade, name in enumerate(["dark", "light"]):
            (folder := tmp_path / "my images" / split / name).mkdir(parents=True)
            for index in range(20):
                value = 200 * shade + 2 * index + (split == "test")
                Image.fromarray(np.full((12, 9 + index), value, np.uint8)).save(folder / f"{index}.png")
    where = ["--data.source=folder", "--data.root=~/my images", "--data.size=null", "--generalization.out=~/study"]
    report = run("cifar10.yaml", *TINY, *where, "--model.classes=2", "--trainer.max_epochs=8")
    assert (report.n, report.model_gap.against, report.model_gap.heldout_loss) == (20, "test", 0)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "classes"), [("cifar10", 10), ("cifar100", 100)])
def test_torchvisions_cifar_files_are_read(monkeypatch, source, classes):
    """Files in the official layout, with random pixels; only torchvision's checksums are turned off."""
    kind, rng = getattr(cifar, source.upper()), np.random.default_rng(0)
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    (folder := Path("data", kind.base_folder)).mkdir(parents=True)
    for name, _ in kind.train_list + kind.test_list:
        batch = {
            "data": rng.integers(256, size=(40, 3072), dtype=np.uint8),
            "labels": rng.integers(classes, size=40).tolist(),
        }
        (folder / name).write_bytes(pickle.dumps(batch))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: list(map(str, range(classes)))}))
    report = run(
        "cifar10.yaml",
        *TINY,
        f"--data.source={source}",
        f"--model.classes={classes}",
        "--data.size=40",
        "--data.download=false",
    )
    assert (report.n, len(report.layers), report.model_gap.against) == (20, 4, "test")


def test_a_model_from_the_other_namespace_gets_its_own_trainer():
    Path("config.yaml").write_text("model: tests.support.training.Net\ndata: tests.support.training.Blobs\n")
    main(["run", "config.yaml", *TINY, "--generalization.out=study"])
    assert load_report("study").runs == 4


def test_a_datamodule_from_the_other_namespace_works_with_a_bundled_model():
    model = "{class_path: gencallbacks.models.MLP, init_args: {inputs: 8, classes: 3}}"
    Path("config.yaml").write_text(f"model: {model}\ndata: tests.support.training.Blobs\n")
    main(["run", "config.yaml", *TINY, "--generalization.out=study"])
    assert (load_report("study").runs, load_report("study").n) == (4, 32)


@pytest.mark.parametrize("flag", ["--model", "--model.class_path"])
def test_a_model_on_the_command_line_decides_the_namespace(capsys, flag):
    content = "data: tests.support.training.Blobs"
    assert parsed(capsys, content, flag, "tests.support.training.Net")["model"]["init_args"]["lr"] == 0.02


def check_formula(report):
    """Check each formula against its inputs, and give the layers, from the one that loses the most information."""
    for key in ("contraction", "no_contraction", "contraction_weights", "loss_information"):
        inputs = report.bounds[key].inputs
        again = bounds.contraction(
            K=1, R=inputs["KR"], **{name: inputs[name] for name in ("H", "eta", "information", "n")}
        )
        assert again == pytest.approx(report.bounds[key].value)
    return sorted(report.layers, key=lambda layer: layer.eta.value)


@pytest.mark.slow
def test_mnist(real_data):
    report = run("mnist.yaml", f"--data.root={real_data}", "--data.download=false", "--generalization.repeats=0")
    assert (report.n, report.runs) == (2000, 16)
    assert report.gap.value == pytest.approx(0.09, abs=0.015)
    assert report.information.value >= 250
    assert check_formula(report)[0] == report.layers[0]
    assert report.contraction.eta.value == pytest.approx(0.87, abs=0.03)
    assert report.bounds["contraction"].value == pytest.approx(0.40, abs=0.05)


@pytest.mark.slow
def test_a_small_study_on_cifar10(real_data):
    fewer = ["--generalization.runs=4", "--generalization.twins=0", "--generalization.repeats=0"]
    fewer += ["--generalization.checkpoints=0", "--data.test_size=200", "--data.size=1200", PLAIN]
    fewer += ["--generalization.match=epochs"]
    report = run("cifar10.yaml", "--data.source=folder", f"--data.root={real_data / 'cifar10-jpeg'}", *fewer)
    assert report.gap.value == pytest.approx(0.43, abs=0.05)
    assert report.information.value >= 200
    assert {layer.name for layer in check_formula(report)[:2]} == {layer.name for layer in report.layers[2:]}
    assert report.contraction.eta.value == pytest.approx(0.84, abs=0.05)
    assert report.bounds["contraction"].value == pytest.approx(0.64, abs=0.08)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"\ufeff{text}".encode("utf-16-be"),
    ],
    ids=["crlf", "bom", "powershell", "utf-16-be"],
)
def test_configs_as_editors_save_them(capsys, saved):
    found = parsed(capsys, saved(text := MNIST.replace("root: data", "root: données")))
    assert found == parsed(capsys, text)
    assert found["data"]["init_args"]["root"] == "données"
    assert found["model"]["init_args"]["lr"] == 0.001


def test_sections_are_printed_in_the_order_that_names_a_sweeps_folders(capsys):
    found = parsed(capsys, yaml.safe_dump(yaml.safe_load(TOY), sort_keys=True))
    assert list(found) == ["seed_everything", "model", "data", "trainer", "generalization", "sweep"]


@pytest.mark.parametrize(
    ("content", "overrides", "parts"),
    [
        (TOY.replace("runs:", "run:"), [], ["'generalization'", "'run'"]),
        (TOY.replace("trainer:", "traner:"), [], ["traner"]),
        (MNIST.replace("widths", "width"), [], ["'width'", "MLP"]),
        (TOY + "max_epochs: 3\n", [], ["'max_epochs'"]),
        (TOY, ["--trainer.max_epoch=3"], ["trainer.max_epoch"]),
        (MNIST, ["--model.rl=3"], ["'rl'", "MLP"]),
        (TOY.replace("runs: 64", "runs: many"), [], ["generalization.runs", "int", "many"]),
        (MNIST.replace("1e-3", "0,001"), [], ['"lr"', "float", "0,001"]),
        (MNIST, ["--data.source=MNIST"], ['"source"', "'mnist'", "MNIST"]),
        (TOY, ["--model"], ["--model"]),
        ("data: gencallbacks.data.ThresholdData", [], ["model", "required"]),
        ("model:\ndata: gencallbacks.data.ThresholdData", [], ["model"]),
        (MNIST.replace("source: mnist", "source:"), [], ["source"]),
        (TOY.replace("models.Threshold", "models.Treshold"), [], ["Treshold"]),
        (MNIST, ["--generalization.runs=3"], ["`runs`", "at least 4"]),
        (TOY, ["--generalization.n=11"], ["`n=10`"]),
        (MNIST, ["--data.download=false"], ["MNIST is not in data", "`root`"]),
        (TOY + "trainer: {}\n", [], ["`trainer` again in line"]),
        (TOY.replace("  runs", "\truns"), [], ["line 14", "\\t"]),
        ("", [], ["must be a mapping"]),
        (TOY.encode() + b"# caf\xe9", [], ["UTF-8"]),
        ("a: &a [*a]", [], ["alias"]),
        ("a: " + "[" * 600, [], ["not valid YAML"]),
        ("a: [1", [], ["not valid YAML", "flow sequence"]),
        (TOY.replace("seed_everything: ", "seed_everything:\xa0"), [], ["line 2 has a no-break space"]),
        (f"```yaml\n{TOY}```\n", [], ["line 1: '```yaml'"]),
        (MNIST, ["--data.size=x"], ['"size": Expected one of ', "int, ", "null, ", "not x."]),
        (TOY, ["--generalization.loss_range=[1]"], ['loss_range": Expected a tuple with 2 elements. `']),
        (
            TOY,
            ["--trainer.callbacks=[{class_path: Timer, init_args: {verbose: x}}]"],
            ['"trainer.callbacks"', "Timer", '"verbose": Expected bool, not x. `'],
        ),
        (TOY, ["--trainer.logger={class_path: CSVLogger, init_args: {dir: x}}"], ["CSVLogger", "'dir'"]),
        (MNIST, ["--model.lr=-1"], ["`lr` must be a number of at least 0"]),
        (MNIST, ["--data.seed=99999999999"], ["`seed` can be at most 4,294,967,295"]),
        (TOY, ["--generalization.runs=99999999999"], ["`runs` can be at most"]),
        (TOY, ["--trainer.max_epochs=0"], ["`trainer.max_epochs` is 0"]),
        (TOY, ["--trainer.max_time=soon"], ["`trainer` section", "soon"]),
        (TOY.replace("seed_everything: 0", "seed_everything:"), [], ["`seed_everything`"]),
        (TOY + "sweep: 3", [], ["sweep"]),
        (TOY + "sweep: {pools: 2, out: }", [], ["`sweep.out` must be a path"]),
        (TOY + "sweep: {grid: {1: [2]}}", [], ["cannot vary `1`"]),
        (TOY, ["--sweep.pools=2", "--trainer.fast_dev_run=true"], ["`trainer.fast_dev_run`"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) and value else "",
)
def test_a_config_that_cannot_work_is_refused_with_its_cause(capsys, content, overrides, parts):
    message = refusal(capsys, content, *overrides)
    assert all(part in message for part in parts), message
    assert len(message) < 600
    assert len(message.splitlines()) == 1
    assert "Union subtypes" not in message
    assert "<class" not in message


def test_a_value_that_lightning_refuses_in_the_fit_gets_one_line(capsys):
    message = refusal(capsys, TOY, "--trainer.limit_train_batches=0.001")
    assert "`limit_train_batches`" in message.splitlines()[-1]
    assert "Traceback" not in message


@pytest.mark.parametrize(
    "source",
    [
        "import no_such_package",
        "from gencallbacks.models import Threshold\nclass Net(Threshold):\n    def __init__(self): no_such_name",
    ],
    ids=["import", "init"],
)
def test_an_error_in_the_users_class_is_named_and_its_traceback_is_on_request(capsys, monkeypatch, source, request):
    module = f"fails_in_{request.node.callspec.id}"
    Path(f"{module}.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    (line,) = refusal(capsys, TOY, f"--model={module}.Net").splitlines()
    assert "no_such" in line
    assert module in line
    assert "Traceback" in refusal(capsys, TOY, f"--model={module}.Net", "--traceback")


def test_a_section_with_nothing_in_it_has_its_defaults(capsys):
    bare = "data: gencallbacks.data.ThresholdData\nmodel:\n  class_path: gencallbacks.models.MLP\n"
    empty = "  init_args:\ntrainer:\n  # max_epochs: 3\ngeneralization:\nsweep:\n"
    assert parsed(capsys, bare + empty) == parsed(capsys, bare)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere file names are Unicode in every locale")
def test_an_ascii_locale_reads_and_prints_accents():
    def command(*flags):
        ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
        argv = [sys.executable, "-m", "gencallbacks", "run", "config.yaml", *flags]
        return subprocess.run(argv, env=ascii_only, capture_output=True, check=False)

    for index in range(16):
        (folder := Path("images", ["chät", "犬"][index % 2])).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((4, 4), 60).save(folder / f"{index}.png")
    Path("config.yaml").write_text(IMAGE_FOLDER + "sweep: {out: Zoë}", encoding="utf-8")
    assert yaml.safe_load(command("--print_config").stdout)["sweep"]["out"] == "Zoë"
    assert b"`sweep.out` is 'Zo\\xeb'" in command("--sweep.pools=2").stderr
    assert command(*TINY, "--generalization.out=étude").returncode == 0
    assert {example.label for example in load_report("étude").examples} == {"chät", "犬"}
