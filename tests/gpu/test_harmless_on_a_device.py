"""The promise of docs/reference/safety.md holds on a GPU as on the CPU."""

import pytest

from tests.support.hostile import assert_harmless

pytestmark = [pytest.mark.slow, pytest.mark.main_path]


def test_no_route_leads_from_a_copy_to_the_users_work(gpu, tmp_path, monkeypatch):
    assert_harmless(gpu, tmp_path, monkeypatch)
