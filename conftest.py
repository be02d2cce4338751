import pytest

from tests.support.pretrained import skip_without_weights


@pytest.fixture(autouse=True)
def _doctests_own_folder(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """The examples in docstrings store studies, which must not land in the checkout."""
    if isinstance(request.node, pytest.DoctestItem):
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))
        if request.node.name.endswith("Pretrained"):
            skip_without_weights()
