"""eta as the reports measure it, beside what it would be if each layer's activations were whitened first.

Usage: python -m experiments.whitening DATA
"""

import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn

from experiments.learners import Funnel, bits
from experiments.tables import markdown
from gencallbacks._estimators.knn import distances, ross_distance_terms
from gencallbacks.data import Images
from gencallbacks.models import CNN, MLP

EXAMPLES = 2000
Transform = Callable[[np.ndarray], np.ndarray]


def whitened(points: np.ndarray, most: int | None = None) -> np.ndarray:
    """The points along their first `most` principal axes, each scaled to one variance. Flat axes are left out."""
    scores, spreads, _ = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    return scores[:, spreads > 1e-5 * spreads[0]][:, :most]


def informations(net: nn.Sequential, x: Tensor, transform: Transform) -> list[float]:
    """J_0 to J_H in nats, with the reports' cells and estimator, after `transform` of each T_l."""
    places = [index for index, part in enumerate(net) if list(part.parameters())]
    with torch.no_grad():
        chain = [transform(net[:place](x).flatten(1).double().numpy()) for place in (*places, len(net))]
    cells, rng = KMeans(64, n_init=3, random_state=0).fit_predict(chain[0]), np.random.default_rng(0)
    return [float(ross_distance_terms(cells, distances(points), k=3, rng=rng).mean()) for points in chain]


def scaled_layer(width: int) -> tuple[nn.Sequential, Tensor]:
    """An invertible layer, which loses nothing, with scales from 1 to 2^-7."""
    layer = nn.Linear(width, width, bias=False)
    layer.weight.data = torch.diag(0.5 ** torch.linspace(0, 7, width))
    return nn.Sequential(layer), torch.randn(EXAMPLES, width)


def trained(model: MLP | CNN, data: Images) -> tuple[nn.Sequential, Tensor]:
    data.setup("fit")
    optimizer, loader = model.configure_optimizers(), data.train_dataloader()
    for _ in range(20):
        for batch in loader:
            optimizer.zero_grad()
            model.training_step(batch, 0).backward()
            optimizer.step()
    return model.net, torch.cat([x for x, _ in loader])


def _cell(nats: Sequence[float]) -> str:
    """Each layer's eta, or a dash where next to nothing enters it, and then J_0."""
    etas = (f"{after / before:.2f}" if before > 0.05 else "-" for before, after in pairwise(nats))
    return f"{', '.join(etas)} ({nats[0]:.2f})"


def main(data: Path) -> None:
    torch.manual_seed(0)
    cases = {
        "scaled layer, 8 wide": scaled_layer(8),
        "scaled layer, 48 wide": scaled_layer(48),
        "funnel": (Funnel().net, bits(EXAMPLES).dataset.tensors[0]),
        "MNIST": trained(MLP(), Images("mnist", root=str(data), size=EXAMPLES, test_size=2)),
        "CIFAR-10": trained(CNN(), Images("folder", root=str(data / "cifar10-jpeg"), size=EXAMPLES, test_size=2)),
    }
    transforms: dict[str, Transform] = {
        "as reported": lambda points: points,
        "whitened": whitened,
        "whitened, 32 axes": lambda points: whitened(points, 32),
    }
    rows = ([name, *(_cell(informations(*case, each)) for each in transforms.values())] for name, case in cases.items())
    markdown(["each layer's eta (J_0)", *transforms], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
