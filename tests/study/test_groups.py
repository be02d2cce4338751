"""With `groups`, whole groups are trained on or held out, and count as one example each."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.dummy import DummyRegressor
from torch.utils.data import DataLoader, Subset, TensorDataset

from experiments import leaks
from gencallbacks import GeneralizationCallback, SetupError, Study, measure_learner
from tests.support.training import Net, blobs, fit, loader, measure, runs_of, seeded, seen_by_copies

IDS = np.random.default_rng(0).permutation(np.repeat(np.arange(16), [1, 7, 3, 5] * 4))


@pytest.mark.slow
@pytest.mark.parametrize("kind", leaks.MENDED)
def test_near_equal_rows_with_random_labels_give_the_gap_on_new_groups(kind, tmp_path):
    report = leaks.study(kind, 100, tmp_path / "out")
    assert (report.n, report.unit, report.checks[0].passed) == (25, "groups", True)
    assert 0.2 < report.gap.low < 0.5 - report.train_loss.value < report.gap.high
    # Its 800 held-out rows are 100 groups, whose labels are coins.
    assert report.model_gap.high - report.model_gap.value > 1.96 * 0.5 / np.sqrt(200)
    assert report.bounds["f_cmi"].status == "unavailable"


def test_a_groups_loss_is_the_mean_of_its_rows_and_each_row_is_listed():
    y = np.arange(64.0)
    zero = DummyRegressor(strategy="constant", constant=0)
    report = measure_learner(zero, y[:, None], y, runs=12, groups=IDS, loss_range=(0, 64**2), out="out")
    assert report.heldout_loss.value == pytest.approx(np.mean([np.mean(y[id_ == IDS] ** 2) for id_ in range(16)]))
    assert {example.index: example.loss_with for example in report.examples} == dict(enumerate(y**2))
    assert len({(IDS[example.index], example.runs_with) for example in report.examples}) == 16


@pytest.mark.slow
def test_each_copy_sees_eight_whole_groups_once_per_epoch():
    def epoch(trainer, module):
        return [int(index) for batch in trainer.train_dataloader for index in batch[2]]

    data = TensorDataset(*blobs().tensors, torch.arange(64))
    _, copies = seen_by_copies(epoch, train=DataLoader(data, 5, shuffle=True), groups=IDS, seed=1)
    assert len({len(rows) for rows in copies}) > 1
    for rows in copies:
        assert len(set(IDS[rows])) == 8
        assert sorted(rows) == np.flatnonzero(np.isin(IDS, IDS[rows])).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "ids"), [("loop", IDS), ("stacked", np.arange(64) // 4)])
def test_fast_engines_train_groups_as_plain_fits_do(engine, ids):
    fast, plain = (measure(groups=ids, engine=name, out=name, checkpoints=2) for name in (engine, "lightning"))
    assert fast.report.engine == engine
    assert runs_of(fast.out)[1].final["rows/score"] == pytest.approx(
        runs_of(plain.out)[1].final["rows/score"], abs=1e-3
    )
    assert [point.epoch for point in fast.report.curve] == [2] * len(fast.report.curve)


@pytest.mark.slow
def test_ids_may_be_names_or_those_of_the_data_before_a_split():
    kept = np.flatnonzero(IDS > 1)
    train = DataLoader(Subset(blobs(), kept.tolist()), 16, shuffle=True)
    names, whole = pd.Series([f"patient {id_}" for id_ in IDS[kept]]), torch.tensor(IDS)
    first, second = (measure(train=train, groups=groups, checkpoints=[1]).report for groups in (names, whole))
    assert (first.n, len(first.curve)) == (7, 2)
    assert first.settings["groups"] == second.settings["groups"] == 14
    assert {example.source_index for example in second.examples} == set(kept)


@pytest.mark.slow
def test_other_groups_are_another_study():
    measure(groups=IDS, out="out")
    with pytest.raises(SetupError, match="differs in its"):
        measure(groups=IDS[::-1], out="out")


@pytest.mark.slow
def test_a_launcher_gets_whole_groups():
    study = Study("out", blobs(), runs=4, groups=IDS, checkpoints=0, strict=True)
    for i in reversed(range(len(study))):
        rows = study.subset(i).indices
        assert sorted(rows) == np.flatnonzero(np.isin(IDS, IDS[rows])).tolist()
        fit(seeded(), [study.recorder(i)], DataLoader(study.subset(i), 16))
    report = study.finish(Net())
    assert (report.n, report.runs, len(report.examples)) == (8, 4, 64)
    assert report.layers[0].information.value is not None
    assert runs_of("out")[0].witnesses["net.0"].shape == (3, 8, 2)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("patient", "must be a list or array"),
        (np.zeros((4, 2)), "must be flat"),
        ([1, None], "no id at index 1"),
        (np.array([1, 2, np.nan]), "no id at index 2"),
        (pd.Series(["a", None], dtype="string"), "no id at index 1"),
    ],
)
def test_what_is_no_list_of_ids_is_refused_at_once(groups, message):
    with pytest.raises(SetupError, match=message):
        GeneralizationCallback(groups=groups)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": IDS[:60]}, "60 ids and the training set has 64"),
        ({"groups": np.zeros(64)}, r"1 group\(s\)"),
        ({"groups": IDS, "n": 9}, "half of the 16 training groups"),
    ],
)
def test_groups_that_do_not_fit_the_data_are_refused_before_training(options, message):
    module = seeded()
    with pytest.raises(SetupError, match=message):
        measure(module, loader(), **options)
    assert module.trainer.global_step == 0
