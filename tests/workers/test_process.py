"""The user's process, W&B run and optimiser are as they would be without the callbacks."""

import atexit
import builtins
import collections
import gc
import logging
import os
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import wandb
from lightning.pytorch.loggers import WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from gencallbacks import GapMonitor, WeightTracker
from tests.support.training import (
    Net,
    blobs,
    fit,
    is_copy,
    loader,
    measure,
    same_weights,
    seeded,
    seen_by_copies,
    small,
)

HELD = {}


@pytest.mark.slow
def test_global_settings_that_a_copy_changes_reach_neither_the_user_nor_the_next_copy():
    class Meddling(Net):
        def on_train_end(self):
            if is_copy(self.trainer):
                os.environ["SET_BY_A_COPY"] = "1"
                del os.environ["COLUMNS"]
                os.makedirs("elsewhere")
                os.chdir("elsewhere")
                torch.set_default_dtype(torch.float64)
                torch.use_deterministic_algorithms(True)
                signal.signal(signal.SIGUSR2, signal.SIG_IGN)

    def state():
        switches = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
        functions = builtins.open, os.remove, torch.load, threading.Thread.start, type(wandb)
        variables = os.environ.get("SET_BY_A_COPY"), os.environ["COLUMNS"]
        return variables, os.getcwd(), switches, functions, list(map(signal.getsignal, signal.Signals))

    fit(seeded(), [])
    before = state()
    assert measure(seeded(Meddling)).report.gap == measure().report.gap
    assert state() == before


@pytest.mark.slow
def test_a_copy_leaves_no_exit_handler_finalizer_log_file_stream_or_thread_behind(monkeypatch):
    class Lingering(Net):
        def on_train_start(self):
            if is_copy(self.trainer):
                atexit.register(print)
                logging.getLogger("mine").addHandler(logging.FileHandler("mine.log"))
                sys.stdout = open("tee.txt", "w")  # noqa: SIM115
                SummaryWriter("board").close()
                threading.Timer(0.05, torch.save, [1, "late.pt"]).start()

        def __del__(self):
            HELD["deleted"] = True

    registered, stdout, HELD["deleted"] = [], sys.stdout, False
    monkeypatch.setattr(atexit, "register", lambda function, *args: registered.append(function))
    threads = set(threading.enumerate())
    model = seeded(Lingering)
    assert measure(model, val=loader(seed=1), others=[GapMonitor()], out="study").report.runs == 4
    model.trainer = None
    gc.collect()
    assert (print in registered, HELD["deleted"], logging.getLogger("mine").handlers) == (False, False, [])
    assert sys.stdout is stdout
    assert not [thread for thread in set(threading.enumerate()) - threads if "Writer" in type(thread).__name__]
    assert os.listdir() == ["study"]


@pytest.mark.slow
def test_globals_and_class_attributes_are_out_of_a_copys_reach():
    class Counting(Net):
        steps = 0

        def training_step(self, batch, batch_idx):
            Counting.steps += 1
            HELD["sizes"].append(len(batch[0]))
            return super().training_step(batch, batch_idx)

    HELD["sizes"] = []
    assert measure(seeded(Counting), val=loader(seed=1), others=[GapMonitor()]).report.runs == 4
    assert (Counting.steps, HELD["sizes"]) == (8, [16] * 8)


def test_each_copy_starts_from_the_globals_that_the_users_fit_started_from():
    class Counting(Net):
        steps = 0

        def on_train_batch_end(self, *args):
            Counting.steps += 1
            HELD["steps"] += 1

    HELD["steps"] = 0
    assert seen_by_copies(lambda *_: (Counting.steps, HELD["steps"]), seeded(Counting)) == ((8, 8), [(4, 4)] * 5)


def test_a_copy_has_the_scripts_settings_of_torch():
    def settings(*_):
        cudnn = torch.backends.cudnn
        return cudnn.deterministic, cudnn.enabled, torch.backends.cuda.flash_sdp_enabled(), torch.get_num_threads()

    torch.set_num_threads(2)
    with torch.backends.cudnn.flags(enabled=False, deterministic=True), sdpa_kernel(SDPBackend.MATH):
        user, copies = seen_by_copies(settings)
    assert {user, *copies} == {(True, False, False, 2)}
    assert set(seen_by_copies(settings, out="other")[1]) == {(False, True, True, 2)}


@pytest.mark.slow
def test_two_studies_in_two_threads_give_the_reports_that_they_give_alone():
    def study(module, out):
        data = DataLoader(blobs(), 16, shuffle=True, generator=torch.Generator().manual_seed(0))
        return measure(module, data, out=out).report

    rates, before = (0.01, 0.1), builtins.open
    alone = [study(seeded(lr=rate), f"alone-{rate}") for rate in rates]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(study, [seeded(lr=rate) for rate in rates], ["first", "second"]))
    assert together == alone
    assert alone[0].gap != alone[1].gap
    assert builtins.open is before


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:gencallbacks. The report is in")
@pytest.mark.parametrize("finishes", [False, True], ids=["open", "finished"])
def test_copies_do_not_reach_the_users_wandb_run(finishes, tmp_path):
    class Logging(Net):
        def on_train_epoch_end(self):
            HELD["log"]({"through an alias": wandb.config.rate})
            HELD["run"].log({"through the run": 1})
            wandb.run.summary["last epoch"] = wandb.run.summary.get("last epoch", 0) + 1
            wandb.config.update({"steps": self.global_step}, allow_val_change=True)
            (wandb.init() if is_copy(self.trainer) else wandb.run).name = f"after {self.global_step}"

        def on_fit_end(self):
            HELD["seen"] = HELD["run"].summary["last epoch"], HELD["run"].config["steps"], HELD["run"].name
            if finishes:
                wandb.finish()

    def train(callbacks):
        logger, keys = WandbLogger(save_dir=tmp_path, config={"rate": 3}), collections.Counter()
        run, model = logger.experiment, seeded(Logging)
        HELD.update(run=run, log=wandb.log)
        send = run._partial_history_callback
        run._partial_history_callback = lambda data, *a, **k: (keys.update(list(data)), send(data, *a, **k))
        logger.watch(model, log="all", log_freq=3, log_graph=False)
        fit(model, callbacks, val=loader(seed=1), logger=logger)
        still_open = wandb.run is run
        wandb.finish()
        own = {
            re.sub(r"graph_\d+", "", key): count
            for key, count in keys.items()
            if key.startswith(("through", "parameters", "gradients"))
        }
        return own, still_open, run.config["steps"]

    study = small()
    plain = train([])
    seen = HELD["seen"]
    assert train([study, GapMonitor()]) == plain
    assert HELD["seen"] == seen == (2, 8, "after 8")
    assert (plain[0]["through the run"], plain[1], study.report.runs) == (2, not finishes, 4)


def test_copies_do_not_reach_the_users_tensorboard_writer():
    class Writing(Net):
        def on_train_batch_end(self, *args):
            HELD["writer"].add_scalar("mine", 1.0, self.global_step)

    with SummaryWriter("board") as HELD["writer"]:
        assert not (measure(seeded(Writing)).out / "errors.log").exists()
    assert [event.step for event in EventAccumulator("board").Reload().Scalars("mine")] == list(range(1, 9))
    assert len(list(Path("board").iterdir())) == 1


class Averaging(torch.optim.SGD):
    def shrink(self):
        for weight in self.param_groups[0]["params"]:
            weight.data *= 0.99


@pytest.mark.parametrize(
    "meddle",
    [
        lambda module: module.optimizers().shrink(),
        lambda module: module.optimizers().optimizer.shrink(),
        lambda module: module.trainer.optimizers[0].shrink(),
        lambda module: module.trainer.strategy.optimizers[0].shrink(),
        lambda module: module.lr_schedulers().optimizer.shrink(),
        lambda module: module.trainer.lr_scheduler_configs[0].scheduler.step(),
        lambda module: (group := module.optimizers().param_groups[0]).update(lr=0.9 * group["lr"]),
        lambda module: module.trainer.lightning_module.net[0].bias.data.add_(
            0 * module.lr_schedulers().get_last_lr()[0] + module.training
        ),
    ],
)
def test_the_monitors_never_reach_the_real_optimiser_or_scheduler(meddle):
    """With a step that no worker can run, so that nothing but the stand-ins protects them."""

    class Meddling(Net):
        def __init__(self):
            super().__init__()
            self.stream = (step for step in range(10**6))

        def training_step(self, batch, batch_idx):
            next(self.stream)
            meddle(self)
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            optimizer = Averaging(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    monitor, plain, watched = GapMonitor(), seeded(Meddling), seeded(Meddling)
    rates = []
    for model, callbacks in [(plain, []), (watched, [monitor, WeightTracker()])]:
        torch.manual_seed(0)
        rates.append(fit(model, callbacks, val=loader(seed=1)).optimizers[0].param_groups[0]["lr"])
    assert same_weights(plain, watched)
    assert rates[0] == rates[1]
    assert all(gap == gap for gap in monitor.gaps)
    assert monitor.epochs == [1, 2]
