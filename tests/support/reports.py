"""Small studies for the tests of the displays and the commands."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from gencallbacks import load_report
from gencallbacks._report.parts import Contraction, Exposed, Layer, ModelLayer, PredictionCost, Privacy
from gencallbacks._report.quantity import Bound, Exposure, Quantity
from gencallbacks._show.earlier import without_earlier
from gencallbacks.data import ThresholdData
from tests.support.stores import RELEASED
from tests.support.training import around, measure

HOSTILE = ["<script>document.title='x'</script>", "=1+1", "<a href='x'>$\\y$"]
# Overrides for configs/toy.yaml. Trying the other engines, and scoring the whole test set, would take most of the time.
QUICK_TOY = ["--generalization.engine=lightning", "--data.class_path=tests.support.reports.FewTestExamples"]


class FewTestExamples(ThresholdData):
    def test_dataloader(self):
        return DataLoader(Subset(super().test_dataloader().dataset, range(50)), 50)


def pictured(**options):
    """A study on noisy images, whose classes and first layer have hostile names."""
    y = torch.arange(160) % 3
    noise = torch.randn(160, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(noise + 0.3 * y[:, None, None, None], y)
    data.classes = HOSTILE
    module = around(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 3)))
    options = {
        "runs": 8,
        "checkpoints": 4,
        "twins": 2,
        "layers": {"</script><b>": ["net.1"], "=1+1": ["net.3"]},
        **options,
    }
    trainer = {"max_epochs": 8, **options.pop("trainer", {})}
    return measure(module, DataLoader(data, 16, shuffle=True), trainer=trainer, **options)


def about(value, margin=0.01, kind=Quantity, **fields):
    return kind(value=value, low=value - margin, high=value + margin, **{"status": "ok", **fields})


def rate(value, **fields):
    """A rate of the audit, which is noise near 1%."""
    return about(value, 0.008, Exposure, null=0.01, status="ok" if value > 0.02 else "noise", **fields)


def released(name="callback"):
    return load_report(RELEASED[f"8f25220/{name}"])


def by_hand(nats=(40, 22, 20, 20), weights=0.31, outputs=0.14, levels=("outputs", "L0", "L0")):
    """A report of today's method, with layers L0, L1, ...

    `nats` is the information in all weights and then after each layer, plus or minus 2. The user's own model has twice
    as much. `weights` and `outputs` are the audit's rates, or None, and `levels` are those of the examples it flags.
    """
    report = without_earlier(released())
    runs, own = _curve(nats, report.n), _curve([2 * each for each in nats], report.model.n)
    weights_of = {name: getattr(report.layers[0], name) for name in ("direct", "transport", "distance")}
    layers = [Layer(**vars(layer), **weights_of) for layer in runs.pop("layers")]
    bounds = {key: bound for key, bound in report.bounds.items() if not bound.earlier_method}
    curve = [
        replace(
            point,
            **{**runs, "bounds": {**point.bounds, **runs["bounds"]}},
            layer_information=[layer.information for layer in layers],
        )
        for point in report.curve
    ]
    cost = PredictionCost(about(0.41), about(0.47), Quantity(reason="it needs 32 twins."))
    on_predictions = about(0.47, 0.07, Bound, loss="soft error", gap=0.44, restates_gap="partly")
    missing = Exposure(reason="the witnesses failed.")
    privacy = Privacy(
        weights=missing if weights is None else rate(weights, at_one_in_1000=about(weights / 2, null=0.001)),
        outputs=missing if outputs is None else rate(outputs),
        audited=192,
        heldout=3000,
        runs=6,
        exposed=[
            Exposed(index=70 + i, source_index=987_650 + i, level=level, false_positive_rate=0.001 * (i + 1))
            for i, level in enumerate(levels)
        ],
    )
    return replace(
        report,
        information=runs["information"],
        information_in_outputs=runs["information_in_outputs"],
        contraction=Contraction(runs["eta"], about(0.6)),
        layers=layers,
        transport=replace(report.transport, predictions=cost),
        bounds={**runs["bounds"], **bounds, "transport_predictions": on_predictions},
        curve=curve,
        model=replace(report.model, **own, privacy=privacy),
        notes=[],
    )


def _curve(nats, n):
    """The fields that follow from the information before and after each layer. Up to 2 nats it is noise."""
    left = [about(each, 2, unit="nats", status="ok" if each > 2 else "noise") for each in nats]
    H = len(nats) - 1

    def eta(before, after, layers=1):
        if left[0].is_noise:
            return Quantity(reason="the information is noise.")
        value = (after.value / before.value) ** (1 / layers)
        return Quantity(value=value, low=value - 0.1, high=min(value + 0.1, 1), status=after.status)

    def formula(kept, eta, role):
        inputs = {"H": H, "eta": eta or 1.0, "KR": 2.0, "information": nats[0], "n": n}
        fields = {"status": kept.status, "loss": "0-1 error", "gap": 0.466, "role": role, "restates_gap": "partly"}
        return about((2 * kept.value / n) ** 0.5, 0.05, Bound, inputs=inputs, **fields)

    overall = eta(left[0], left[-1], H)
    return {
        "information": left[0],
        "information_in_outputs": left[-1],
        "eta": overall,
        "layers": [ModelLayer(f"L{i}", eta(*pair), pair[1]) for i, pair in enumerate(pairwise(left))],
        "bounds": {
            "contraction": formula(left[-1], overall.value, "headline"),
            "no_contraction": formula(left[0], 1.0, "curve"),
        },
    }
