import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from experiments.learners import PLANTED, Planted, channel_capacity, indices, planted_loss
from gencallbacks import Study, load_report
from gencallbacks._cli.main import main
from tests.support.training import Net, blobs, files_of, fit, same_weights, seeded


def study(out="study", **options):
    return Study(out, blobs(), **{"runs": 4, "checkpoints": 0, "strict": True, **options})


def launch(i, kind=Net, out="study", **options):
    """As a process of its own would: with its own Study, and its own random initialisation."""
    mine, model = study(out, **options), kind()
    fit(model, [mine.recorder(i)], DataLoader(mine.subset(i), 16, shuffle=True))
    return model


@pytest.mark.slow
def test_runs_in_any_order_give_the_same_report(isolation):
    for out, order in [("forward", [0, 1, 2, 3, 4, 5]), ("backward", [5, 3, 4, 0, 2, 1])]:
        torch.manual_seed(0)
        for i in order:
            launch(i, out=out, twins=1, checkpoints=[1])
        main(["report", out])
    assert load_report("forward") == load_report("backward")
    assert load_report("forward").transport.upper.value > 0
    assert not list(study("backward", twins=1, checkpoints=[1]).out.glob("waiting/*"))


@pytest.mark.slow
def test_report_merges_whatever_has_finished():
    for i in (2, 0, 7, 5, 4):
        launch(i, runs=8)
    assert len(study(runs=8)) == 9
    assert [i for i in range(9) if study(runs=8).done(i)] == [0, 2, 4, 5, 7]
    main(["report", "study"])
    assert load_report("study").runs == 4
    assert "4 of 8 runs are finished." in load_report("study").notes


@pytest.mark.slow
def test_finish_probes_the_runs_that_wait(monkeypatch):
    for i in range(1, 5):
        launch(i)
    with pytest.raises(ValueError, match="Run 0"):
        study().finish(Net())
    with monkeypatch.context() as patched:
        patched.setattr("gencallbacks._study.external._Measurer.probed_records", lambda *_: (each for each in ()))
        launch(0)
    main(["report", "study"])
    assert any("4 runs wait" in note for note in load_report("study").notes)
    model = seeded()
    assert study().finish(model).runs == 4
    assert same_weights(model, seeded())


@pytest.mark.slow
def test_a_model_that_cannot_be_copied_is_probed_in_place_and_restored(isolation):
    class Uncopyable(Net):
        def __init__(self):
            super().__init__(net=nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)))
            self.stream = (step for step in range(3))

        def on_train_end(self):
            self.trained = {name: tensor.clone() for name, tensor in self.state_dict().items()}

    models = [launch(i, Uncopyable) for i in range(5)]
    assert all(same_weights(model, model.trained) and model.net[1].training for model in models)
    assert study().finish(Uncopyable()).layers[0].swapped_loss.status == "ok"


@pytest.mark.slow
def test_a_script_that_always_seeds_the_same_still_gives_the_known_answer():
    mine = Study("study", indices(1000).dataset, runs=16, loss_fn=planted_loss, loss_range=(0, 16), strict=True)
    for i in range(len(mine)):
        fit(seeded(Planted, 1000), [mine.recorder(i)], DataLoader(mine.subset(i), 500), max_epochs=1)
    found = mine.finish(Planted(1000)).layers[1].information.value
    assert found == pytest.approx(0.95 * 500 * channel_capacity(PLANTED / 2**0.5), rel=0.15)


@pytest.mark.parametrize(
    "data", [lambda mine: mine.subset(2), lambda mine: blobs(), lambda mine: [(2 * x, y) for x, y in mine.subset(1)]]
)
def test_training_on_other_data_than_the_subset_is_refused(data):
    mine = study()
    with pytest.raises(ValueError, match=r"study\.subset\(i\)"):
        fit(Net(), [mine.recorder(1)], DataLoader(data(mine), 16))


def test_a_study_takes_a_vc_dimension_and_says_that_a_classifier_has_no_use_for_a_loss_range():
    with pytest.warns(UserWarning, match="`loss_range` is not used"):
        models = [launch(i, vc_dimension=8, loss_range=(0, 5)) for i in range(5)]
    report = study().finish(models[0])
    assert (report.bounds["vc"].inputs, report.loss_range) == ({"d": 8, "n": 32}, [0, 1])


def test_runs_of_another_learner_or_plan_are_refused():
    launch(0)
    before = files_of("study")
    with pytest.raises(ValueError, match="differs in its optimiser"):
        launch(1, lambda: Net(lr=0.5))
    with pytest.raises(ValueError, match="differs in its plan"):
        study(seed=1)
    with pytest.raises(ValueError, match="no run 5"):
        study().subset(5)
    assert files_of("study") == before


def test_settings_may_carry_the_runs_number_but_not_differ_otherwise():
    def numbered(i, smoothing=0.0):
        model = Net()
        model.seed, model.folder, model.smoothing = 100 + i, f"logs/{i}", smoothing
        return model

    for i in (0, 1):
        launch(i, lambda i=i: numbered(i))
    with pytest.raises(ValueError, match="differs from the study's first in `smoothing`"):
        launch(2, lambda: numbered(2, smoothing=0.1))
    assert [study().done(i) for i in range(3)] == [True, True, False]
