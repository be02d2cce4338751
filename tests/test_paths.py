"""Every argument that takes a path refuses a URL. `memory://` is fsspec's file system in this process."""

from pathlib import Path

import numpy as np
import pytest

from gencallbacks import GeneralizationCallback, SetupError, Study, load_report, measure_learner
from gencallbacks._cli.main import main
from gencallbacks._validation import local_path
from gencallbacks.data import Images
from tests.support.training import ROOT, blobs, fit, measure, seeded, small

URL = "memory://bucket/study"
TOY = ["run", str(ROOT / "configs/toy.yaml")]


@pytest.mark.parametrize("url", [URL, Path(URL), "simplecache::memory://a", "made-up+v2://a", "file:///a"])
def test_a_url_is_known_in_every_spelling(url):
    with pytest.raises(SetupError, match="`out` is the URL"):
        local_path("out", url)


@pytest.mark.parametrize("path", ["C:/studies", "C:\\studies", "runs/12:30/a", "lr:0.1", "/mnt/s3:/a", "//server/a"])
def test_a_local_path_may_have_a_colon(path):
    assert local_path("out", path) == Path(path)


@pytest.mark.parametrize("value", [None, 3, "a\0b", "~no-such-user/a"])
def test_what_names_no_folder_is_refused(value):
    with pytest.raises(SetupError, match="`out`"):
        Study(value, blobs())


@pytest.mark.parametrize(
    "call",
    [
        lambda: GeneralizationCallback(out=URL),
        lambda: Study(URL, blobs()),
        lambda: measure_learner(np.mean, np.arange(9.0), loss=lambda mean, x: x - mean, out=URL),
        lambda: load_report(URL),
        lambda: Images(root=URL),
    ],
)
def test_each_entry_point_refuses_a_url(call):
    with pytest.raises(SetupError, match="is the URL"):
        call()


@pytest.mark.parametrize(
    "argv",
    [
        ["demo", "--out", URL],
        ["report", URL],
        ["compare", "a", URL],
        ["compare", "a", "b", f"--out={URL}.html"],
        ["run", URL],
        [*TOY, f"--generalization.out={URL}"],
        [*TOY, f"--trainer.default_root_dir={URL}"],
        [*TOY, "--sweep.pools=2", f"--sweep.out={URL}"],
    ],
)
def test_each_command_refuses_a_url(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "is the URL" in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_a_remote_trainer_needs_a_local_out_and_says_so_before_its_first_step():
    with pytest.raises(SetupError, match=r"`default_root_dir` is the URL.*`out`"):
        fit(model := seeded(), [small()], default_root_dir=URL)
    assert model.trainer.global_step == 0
    assert measure(out="study", trainer={"default_root_dir": URL}).report.runs == 4
    assert [each.name for each in Path().iterdir()] == ["study"]
