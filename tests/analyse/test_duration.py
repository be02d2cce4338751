import pytest

from gencallbacks._analyse import duration
from gencallbacks._store.records import Manifest

SIZE = {"pairs": 5000, "runs": 16, "layers": 4, "probe_pairs": 2000, "checkpoints": 3, "curve_pairs": 400}


def analysis_seconds(pairs, runs, layers, checkpoints, has_model=False, **others):
    sizes = {"size": 2 * pairs, "n": pairs, "twins": 0, "repeats": 0, "checkpoints": list(range(checkpoints))}
    manifest = Manifest(fingerprint={}, seed=0, **sizes, **others)
    return duration.analysis_seconds(manifest, pairs, runs, layers, has_model=has_model)


@pytest.mark.parametrize("name", SIZE)
def test_a_larger_study_is_projected_to_take_longer(name):
    assert analysis_seconds(**{**SIZE, name: 2 * SIZE[name]}) > analysis_seconds(**SIZE) > 0


def test_no_more_pairs_are_witnessed_than_there_are():
    few = {**SIZE, "pairs": 300}
    assert analysis_seconds(**few) == analysis_seconds(**{**few, "probe_pairs": 300, "curve_pairs": 300})


def test_the_projection_follows_the_machines_speed_and_cores(monkeypatch):
    def on(kernel, threads):
        monkeypatch.setattr(duration, "_kernel_seconds", lambda: kernel)
        monkeypatch.setattr(duration, "threads_for", lambda samples: threads)
        return analysis_seconds(**SIZE)

    assert on(3e-3, 1) == pytest.approx(3 * on(1e-3, 1))
    assert on(1e-3, 1) / 2 < on(1e-3, 2) < on(1e-3, 1)


def test_the_users_own_model_adds_to_the_projection():
    assert analysis_seconds(**SIZE, has_model=True) > analysis_seconds(**SIZE)
