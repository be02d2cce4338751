"""A copy runs the user's code as their process has it, and not as a new import would find it."""

import sys
from pathlib import Path

import pytest
import torch

from gencallbacks import GapMonitor, GeneralizationCallback, SetupError, measure_model
from tests.support.training import Net, blobs, fit, loader, measure, same_weights, seeded, seen_by_copies

PACKAGE = {
    "__init__.py": "",
    "config.py": "import argparse\nRATE = 1\nARGS = argparse.Namespace(decay=1)\ndef unsent():\n    return RATE",
    "model.py": """
import dataclasses, enum, functools, io, pickle, pydantic, torch
from tests.support.training import Net
from . import config
open("imported.txt", "a").write("once")

class Mode(enum.Enum):
    PLAIN = 1

@dataclasses.dataclass
class Settings:
    mode: Mode = Mode.PLAIN

class Checked(pydantic.BaseModel):
    size: int = 2

class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: 2 * gradient)

@functools.lru_cache
def scale(power):
    return 1.0 if power == 0 else scale(power - 1)

@torch.jit.script
def scripted(x):
    return x * 1.0

class Model(Net):
    def __init__(self):
        super().__init__()
        self.settings, self.checked = Settings(), Checked(size=3)

    @functools.cached_property
    def one(self):
        return scale(self.checked.size)

    def forward(self, x):
        return scripted(Doubled.apply(self.net(x))) * self.one

    def seen(self):
        from .config import ARGS
        assert pickle.loads(pickle.dumps(self.settings)) == self.settings
        return config.RATE, ARGS.decay, getattr(config, "un" + "sent")(), self.settings.mode is Mode.PLAIN
""",
}


@pytest.fixture
def package(monkeypatch):
    Path("mine").mkdir()
    for name, source in PACKAGE.items():
        Path("mine", name).write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    yield __import__("mine.model")
    for name in [name for name in sys.modules if name.partition(".")[0] == "mine"]:
        del sys.modules[name]


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:.*torch.jit")
def test_copies_have_what_the_script_has_set_and_not_what_was_edited_since(package):
    package.config.RATE, package.config.ARGS.decay = 2, 3
    Path("mine/model.py").write_text("raise SystemExit")
    user, copies = seen_by_copies(
        lambda _, module: module.seen(), seeded(package.model.Model), replay=True, out="study"
    )
    assert {user, *copies} == {(2, 3, 2, True)}
    assert "The replay matched" in Path("study/report.json").read_text()
    assert Path("imported.txt").read_text() == "once"


class Handled(torch.utils.data.TensorDataset):
    """Needs something that cannot be pickled."""

    def __init__(self, seed=0):
        super().__init__(*blobs(seed=seed).tensors)
        self.handle = (step for step in range(10**6))

    def __getitem__(self, index):
        next(self.handle)
        return super().__getitem__(index)


def test_a_study_of_data_that_cannot_be_pickled_is_refused_before_training():
    with pytest.raises(SetupError, match=r"a generator, which cannot be pickled.*__getstate__"):
        measure(model := seeded(), torch.utils.data.DataLoader(Handled(), 16))
    assert model.trainer.global_step == 0


class Counting(Net):
    """Can be neither pickled nor copied, and its step changes it."""

    def __init__(self):
        super().__init__()
        self.stream, self.calls, self.sizes, self.total = (step for step in range(10**6)), 0, [], torch.zeros(())

    def training_step(self, batch, batch_idx):
        next(self.stream)
        self.calls += 1
        self.sizes.append(len(batch[0]))
        self.total += torch.rand(())
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(("kind", "data"), [(Counting, blobs), (Net, Handled)], ids=["module", "data"])
def test_what_cannot_be_pickled_is_still_scored_and_left_as_it_was(kind, data):
    def train(callbacks):
        model = seeded(kind)
        trainer = fit(model, callbacks, torch.utils.data.DataLoader(data(), 16, shuffle=True), loader(seed=1))
        counted = (model.calls, model.sizes, float(model.total)) if kind is Counting else ()
        return model, (counted, trainer.global_step, torch.rand(2).tolist())

    alone, monitor = GeneralizationCallback(runs=0, strict=True), GapMonitor()
    plain, measured = train([]), train([alone, monitor])
    assert same_weights(plain[0], measured[0])
    assert plain[1] == measured[1]
    (same := Net()).load_state_dict(plain[0].state_dict())
    expected = measure_model(same, loader(), loader(seed=1), out="expected").model.gap.value
    assert (alone.report.model.gap.value, monitor.gaps[-1]) == pytest.approx((expected, expected))
    assert expected != 0
