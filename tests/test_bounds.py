import math

import pytest

from gencallbacks import bounds

ARGUMENTS = {"H": 4, "eta": 0.9, "K": 1.5, "R": 2.0, "information": 300.0, "n": 2000}


def test_contraction_is_the_papers_formula():
    assert bounds.contraction(**ARGUMENTS) == pytest.approx(0.9**2 * math.sqrt(1.5**2 * 2**2 * 300 / 4000))


def test_without_contraction_the_formula_is_the_loss_difference_bound():
    plain = bounds.contraction(H=7, eta=1, K=1, R=2 * 3, information=50, n=400)
    assert plain == pytest.approx(bounds.loss_information(information=50, n=400, B=3)) == pytest.approx(1.5)


def test_infinite_information_gives_no_guarantee():
    assert bounds.contraction(**{**ARGUMENTS, "K": 0, "information": math.inf}) == math.inf


@pytest.mark.parametrize(
    ("name", "value"),
    [("eta", 0), ("eta", 1.1), ("eta", math.nan), ("information", -1), ("n", 0), ("K", -1), ("H", -1)],
)
def test_nonsense_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        bounds.contraction(**{**ARGUMENTS, name: value})
