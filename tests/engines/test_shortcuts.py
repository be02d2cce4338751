"""Frozen trunks, held data and the faster layout give the study of plain fits, with less work."""

import lightning.pytorch as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from gencallbacks import SetupError
from gencallbacks._engines import choose
from gencallbacks._study import preflight
from gencallbacks._trunk.frozen import FrozenTrunk
from tests.support.engines import assert_same_study, trained
from tests.support.reporting import heard, is_copy, tell
from tests.support.training import Net, blobs, loader, seeded

pytestmark = pytest.mark.slow


class Telling(nn.Linear):
    def forward(self, x):
        tell(len(x))
        return super().forward(x)


class FineTuned(Net):
    def __init__(self):
        trunk = nn.Sequential(Telling(8, 256), nn.ReLU(), nn.Linear(256, 256), nn.BatchNorm1d(256))
        super().__init__(net=nn.Sequential(trunk.requires_grad_(False).eval(), nn.Linear(256, 3)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def patient():
    return [L.callbacks.EarlyStopping("val_loss", patience=100)]


@pytest.mark.parametrize(("engine", "others"), [("loop", list), ("tuned", patient)])
def test_a_frozen_trunk_gives_the_same_study_and_is_not_computed_in_each_epoch(engine, others, in_workers):
    def study(engine, out):
        options = {"others": others(), "trainer": {"max_epochs": 12}, "engine": engine, "out": out}
        with heard() as rows:
            return trained(seeded(FineTuned), loader(256), loader(seed=1), **options), sum(rows)

    fast, few = study(engine, "fast")
    in_workers(preflight, "find_trunk", lambda *_: FrozenTrunk())
    plain, many = study("lightning", "plain")
    assert fast.engine == engine
    assert_same_study(plain, fast)
    # The five copies' steps alone see 12 times 128 examples each.
    assert many - few > 5 * 12 * 128


def test_a_trunk_that_a_later_epoch_unfreezes_is_trained():
    class Unfreezing(FineTuned):
        def on_train_epoch_start(self):
            if self.current_epoch:
                self.requires_grad_(True)

    fast, plain = (trained(seeded(Unfreezing), engine=e, workers=1, out=e) for e in ("workers", "lightning"))
    assert_same_study(plain, fast)


def test_each_worker_gets_what_the_first_has_computed():
    def chunks_computed(workers):
        train, val = loader(256, batch_size=20), loader(seed=1, batch_size=20)
        with heard() as rows:
            trained(seeded(FineTuned), train, val, engine="workers", workers=workers, out=str(workers))
        return rows.count(16)

    assert chunks_computed(2) == chunks_computed(1) > 256 / 16


class Read(Dataset):
    def __init__(self, plain):
        self.plain, self.noise = plain, 0.0

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        tell("read")
        return self.plain[index][0] + self.noise, self.plain[index][1]


def with_dropout():
    return Net(net=nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3)))


def test_a_fit_with_early_stopping_reads_its_examples_once_and_draws_as_before():
    def study(engine):
        train, val = DataLoader(Read(blobs(72)), 16, shuffle=True), DataLoader(Read(blobs(40, seed=1)), 16)
        with heard() as reads:
            options = {"others": patient(), "trainer": {"max_epochs": 10}, "engine": engine, "out": engine}
            return trained(seeded(with_dropout), train, val, **options), len(reads)

    (plain, many), (tuned, few) = study("lightning"), study("tuned")
    assert tuned.engine == "tuned"
    assert_same_study(plain, tuned, tolerance=0)
    assert many - few > 0.8 * 5 * 10 * (36 + 40)


def test_data_that_a_hook_may_change_is_not_held():
    class Curriculum(Net):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.noise = 0.1 * self.current_epoch

    with pytest.raises(SetupError, match="no convolution, frozen trunk or data that could be held"):
        trained(seeded(Curriculum), DataLoader(Read(blobs(72)), 16), engine="tuned")


class Convolving(Net):
    def __init__(self, flatten):
        super().__init__(net=nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Linear(16, 3)))
        self.flatten = flatten

    def forward(self, x):
        return self.net[1](self.flatten(self.net[0](x.view(-1, 2, 2, 2)), self.training))

    def on_train_end(self):
        if is_copy(self.trainer):
            tell(self.net[0].weight.is_contiguous(memory_format=torch.channels_last))


@pytest.mark.parametrize(
    ("flatten", "engine"),
    [
        (lambda x, training: x.flatten(1), "tuned"),
        (lambda x, training: x.view(len(x), -1) if training else x.flatten(1), "lightning"),
    ],
    ids=["reshape", "view while training"],
)
def test_a_fit_with_hooks_gets_the_faster_layout_if_it_works(flatten, engine, monkeypatch):
    monkeypatch.setattr(choose, "_SECONDS_FOR_TRIALS", 0)
    with heard() as layouts:
        found = trained(seeded(Convolving, flatten), out="auto")
    assert (found.engine, layouts[-5:]) == (engine, [engine == "tuned"] * 5)
    assert_same_study(trained(seeded(Convolving, flatten), engine="lightning", out="plain"), found, tolerance=1e-3)
    assert not (found.out / "errors.log").exists()
