from pathlib import Path

import pytest
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader

from experiments.learners import PLANTED, Planted, channel_capacity, indices, planted_loss
from gencallbacks import SetupError, Study, load_report
from gencallbacks._cli.main import main
from tests.support.training import Net, blobs, files_of, fit, runs_of, same_weights, seeded


def study(out="study", **options):
    return Study(out, blobs(), **{"runs": 4, "checkpoints": 0, "strict": True, **options})


def launch(i, kind=Net, out="study", **options):
    """As a process of its own would: with its own Study."""
    mine, model = study(out, **options), seeded(kind)
    fit(model, [mine.recorder(i)], DataLoader(mine.subset(i), 16, shuffle=True))
    return model


@pytest.mark.slow
def test_runs_in_any_order_give_the_same_report():
    for out, order in [("forward", [0, 1, 2, 3, 4]), ("backward", [4, 2, 3, 0, 1])]:
        for i in order:
            launch(i, out=out, twins=1, checkpoints=[1])
        main(["report", out])
    assert load_report("forward") == load_report("backward")
    assert load_report("forward").transport.upper.value > 0


@pytest.mark.slow
def test_report_merges_whatever_has_finished():
    for i in (2, 7, 5, 4):
        launch(i, runs=8)
    assert len(study(runs=8)) == 8
    assert [i for i in range(8) if study(runs=8).done(i)] == [2, 4, 5, 7]
    main(["report", "study"])
    assert load_report("study").runs == 4
    assert "4 of 8 runs are finished." in load_report("study").notes


@pytest.mark.slow
def test_finish_leaves_its_model_as_it_is_and_refuses_another_one():
    for i in range(4):
        launch(i)
    before = files_of("study")
    for other in (nn.Linear(8, 3), nn.Sequential(nn.Linear(8, 5), nn.ReLU(), nn.Linear(5, 3))):
        with pytest.raises(SetupError, match=r"the weight net\.(0\.)?weight"):
            study().finish(Net(net=other))
    assert files_of("study") == before
    assert study().finish(model := seeded()).runs == 4
    assert same_weights(model, seeded())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pool.safetensors is not used")
def test_a_lost_pool_makes_the_first_run_undone_and_any_run_stores_it_again():
    for i in range(4):
        launch(i)
    whole, runs, file = study().finish(Net()), files_of("study/runs"), Path("study/pool.safetensors")
    for i, lose in [(0, file.unlink), (2, lambda: file.write_bytes(b"damaged"))]:
        lose()
        assert [study().done(i) for i in range(4)] == [False, True, True, True]
        launch(i)
        assert study().finish(Net()) == whole
    assert files_of("study/runs") == runs


@pytest.mark.slow
def test_runs_that_trained_different_layers_keep_the_information_and_say_why_they_have_no_distances():
    class Thawing(Net):
        def __init__(self):
            super().__init__()
            self.net[0].requires_grad_(False)

        def on_train_epoch_start(self):
            self.net[0].requires_grad_(self.current_epoch > 0)

    class StopAtOnce(Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop = True

    mine = study(twins=2, repeats=1, checkpoints=[1])
    for i in range(len(mine)):
        others = [StopAtOnce()] if i in (0, 2) else []
        fit(seeded(Thawing), [mine.recorder(i), *others], DataLoader(mine.subset(i), 16, shuffle=True), max_epochs=3)
    assert [run.layers for run in runs_of("study")] == 2 * [["net.2"], ["net.0", "net.2"]]
    report = mine.finish(Thawing())
    assert [layer.name for layer in report.layers] == ["net.0", "net.2"]
    assert None not in [report.gap.value, report.transport.K.value, *(x.information.value for x in report.layers)]
    for figure in (report.transport.lower, report.transport.R, report.layers[0].direct):
        assert "trained different layers" in figure.reason
    assert sum("trained different layers" in note for note in report.notes) == 1


@pytest.mark.slow
def test_a_model_that_cannot_be_copied_is_measured_in_place_and_restored():
    class Uncopyable(Net):
        def __init__(self):
            super().__init__(net=nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)))
            self.stream = (step for step in range(3))

        def on_train_end(self):
            self.trained = {name: tensor.clone() for name, tensor in self.state_dict().items()}

    models = [launch(i, Uncopyable) for i in range(4)]
    assert all(same_weights(model, model.trained) and model.net[1].training for model in models)
    assert study().finish(Uncopyable()).layers[0].information.value is not None


@pytest.mark.slow
def test_a_script_that_always_seeds_the_same_still_gives_the_known_answer():
    mine = Study("study", indices(1000).dataset, runs=16, loss_fn=planted_loss, loss_range=(0, 16), strict=True)
    for i in range(len(mine)):
        fit(seeded(Planted, 1000), [mine.recorder(i)], DataLoader(mine.subset(i), 500), max_epochs=1)
    found = mine.finish(Planted(1000)).information.value
    assert found == pytest.approx(500 * channel_capacity(PLANTED / 2), rel=0.15)


@pytest.mark.parametrize(
    "data", [lambda mine: mine.subset(2), lambda mine: blobs(), lambda mine: [(2 * x, y) for x, y in mine.subset(1)]]
)
def test_training_on_other_data_than_the_subset_is_refused(data):
    mine = study()
    with pytest.raises(ValueError, match=r"study\.subset\(i\)"):
        fit(Net(), [mine.recorder(1)], DataLoader(data(mine), 16))


def test_a_study_takes_a_vc_dimension_and_says_that_a_classifier_has_no_use_for_a_loss_range():
    with pytest.warns(UserWarning, match="`loss_range` is not used"):
        models = [launch(i, vc_dimension=8, loss_range=(0, 5)) for i in range(4)]
    report = study().finish(models[0])
    assert (report.bounds["vc"].inputs, report.loss_range) == ({"d": 8, "n": 32}, [0, 1])


def test_runs_of_another_learner_or_plan_are_refused():
    launch(0)
    before = files_of("study")
    with pytest.raises(ValueError, match="differs in its optimiser"):
        launch(1, lambda: Net(lr=0.5))
    with pytest.raises(ValueError, match="differs in its plan"):
        study(seed=1)
    with pytest.raises(ValueError, match="no run 4"):
        study().subset(4)
    assert files_of("study") == before


def test_weights_that_the_user_gave_are_never_replaced():
    launch(0)
    given, mine = Net(), study()
    before = {name: tensor.clone() for name, tensor in given.state_dict().items()}
    with pytest.raises(SetupError, match=r"other weights.*seed_everything"):
        fit(given, [mine.recorder(1)], DataLoader(mine.subset(1), 16))
    assert same_weights(given, before)


@pytest.mark.slow
def test_finish_refuses_a_module_whose_settings_or_code_have_changed():
    class Rewritten(Net):
        def forward(self, x):
            return -self.net(x)

    for i in range(4):
        launch(i)
    for other, named in [(Net(lr=0.5), "`lr`"), (Rewritten(), "its code")]:
        with pytest.raises(SetupError, match=named):
            study().finish(other)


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
