import math

import pytest
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks import GapMonitor
from tests.support.training import Net, blobs, error_rate, fit, loader, seeded


def test_the_gap_is_that_of_both_sides_in_eval_mode():
    model = seeded(
        net=nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(0.5), nn.ReLU(), nn.Linear(64, 3))
    )
    monitor = GapMonitor(every_n_epochs=5)
    trainer = fit(model, [monitor], loader(), loader(90, seed=1, shuffle=False), max_epochs=10)
    direct = error_rate(model, blobs(90, seed=1)) - error_rate(model, blobs())
    assert monitor.epochs == [5, 10]
    assert monitor.gaps[-1] == pytest.approx(direct)
    assert float(trainer.callback_metrics["generalization/monitor/gap"]) == pytest.approx(direct)
    assert direct > 0.1


def test_max_examples_are_drawn_at_random_from_sorted_data():
    x, y = blobs(600).tensors
    ordered, monitor = (
        TensorDataset(x[y.argsort()], y.sort().values),
        GapMonitor(max_examples=150, loss_fn=lambda m, b: b[1]),
    )
    fit(Net(), [monitor], DataLoader(ordered, 100), loader(seed=1), max_epochs=1)
    assert monitor.train_losses[0] == pytest.approx(1, abs=0.2)
    assert (150 * monitor.train_losses[0]) == pytest.approx(round(150 * monitor.train_losses[0]))


def test_without_held_out_data_it_refuses_before_training():
    with pytest.raises(ValueError, match="test_loader"):
        fit(Net(), [GapMonitor()])


def test_a_failure_in_mid_training_does_not_end_the_training():
    def fragile(module, batch):
        return batch[1] / (1 // (module.current_epoch != 1))

    monitor = GapMonitor(loss_fn=fragile)
    with pytest.warns(UserWarning, match="no gap for this epoch.*ZeroDivisionError"):
        trainer = fit(Net(), [monitor], val=loader(seed=1), max_epochs=3)
    assert trainer.current_epoch == 3
    assert [math.isnan(gap) for gap in monitor.gaps] == [False, True, False]


def test_a_module_may_collect_many_losses_with_their_graphs():
    class Collecting(Net):
        def on_before_backward(self, loss):
            self.losses = [*getattr(self, "losses", []), loss]

    monitor = GapMonitor()
    fit(Collecting(), [monitor], loader(300, batch_size=1), loader(seed=1), max_epochs=1)
    assert monitor.epochs == [1]
