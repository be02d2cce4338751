import functools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import wait
from operator import attrgetter
from pathlib import Path

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks import load_report
from gencallbacks._engines import choose
from gencallbacks._engines.backends import LoopBackend
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._errors import log
from gencallbacks._study import scheduler
from tests.support.engines import assert_same_study
from tests.support.reporting import heard, tell
from tests.support.training import Net, around, blobs, fit, loader, measure, same_weights, seeded, small

SCRIPT = """
import os, lightning as L, torch
import gencallbacks._isolation.isolate
gencallbacks._isolation.isolate.can_fork = lambda: False
from torch.utils.data import DataLoader, TensorDataset
from gencallbacks import GeneralizationCallback
print("started", file=open("starts", "a"))

DRIVER = os.getpid()

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 2)
    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
    def on_train_end(self):
        print(os.getpid(), file=open("fits", "a"))
        assert os.getpid() == DRIVER or torch.get_num_threads() == 1
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

data = DataLoader(TensorDataset(torch.randn(40, 4), torch.arange(40) % 2), 8, num_workers=1)
callback = GeneralizationCallback(runs=4, twins=0, out="study", engine="workers", workers=1, strict=True)
L.Trainer(max_epochs=1, callbacks=[callback], logger=False, enable_checkpointing=False).fit(Model(), data)
"""


def with_dropout():
    return around(lambda: nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.3), nn.ReLU(), nn.Linear(16, 3)))


def children():
    return {child.pid for child in psutil.Process().children() if "tracker" not in " ".join(child.cmdline())}


@pytest.mark.slow
def test_any_number_of_workers_gives_the_plain_study_and_leaves_no_process():
    before = children()
    one, three = (
        measure(with_dropout(), engine="workers", workers=count, out=str(count), checkpoints=4) for count in (1, 3)
    )
    assert children() <= before
    assert one.report.engine == "workers+loop"
    assert one.report == three.report
    assert_same_study(measure(with_dropout(), engine="lightning", checkpoints=4), three)


@pytest.mark.slow
def test_a_training_with_callbacks_and_validation_runs_as_lightning_fits_in_workers():
    def study(engine):
        others, trainer = [EarlyStopping("val_loss", patience=1)], {"max_epochs": 20}
        return measure(with_dropout(), val=loader(seed=1), others=others, trainer=trainer, engine=engine, out=engine)

    found = study("workers")
    assert found.report.engine == "workers"
    assert_same_study(study("lightning"), found, tolerance=0)


@pytest.mark.slow
def test_workers_take_the_classes_of_a_script_without_running_it_again():
    """The script has no main guard. As in a notebook, its class exists only in `__main__`."""
    Path("script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], check=True, capture_output=True, timeout=400)
    assert Path("starts").read_text() == "started\n"
    assert (load_report("study").engine, load_report("study").runs) == ("workers", 4)
    assert len(Path("fits").read_text().split()) == 1


@pytest.mark.slow
def test_a_worker_that_dies_costs_no_run(monkeypatch):
    in_a_worker(monkeypatch, 3, lambda: os._exit(9))
    found = measure(engine="workers", workers=2, out="workers")
    assert "died" in found.report.engine_note
    assert "ChildProcessError" in Path("workers/errors.log").read_text()
    assert_same_study(measure(engine="lightning"), found)


@pytest.mark.slow
def test_a_worker_that_never_answers_is_given_up_after_max_time(monkeypatch):
    in_a_worker(monkeypatch, 5, lambda: time.sleep(600))
    monkeypatch.setattr(scheduler, "_PATIENCE", 0)
    monkeypatch.setattr(scheduler, "wait", lambda futures, **_: wait(futures, timeout=3))
    before = children()
    report = measure(engine="workers", workers=1, runs=5).report
    assert report.runs == 4
    assert any("stopped at `max_time`" in note for note in report.notes)
    assert children() <= before


def in_a_worker(monkeypatch, run, event):
    real = JobRunner.train_and_record

    def train_and_record(self, backend, group, *rest, **here):
        if group.jobs[0].run == run and not here:
            event()
        return real(self, backend, group, *rest, **here)

    monkeypatch.setattr(JobRunner, "train_and_record", functools.wraps(real)(train_and_record))


def test_a_module_that_cannot_travel_is_refused_before_training(unforked):
    class Locked(Net):
        def __init__(self):
            super().__init__()
            self.lock = threading.Lock()

        def on_train_end(self):
            pass

    module = seeded(Locked)
    with pytest.raises(ValueError, match="cannot be pickled"):
        measure(module, engine="workers")
    assert same_weights(module, seeded(Locked))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["auto", "stacked", "workers"])
def test_no_engine_changes_the_users_weights_or_random_state(engine, monkeypatch):
    monkeypatch.setattr(choose, "_STEPS_FOR_TRIALS", 0)
    ends = []
    for callbacks in ([], [small(engine=engine, workers=2)]):
        fit(module := with_dropout(), callbacks)
        ends.append(
            {**module.state_dict(), "random": torch.get_rng_state(), "threads": torch.tensor(torch.get_num_threads())}
        )
    assert same_weights(*ends)


@pytest.mark.slow
def test_auto_takes_no_fast_path_that_is_slower_and_says_why(monkeypatch, capsys):
    assert "too short" in measure(out="short").report.engine_note
    monkeypatch.setattr(choose, "_STEPS_FOR_TRIALS", 0)
    seconds = {"lightning": 100, "loop": 90}
    monkeypatch.setattr(choose.Chooser, "_seconds", lambda _, engine: seconds.get(engine.name, 95))
    assert measure(out="slow").report.engine == "lightning"
    assert "its trial was not clearly faster" in capsys.readouterr().err
    seconds["loop"] = 80
    assert measure(out="fast").report.engine == "loop"


@pytest.mark.parametrize(
    ("options", "message"), [({"engine": "vmap"}, "auto, lightning"), ({"workers": 0}, "`workers`")]
)
def test_nonsense_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        small(**options)


class Convolving(Net):
    def __init__(self, flatten):
        super().__init__(net=nn.Sequential(nn.Conv2d(2, 4, 1), nn.Linear(16, 3)))
        self.flatten = flatten

    def forward(self, x):
        return self.net[1](self.flatten(self.net[0](x).relu()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flatten", "turned"), [(nn.Flatten(), True), (lambda x: x.view(len(x), -1), False)], ids=["flatten", "view"]
)
def test_images_go_channels_last_unless_the_model_depends_on_their_layout(flatten, turned, monkeypatch):
    x, y = blobs().tensors
    images = DataLoader(TensorDataset(x.reshape(-1, 2, 2, 2), y), 16, shuffle=True)
    train = LoopBackend.train
    monkeypatch.setattr(
        LoopBackend, "train", lambda self, request: tell(self.style.channels_last) or train(self, request)
    )
    with heard() as layouts:
        plain, fast = (measure(seeded(Convolving, flatten), images, engine=e, out=e) for e in ("lightning", "loop"))
    assert (fast.report.engine, layouts[-1]) == ("loop", turned)
    assert_same_study(plain, fast)


@pytest.mark.slow
@pytest.mark.usefixtures("unforked", "newer_tf32_settings")
def test_a_new_process_gets_the_tf32_settings_and_sends_its_log_home():
    class Telling(Net):
        def on_train_end(self):
            # By name, since a function that mentions these objects cannot be pickled.
            settings = attrgetter("backends.cudnn.conv", "backends.cudnn.rnn", "backends.cuda.matmul")(torch)
            if os.getpid() != driver:
                log.warning("A worker has %s.", " ".join(each.fp32_precision for each in settings))

    driver = os.getpid()
    torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision = "ieee", "tf32"
    measure(seeded(Telling), engine="workers", workers=1, out="study")
    assert "A worker has ieee tf32 tf32." in Path("study/errors.log").read_text()
