import pytest

from tests.support.hostile import assert_harmless


@pytest.mark.slow
def test_no_route_leads_from_a_copy_to_the_users_work(tmp_path, monkeypatch):
    assert_harmless("cpu", tmp_path, monkeypatch)
