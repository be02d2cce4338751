import json
import shutil
from pathlib import Path

import pytest

from gencallbacks import SetupError
from gencallbacks._analyse.runs import Runs
from gencallbacks._store.store import Store
from tests.support.stores import FORMAT_1
from tests.support.training import fit, measure, seeded, small


def edit(file, encoding="utf-8", **changes):
    path = Path("study", file)
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}), encoding=encoding)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("manifest.json", {"n": 7}, "`n` is 7, but the stored runs have n = 64"),
        ("manifest.json", {"seed": 1}, "`seed` is 1, but"),
        ("manifest.json", {"n": 65}, "`n` can be at most 64"),
        ("manifest.json", {"twins": True}, "`twins` .* valid integer"),
        ("manifest.json", {"checkpoints": [1, "2"]}, "`checkpoints` .* valid integer"),
        ("manifest.json", {"curve_pairs": 3}, "`curve_pairs` must be 64"),
        ("manifest.json", {"format": "1"}, "`format` must be a whole number"),
        ("request.json", {"runs": "4"}, "`runs` .* valid integer"),
        ("request.json", {"runs": -1}, "`runs` must be a whole number of at least 0"),
        ("request.json", {"eta": float("nan")}, "`eta` .* must lie in"),
        ("request.json", {"loss_range": [1]}, "`loss_range` must be two"),
        ("request.json", {"settings": {"lr": None}}, "`settings` has no valid value"),
    ],
)
def test_an_edit_that_cannot_be_true_is_named_with_its_file(file, change, message):
    shutil.copytree(FORMAT_1, "study")
    edit(file, **change)
    with pytest.raises(SetupError, match=f"{file} .*{message}"):
        Runs.read(Store("study"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_sound_edit_counts_as_windows_editors_save_it(encoding):
    shutil.copytree(FORMAT_1, "study")
    edit("request.json", encoding, eta=1)
    assert Runs.read(Store("study")).request.eta == 1


def test_an_edited_plan_is_found_before_the_users_training():
    measure(out="study")
    edit("manifest.json", seed=5)
    with pytest.raises(SetupError, match="`seed` is 5"):
        fit(model := seeded(), [small(out="study")])
    assert model.trainer.global_step == 0
