"""A model with complex weights has the figures of the same model with each weight stored as a pair of reals."""

import numpy as np
import pytest
import torch
from torch import nn

from gencallbacks import WeightTracker
from gencallbacks._store.codec import without_unsound_arrays
from gencallbacks._store.files import read_record, write_record
from gencallbacks._store.records import SharedStart
from tests.support.training import around, fit, measure, runs_of


class Mixing(nn.Module):
    """A complex linear map with a real gain. Unless `native`, it keeps and hands on pairs of reals."""

    def __init__(self, inputs, outputs, native):
        super().__init__()
        pairs = torch.randn(inputs, outputs, 2) / inputs
        self.native, self.gain = native, nn.Parameter(torch.ones(outputs))
        self.weight = nn.Parameter(torch.view_as_complex(pairs) if native else pairs)

    def forward(self, x):
        x, weight = (x, self.weight) if self.native else map(torch.view_as_complex, (x, self.weight))
        output = self.gain * (x @ weight)
        return output if self.native else torch.view_as_real(output)


class Spectral(nn.Module):
    def __init__(self, native):
        super().__init__()
        self.native, self.first, self.second = native, Mixing(5, 6, native), Mixing(6, 4, native)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = torch.fft.rfft(x)
        x = self.second(self.first(x if self.native else torch.view_as_real(x)))
        return self.head((torch.view_as_real(x) if self.native else x).flatten(1).tanh())


def model(native):
    return around(lambda: Spectral(native))


def figures(report):
    transport = {**vars(report.transport), "predictions": report.transport.predictions.plug_in}
    whole = [*transport.values(), *report.predictors.values(), report.gap]
    layers = [(layer.distance, *vars(layer.transport).values()) for layer in report.layers]
    return [each.value for group in (whole, *layers, vars(report.curve[0].transport).values()) for each in group]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["lightning", "loop"])
def test_a_complex_model_gives_the_figures_of_its_real_twin(engine):
    found, expected = (measure(model(native), engine=engine, checkpoints=[1]) for native in (True, False))
    assert None not in figures(expected.report)
    assert figures(found.report) == pytest.approx(figures(expected.report), rel=2e-3)
    # The real twin's weights pass for matrices, and are whitened in another way.
    ours, theirs = (runs_of(each.out)[0].witnesses for each in (found, expected))
    assert ours["net.head"] == pytest.approx(theirs["net.head"], rel=2e-3, abs=1e-3)
    assert all(ours[name][0].all() for name in ("net.first", "net.second"))


def test_the_tracker_keeps_both_parts_of_a_complex_weight():
    found, expected = WeightTracker(), WeightTracker()
    fit(model(True), [found]), fit(model(False), [expected])
    assert found.weights("net.first").shape == (3, 6 + 2 * 5 * 6)
    assert found.weights("net.first") == pytest.approx(expected.weights("net.first"), abs=1e-5)


@pytest.mark.parametrize("lazy", [False, True])
def test_complex_arrays_of_any_precision_and_shape_are_stored(lazy, tmp_path):
    state = {"one": np.array(1 - 2j, np.complex64), "wide": np.array([[1j, 2], [3, 0.1 + 4j]]).T, "real": np.ones(2)}
    write_record(tmp_path / "start", SharedStart(state), "study")
    stored = read_record(tmp_path / "start", SharedStart, "study", lazy).state
    assert all(
        stored[name].dtype == array.dtype and np.array_equal(stored[name], array) for name, array in state.items()
    )


def test_weights_that_were_stored_as_complex_arrays_are_not_used_since_only_their_real_parts_were_measured():
    arrays = {"score": np.ones(2), "weights/0": np.ones(2, np.complex64), "earlier/1/witness": np.ones(2)}
    header, names = without_unsound_arrays({}, arrays)
    assert names == ["score"]
    assert "imaginary parts" in dict(header["failures"])["weights"]
