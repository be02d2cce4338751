import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from gencallbacks._cli.main import main
from tests.support.training import ROOT

CONFIGS = ROOT / "configs"


def printed(capsys, config):
    main(["run", str(config), "--print_config"])
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["mnist", "full/mnist"])
def test_a_name_is_the_shipped_config_even_beside_a_folder_of_that_name(capsys, name):
    Path(name).mkdir(parents=True)
    assert printed(capsys, name) == printed(capsys, CONFIGS / f"{name}.yaml")


def test_a_file_wins_over_a_shipped_config_of_its_name(capsys):
    shutil.copy(CONFIGS / "toy.yaml", "mnist")
    assert printed(capsys, "mnist")["model"]["class_path"] == "gencallbacks.models.Threshold"


@pytest.mark.parametrize("arguments", [[], ["minst"], ["mnist.yaml"], ["configs/mnist.yaml"], ["./mnist"]])
def test_what_is_no_file_and_no_name_is_refused_with_the_names(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    listed = capsys.readouterr().err.strip().removesuffix(".").rpartition(": ")[2].split(", ")
    assert {CONFIGS / f"{name}.yaml" for name in listed} == set(CONFIGS.rglob("*.yaml"))


@pytest.mark.slow
def test_a_wheel_has_every_config_and_finds_it_by_name():
    for name in ("gencallbacks", "configs"):
        shutil.copytree(ROOT / name, f"clone/{name}", symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "clone")
    # As for a release, the wheel is built from the source archive.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir=dist", "clone"], check=True)
    shutil.rmtree("clone")
    (wheel,) = Path("dist").glob("*.whl")
    zipfile.ZipFile(wheel).extractall("site")

    code = "import gencallbacks._cli.config as c; print(c.read_config('mnist'), *c.shipped_configs().values())"
    environment = {**os.environ, "PYTHONPATH": str(Path("site").absolute())}
    said = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    text, _, files = said.rpartition("\n ")
    assert yaml.safe_load(text) == yaml.safe_load((CONFIGS / "mnist.yaml").read_text())
    installed = Path("site/gencallbacks/_cli/configs").absolute()
    assert {CONFIGS / Path(file).relative_to(installed) for file in files.split()} == set(CONFIGS.rglob("*.yaml"))
