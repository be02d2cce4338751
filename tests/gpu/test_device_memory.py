"""While the user's fit runs, nothing of ours holds memory of the GPU that it could need."""

import gc

import lightning.pytorch as L
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks import GapMonitor, SetupError
from gencallbacks._workers import serve
from gencallbacks._workers.worker import Worker
from tests.support.reporting import heard, is_copy, tell
from tests.support.training import Net, around, fit, loader, measure, seeded, small

pytestmark = pytest.mark.slow


def wide():
    return around(lambda: nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 512), nn.Linear(512, 3)))


def on(gpu, **options):
    return {"accelerator": gpu, "devices": 1, **options}


def peak(simulator, train):
    gc.collect()
    simulator.peak[0] = simulator.allocated[0]
    train()
    return simulator.peak[0]


def test_the_users_process_needs_no_more_than_without_the_callbacks(gpu, simulator):
    def train(*callbacks):
        return peak(simulator, lambda: fit(wide(), callbacks, val=loader(seed=1), **on(gpu)))

    monitor, study = GapMonitor(), small()
    assert train(study, monitor) <= train() + 2**12
    assert (study.report.runs, monitor.epochs) == (4, [1, 2])


def test_no_worker_that_has_opened_the_gpu_lives_while_the_user_trains(gpu):
    class Watching(Net):
        def on_train_batch_start(self, *args):
            tell(
                (
                    is_copy(self.trainer),
                    psutil.Process().pid,
                    [each.pid for each in psutil.Process().children(recursive=True)],
                )
            )

    with heard() as told:
        measure(seeded(Watching), trainer=on(gpu))
    beside_the_user = {pid for copy, _, children in told if not copy for pid in children}
    assert told[0][0]
    assert told[0][1] not in beside_the_user
    assert told[-1][1] in beside_the_user


def test_the_monitor_gives_its_worker_up_if_the_gpu_is_crowded(gpu, simulator, monkeypatch):
    x = torch.randn(64, 8)
    data, ended, release = DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), 32), [], Worker.release
    monkeypatch.setattr(Worker, "release", lambda worker: ended.append(worker.holds_gpu) or release(worker))
    simulator.capacity = int(1.15 * peak(simulator, lambda: fit(wide(), [], data, **on(gpu))))
    fit(wide(), [monitor := GapMonitor()], data, loader(32, seed=1), **on(gpu))
    assert ([abs(gap) <= 1 for gap in monitor.gaps], ended) == ([True] * 2, [True] * 3)


@pytest.mark.main_path
def test_a_copy_that_has_no_room_beside_the_fit_is_tried_after_it(gpu, simulator_in_workers):
    simulator_in_workers["capacity"] = 2**21
    freeing = L.callbacks.LambdaCallback(on_train_end=lambda *_: simulator_in_workers.clear())
    study = measure(wide(), val=loader(seed=1), others=[freeing], trainer=on(gpu))
    assert (study.report.runs, study.report.model.n) == (4, 64)
    assert "out of memory" in (study.out / "errors.log").read_text()
    assert not any("out of memory" in note for note in study.report.notes)


def test_a_gpu_that_admits_one_process_is_named_before_training_and_still_scores(gpu, in_workers):
    def busy(device):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    in_workers(serve.torch.cuda, "set_device", busy)
    with pytest.raises(SetupError, match=r"busy or unavailable.*admits only one process"):
        measure(model := seeded(), trainer=on(gpu))
    assert model.trainer.global_step == 0
    assert measure(val=loader(seed=1), runs=0, trainer=on(gpu)).report.model.gap.status == "ok"
