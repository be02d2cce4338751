import pytest

from gencallbacks import GeneralizationWarning
from tests.show.planted import Refusing
from tests.support.training import measure


def test_a_warning_spells_out_the_escape_codes_of_a_folder_and_of_an_error():
    with pytest.warns(GeneralizationWarning) as warned:
        measure(out="run\x1b[2J", trainer={"logger": Refusing("csv")})
    (message,) = [str(each.message) for each in warned if "did not take it" in str(each.message)]
    assert r"run\x1b[2J" in message
    assert r"\x1b]0;title\x07" in message
    assert message.isprintable()
