"""Stitched scores are those of the model that they stand for, and depend on a run through its first layers alone."""

import copy

import lightning.pytorch as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import TensorDataset, default_collate

from gencallbacks._record import seams, stitch
from gencallbacks._record.choose import choose_scorer
from gencallbacks._record.eval_module import evaluating
from gencallbacks._record.examples import Examples
from gencallbacks._record.layers import find_layers, order_of_use
from gencallbacks._store.obstacles import Obstacle
from gencallbacks._train.weights import state_of, tensors
from tests.support.scoring import WithLoss
from tests.support.training import QUIET, blobs, same_weights

NONE, BYPASSED = Obstacle.NONE, Obstacle.BYPASSED


def classifies(m, x, y):
    return F.cross_entropy(m(x), y)


def module_of(net, loss=classifies):
    module = WithLoss(loss)
    module.net = net
    return module


def stitched(reference, runs, data=None, *, collate=default_collate, patterns=None, sizes=None):
    """The obstacles, each run's stitched scores [layers, examples], and the reference's own scores."""
    data = blobs(200) if data is None else data
    pool, before = Examples(data, np.arange(len(data)), collate, 32, sizes=sizes), copy.deepcopy(reference)
    with evaluating(reference, L.Trainer(**QUIET)) as host:
        scorer = choose_scorer(host, pool, None)
        order = order_of_use(reference, lambda: scorer.read(host, scorer.alone(pool, 0)))
        layers = find_layers(reference, patterns, order=order)
        stitcher = stitch.Stitcher(host, scorer, layers, pool, weights_of(reference))
        scores = [stitcher.scores(host, weights_of(run), pool).reshape(len(layers), -1) for run in runs]
        own = scorer.score(host, pool)["score"]
    assert same_weights(reference, before)
    assert not any("forward" in vars(part) for part in reference.modules())
    return list(stitcher.obstacles), scores, own


def weights_of(module):
    return {name: torch.from_numpy(array) for name, array in state_of(module).items()}


def changed(module, *prefixes):
    """A copy with other values in the tensors whose names start so."""
    other = copy.deepcopy(module)
    for name, tensor in tensors(other).items():
        if name.startswith(prefixes) and tensor.is_floating_point():
            tensor.data += 0.2 * torch.rand_like(tensor)
    return other


def permuted(module, writers, readers):
    """A copy that computes the same, with the channels between these modules in reverse order."""
    other = copy.deepcopy(module)
    for path in writers:
        for tensor in tensors(other.net.get_submodule(path)).values():
            tensor.data = tensor.flip(0) if tensor.ndim else tensor
    for path, channels in readers.items():
        weight = other.net.get_submodule(path).weight
        weight.data = weight.reshape(len(weight), channels, -1).flip(1).reshape(weight.shape)
    return other


def mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.ReLU(inplace=True), nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 3))


def images():
    return TensorDataset(torch.randn(200, 2, 6, 6), torch.arange(200) % 3)


def test_the_map_undoes_a_permutation_of_units_which_a_plain_swap_cannot():
    reference = module_of(mlp())
    run = permuted(permuted(reference, ["0"], {"2": 12}), ["2"], {"4": 6})
    obstacles, (scores,), own = stitched(reference, [run])
    assert obstacles == [NONE] * 3
    assert scores == pytest.approx(np.stack([own] * 3), abs=2e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_is_mapped_over_its_channels_also_when_it_is_flattened(layout, monkeypatch):
    # As wide as the images, so that no size tells the axis. Flattened, it is too wide to be mapped as a whole.
    monkeypatch.setattr(seams, "MOST_CHANNELS", 10)
    first = nn.Conv2d(2, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()
    net = nn.Sequential(*first, nn.Conv2d(6, 5, 3), nn.Tanh(), nn.Flatten(), nn.Linear(80, 3))
    reference = changed(module_of(net), "net.1").to(memory_format=layout)
    run = permuted(permuted(reference, ["0", "1"], {"3": 6}), ["3"], {"6": 5})
    obstacles, (scores,), own = stitched(reference, [run], images())
    assert obstacles == [NONE] * 3
    assert scores == pytest.approx(np.stack([own] * 3), abs=2e-3)


def test_each_row_changes_with_the_layers_up_to_it_and_with_no_other():
    reference = module_of(nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), *mlp()[1:]))
    prefixes = ["net.1.running_mean", "net.3", "net.5"]
    _, scores, own = stitched(reference, [changed(reference, prefix) for prefix in prefixes])
    moved = [[bool(np.abs(row - own).max() > 1e-3) for row in run] for run in scores]
    assert moved == [[True, True, True], [False, True, True], [False, False, True]]


def test_trained_weights_that_are_in_no_layer_stay_the_references():
    reference = module_of(mlp())
    _, (scores,), own = stitched(reference, [changed(reference, "net.0")], patterns=["net.2", "net.4"])
    assert scores == pytest.approx(np.stack([own] * 2), abs=1e-5)


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.c, self.wiring = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), wiring

    def forward(self, x):
        return self.wiring(self, x)[:, :3]


def residual(n, x):
    h = n.a(x).tanh()
    return n.c(h + n.b(h).tanh())


def around_the_middle(n, x):
    h = n.a(x).tanh()
    skipped = 2 * h
    return n.c(n.b(h).tanh() + skipped)


WIRINGS = {
    "towers": (lambda n, x: n.c(n.a(x) * n.b(x)), [BYPASSED, NONE, NONE]),
    "a residual outside of the layer": (residual, [NONE] * 3),
    "a path that leaves before the layer": (around_the_middle, [BYPASSED, NONE, NONE]),
    "a weight used early": (lambda n, x: n.c(n.b(n.a(x) @ n.b.weight)), [Obstacle.USES_LATER_WEIGHTS, NONE, NONE]),
    "a layer that is never called": (lambda n, x: n.c(n.a(x) @ n.b.weight), [Obstacle.NO_INPUT, NONE, NONE]),
    "an input that cannot be written": (
        lambda n, x: n.c(n.b(n.a(x)[:, :1].expand(-1, 8))),
        [Obstacle.STEP_FAILS, NONE, NONE],
    ),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_a_place_is_used_only_if_the_first_layers_act_through_it_alone(name):
    wiring, expected = WIRINGS[name]
    reference = module_of(Wired(wiring))
    obstacles, (scores,), _ = stitched(reference, [changed(reference, "net")])
    assert obstacles == expected
    assert list(np.isnan(scores).all(axis=1)) == [obstacle != NONE for obstacle in expected]


def test_a_residual_connection_outside_of_the_layer_gets_the_mapped_activations_too():
    reference = module_of(Wired(residual))
    _, (scores,), own = stitched(reference, [permuted(reference, ["a"], {})])
    assert scores[0] == pytest.approx(own, abs=2e-3)


def test_a_place_that_is_too_wide_is_left_out(monkeypatch):
    monkeypatch.setattr(seams, "MOST_CHANNELS", 10)
    assert stitched(module_of(mlp()), [])[0] == [Obstacle.TOO_WIDE, NONE, NONE]


class Counting(nn.Linear):
    rows = 0

    def forward(self, x):
        Counting.rows += len(x)
        return super().forward(x)


def test_the_first_layer_runs_twice_per_run_however_many_layers_follow(monkeypatch):
    monkeypatch.setattr(stitch, "_RECORDED_BYTES", 20_000)
    reference, counts = module_of(nn.Sequential(Counting(8, 8), *(nn.Linear(8, 8) for _ in range(6)))), []
    for runs in (1, 2):
        monkeypatch.setattr(Counting, "rows", 0)
        stitched(reference, [reference] * runs)
        counts.append(Counting.rows)
    assert counts[1] - counts[0] == 2 * 200


class Noting(nn.Linear):
    def forward(self, x):
        self.noted = x[:, :1]
        return super().forward(x)


def test_a_layer_that_leaves_something_in_an_attribute_is_run_again():
    net = Wired(lambda n, x: n.c(n.b(n.a(x))) * n.a.noted)
    net.a = Noting(8, 8)
    reference = module_of(net)
    obstacles, (scores,), own = stitched(reference, [permuted(reference, ["a"], {"b": 8})])
    assert obstacles == [NONE] * 3
    assert scores == pytest.approx(np.stack([own] * 3), abs=2e-3)


class Tied(nn.Module):
    """Its head is its embedding."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.head.weight = self.words.weight

    def forward(self, ids):
        real = (ids > 0)[..., None]
        return self.head((self.block(self.words(ids), src_key_padding_mask=ids == 0) * real).sum(1) / real.sum(1))


def longest_first(items):
    items = sorted(items, key=lambda item: -len(item[0]))
    return [pad_sequence([x for x, _ in items], batch_first=True), torch.tensor([y for _, y in items])]


def test_sorted_and_padded_tokens_keep_their_rows_and_a_tied_head_stays_the_references():
    reference = module_of(Tied())
    data = [(torch.randint(1, 9, (3 + row % 4,)), row % 9) for row in range(120)]
    run = copy.deepcopy(reference)
    # The map can undo this for the real tokens, but not if the padding takes part in its fit.
    run.net.words.weight.data[1:] = 1 - 2 * run.net.words.weight[1:]
    run.net.words.weight.data[0] = 5 * torch.randn(8)
    obstacles, (scores,), own = stitched(reference, [run], data, collate=longest_first, patterns=["net.*"])
    assert obstacles == [NONE] * 3
    assert scores[0] == pytest.approx(own, abs=2e-2)
    assert np.abs(scores[2] - own).max() > 1


def test_a_recurrent_layer_takes_in_a_packed_sequence():
    net = Wired(lambda n, x: n.c(n.b(pack_sequence(list(n.a(x))))[1][-1]))
    net.b = nn.GRU(8, 8)
    reference, data = module_of(net), TensorDataset(torch.randn(64, 4, 8), torch.arange(64) % 3)
    obstacles, (scores,), own = stitched(reference, [permuted(reference, ["a"], {})], data)
    assert obstacles == [NONE] * 3
    assert scores[0] == pytest.approx(own, abs=2e-3)


def test_a_loss_that_is_read_example_by_example_is_stitched():
    reference = module_of(mlp(), lambda m, x, y: m(x).square().mean().sqrt())
    obstacles, (scores,), own = stitched(reference, [permuted(reference, ["0"], {"2": 12})], blobs(80))
    assert obstacles == [NONE] * 3
    assert scores == pytest.approx(np.stack([own] * 3), abs=2e-3)


def test_a_groups_score_is_the_mean_of_its_rows():
    reference, sizes = module_of(mlp()), np.array([1, 3, 4, 2] * 20)
    _, (scores,), own = stitched(reference, [reference], sizes=sizes)
    means = [part.mean() for part in np.split(own, np.cumsum(sizes)[:-1])]
    assert scores == pytest.approx(np.stack([means] * 3), abs=1e-5)
