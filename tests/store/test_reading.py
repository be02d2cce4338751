"""A record's checksum is tested once for each state of its file."""

import pickle
from unittest.mock import patch

import numpy as np
import pytest

from gencallbacks import GeneralizationWarning
from gencallbacks._store import files
from tests.support.stores import errors, simulated


def test_an_unchanged_record_is_checked_once_and_a_changed_one_again(tmp_path):
    store = simulated(tmp_path, errors(0.2), runs=4)
    with patch.object(files, "checksum", wraps=files.checksum) as checksum:
        assert len(store.read_all()[1]) == len(store.read_all()[1]) == 4
        assert checksum.call_count == 5
    assert len(pickle.dumps(store)) < 2000
    file = tmp_path / "runs/run-002.safetensors"
    (tmp_path / "other").write_bytes(file.read_bytes()[:-1] + b"\x07")
    (tmp_path / "other").replace(file)
    with pytest.warns(GeneralizationWarning, match="checksum"):
        assert [record.job.run for record in store.read_all()[1]] == [1, 3, 4]


def test_a_reader_cannot_change_what_the_next_one_gets(tmp_path):
    store = simulated(tmp_path, errors(0.2), runs=4, extra=lambda trained, rng: {"large": np.ones(10**5)})
    for name in ("score", "large"):
        store.read_all()[1][0].final[name][:] = 0
        assert store.read_all()[1][0].final[name].all()
