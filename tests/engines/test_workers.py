import os
import subprocess
import sys
from pathlib import Path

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
from tests.support.engines import assert_same_study
from tests.support.recipes import jittered
from tests.support.reporting import heard, tell
from tests.support.training import Net, around, blobs, fit, loader, measure, same_weights, seeded, small

SCRIPT = """
import os, lightning as L, torch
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


@pytest.mark.slow
def test_any_number_of_workers_gives_the_plain_study():
    one, three = (
        measure(with_dropout(), engine="workers", workers=count, out=str(count), checkpoints=4) for count in (1, 3)
    )
    assert one.report.engine == "workers+loop"
    assert one.report == three.report
    assert_same_study(measure(with_dropout(), engine="lightning", checkpoints=4), three)


@pytest.mark.slow
def test_a_training_with_callbacks_and_validation_runs_as_lightning_fits_in_workers():
    def study(engine):
        others, trainer = [EarlyStopping("val_loss", patience=1)], {"max_epochs": 20}
        return measure(with_dropout(), val=loader(seed=1), others=others, trainer=trainer, engine=engine, out=engine)

    found = study("workers")
    assert found.report.engine == "workers+tuned"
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
def test_a_worker_that_dies_costs_no_run(in_workers):
    real = JobRunner.train_and_record

    def dying(self, backend, group, *rest, **here):
        if group.jobs[0].run == 3 and not here:
            os._exit(9)
        return real(self, backend, group, *rest, **here)

    in_workers(JobRunner, "train_and_record", dying)
    found = measure(engine="workers", workers=2, out="workers")
    assert "exited with status 9" in found.report.engine_note
    assert "WorkerDied" in Path("workers/errors.log").read_text()
    assert_same_study(measure(engine="lightning"), found)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["auto", "stacked", "workers"])
def test_no_engine_changes_the_users_weights_or_random_state(engine, monkeypatch):
    monkeypatch.setattr(choose, "_SECONDS_FOR_TRIALS", 0)
    ends = []
    for callbacks in ([], [small(engine=engine, workers=2)]):
        fit(module := with_dropout(), callbacks)
        ends.append(
            {**module.state_dict(), "random": torch.get_rng_state(), "threads": torch.tensor(torch.get_num_threads())}
        )
    assert same_weights(*ends)


@pytest.mark.slow
def test_auto_follows_its_rule_and_says_why(monkeypatch, capsys):
    assert "too short" in measure(out="short").report.engine_note
    monkeypatch.setattr(choose, "_SECONDS_FOR_TRIALS", 0)
    assert measure(out="small").report.engine == "stacked"
    assert measure(around(lambda: nn.Sequential(nn.Linear(8, 3), nn.RReLU())), out="random").report.engine == "loop"
    assert "Not `stacked`" in capsys.readouterr().err
    assert measure(train=jittered(), out="augmented").report.engine == "loop"
    monkeypatch.setattr(choose, "_SECONDS_FOR_PROCESSES", 0)
    assert measure(workers=2, out="long").report.engine == "workers+stacked"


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
def test_images_go_channels_last_unless_the_model_depends_on_their_layout(flatten, turned, in_workers):
    x, y = blobs().tensors
    images = DataLoader(TensorDataset(x.reshape(-1, 2, 2, 2), y), 16, shuffle=True)
    train = LoopBackend.train
    in_workers(LoopBackend, "train", lambda self, request: tell(self.style.channels_last) or train(self, request))
    with heard() as layouts:
        plain, fast = (measure(seeded(Convolving, flatten), images, engine=e, out=e) for e in ("lightning", "loop"))
    assert (fast.report.engine, layouts[-1]) == ("loop", turned)
    assert_same_study(plain, fast)


@pytest.mark.slow
@pytest.mark.usefixtures("newer_tf32_settings")
def test_a_new_process_gets_the_tf32_settings_and_sends_its_log_home():
    class Telling(Net):
        def on_train_end(self):
            settings = torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul
            if os.getpid() != driver:
                log.warning("A worker has %s.", " ".join(each.fp32_precision for each in settings))

    driver = os.getpid()
    torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision = "ieee", "tf32"
    measure(seeded(Telling), engine="workers", workers=1, out="study")
    assert "A worker has ieee tf32 tf32." in Path("study/errors.log").read_text()
