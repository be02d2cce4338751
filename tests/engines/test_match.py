import numpy as np

from gencallbacks._engines.match import drift, strays

START = {"w": np.zeros(4), "b": np.zeros(4), "c": np.zeros(4)}


def moved(**off):
    return {name: np.ones(4) + off.get(name, 0) for name in START}


def test_a_tensor_may_be_off_by_two_percent_of_its_move():
    assert [strays(moved(), moved(w=size), START, {}) for size in (0.019, 0.021, np.nan)] == ["", "w", "w"]


def test_it_may_also_be_off_by_three_times_its_drift_or_the_usual_one():
    drifts = drift(moved(), moved(w=0.1, b=0.01, c=0.001), START)
    assert [strays(moved(), moved(w=size), START, drifts) for size in (0.31, 0.33)] == ["", "w"]
    assert [strays(moved(), moved(c=size), START, drifts) for size in (0.049, 0.051)] == ["", "c"]


def test_a_trial_that_differs_only_in_imaginary_parts_does_not_match():
    expected, found = ({"w": np.array([value], np.complex64)} for value in (1 + 1j, 1 - 1j))
    assert strays(expected, found, {"w": np.zeros(1, np.complex64)}, {}) == "w"
