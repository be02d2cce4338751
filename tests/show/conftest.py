import pytest

from tests.support.reports import pictured


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """The folder of the one trained study that the tests of the displays share. Copy it before writing to it."""
    return pictured(out=tmp_path_factory.mktemp("pictured")).out
