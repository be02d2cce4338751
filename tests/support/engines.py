import numpy as np
import pytest

from gencallbacks._store.store import Store


def assert_same_study(first, second, tolerance=1e-4):
    """Every training has the same coins, and to rounding error the same weights, trajectory and checkpoints."""
    ours, theirs = ({(r.kind, r.run): r for r in Store(each.out).read_all()[1]} for each in (first, second))
    assert ours.keys() == theirs.keys()
    assert len(ours) >= 5
    for key, record in ours.items():
        other = theirs[key]
        assert np.array_equal(record.coins, other.coins)
        assert record.epochs == other.epochs
        assert set(record.earlier) == set(other.earlier)
        for group in ("weights", "trajectory"):
            for name, array in getattr(record, group).items():
                assert getattr(other, group)[name] == pytest.approx(array, abs=tolerance), (key, name)
        for name in (name for name in record.earlier if "weights" in name):
            assert other.earlier[name] == pytest.approx(record.earlier[name], abs=tolerance)
