"""Other people's libraries, each with the one line added. Usage: python -m experiments.libraries [NAME ...]

Each trains a small model as its own tutorial does. The held-out loss that the report gives for that model must agree
with one that is computed from the library's predictions, or else the report must say why it has none.
`make libraries` installs them in an environment of their own.
"""

import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as L
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from experiments.learners import QUIET
from gencallbacks import GeneralizationCallback, load_report

_TOLERANCE = 1e-3
_PAST, _AHEAD = 12, 4


def series(count: int = 24, length: int = 24) -> pd.DataFrame:
    rng, time = np.random.default_rng(0), np.arange(length)
    waves = [np.sin(time / 2 + rng.uniform(0, 6)) + rng.normal(0, 0.2, length) for _ in range(count)]
    return pd.concat(
        [pd.DataFrame({"unique_id": str(index), "ds": time, "y": wave}) for index, wave in enumerate(waves)],
        ignore_index=True,
    )


def forecasting(kind: str, callback: GeneralizationCallback) -> float:
    import pytorch_forecasting as pf

    data, lengths = series(), {"max_encoder_length": _PAST, "max_prediction_length": _AHEAD}
    columns = {"time_idx": "ds", "target": "y", "group_ids": ["unique_id"], "time_varying_unknown_reals": ["y"]}
    train = pf.TimeSeriesDataSet(data[data.ds <= data.ds.max() - _AHEAD], **columns, **lengths)
    heldout = pf.TimeSeriesDataSet.from_dataset(train, data, predict=True, stop_randomization=True)
    sizes = {"NBeats": {"widths": [8, 16]}}.get(kind, {"hidden_size": 8})
    model = getattr(pf, kind).from_dataset(train, learning_rate=0.01, **sizes)
    loaders = train.to_dataloader(train=True, batch_size=32), heldout.to_dataloader(train=False, batch_size=64)
    trainer = L.Trainer(max_epochs=2, gradient_clip_val=0.1, callbacks=[callback], **QUIET)
    trainer.fit(model, *loaders)
    return trainer.validate(model, loaders[1], verbose=False)[0]["val_loss"]


def neuralforecast(callback: GeneralizationCallback) -> None:
    """It trains on the start of each series and validates on its end, so no example is held out."""
    from neuralforecast import NeuralForecast
    from neuralforecast.models import NBEATS

    sizes = {"mlp_units": 3 * [[16, 16]], "windows_batch_size": 64, "batch_size": 16, "val_check_steps": 5}
    model = NBEATS(_AHEAD, _PAST, max_steps=10, callbacks=[callback], **sizes, **QUIET)
    NeuralForecast([model], freq=1).fit(series(48), val_size=_AHEAD)


def darts(callback: GeneralizationCallback) -> float:
    from darts import TimeSeries
    from darts.models import NBEATSModel

    waves = [TimeSeries.from_values(each.y.to_numpy("float32")) for _, each in series(48, 20).groupby("unique_id")]
    train, heldout = waves[:24], [wave[: _PAST + _AHEAD] for wave in waves[24:]]
    sizes = {"num_stacks": 2, "layer_widths": 16, "num_layers": 2}
    arguments = {key: value for key, value in QUIET.items() if key != "enable_checkpointing"}
    model = NBEATSModel(_PAST, _AHEAD, n_epochs=2, pl_trainer_kwargs={"callbacks": [callback], **arguments}, **sizes)
    model.fit(train, val_series=heldout)
    predicted = model.predict(_AHEAD, [wave[:_PAST] for wave in heldout])
    return np.mean(
        [(ours.values() - wave[_PAST:].values()) ** 2 for ours, wave in zip(predicted, heldout, strict=True)]
    )


class Segmenter(L.LightningModule):
    def __init__(self) -> None:
        import segmentation_models_pytorch as smp

        super().__init__()
        self.net = smp.Unet("tu-test_resnet", encoder_depth=3, encoder_weights=None, decoder_channels=(16, 8, 8))
        self.loss = smp.losses.DiceLoss(smp.losses.BINARY_MODE)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


def segmentation(callback: GeneralizationCallback) -> float:
    """A third of the masks is empty."""
    masks = F.interpolate((torch.rand(96, 1, 4, 4) > 0.6).float(), 16) * (torch.rand(96, 1, 1, 1) > 1 / 3)
    images, model = masks + torch.randn(96, 3, 16, 16), Segmenter()
    train, heldout = TensorDataset(images[:64], masks[:64]), TensorDataset(images[64:], masks[64:])
    trainer = L.Trainer(max_epochs=2, callbacks=[callback], **QUIET)
    trainer.fit(model, DataLoader(train, 16, shuffle=True), DataLoader(heldout, 16))
    with torch.no_grad():
        return np.mean([float(model.eval().training_step(batch, 0)) for batch in DataLoader(heldout)])


def chemprop(callback: GeneralizationCallback) -> float:
    from chemprop import data, models, nn

    ends = ("O", "N", "Cl", "F", "S", "C=O", "C#N", "Br")
    smiles = [f"{start}{'C' * length}{end}" for start in ("", "O", "N") for length in range(2, 6) for end in ends]
    points = [
        data.MoleculeDatapoint.from_smi(each, np.array([len(each) / 5])) for each in np.random.permutation(smiles)
    ]
    train, heldout = data.MoleculeDataset(points[:64]), data.MoleculeDataset(points[64:])
    head = nn.RegressionFFN(input_dim=16, hidden_dim=16)
    model = models.MPNN(nn.BondMessagePassing(d_h=16), nn.MeanAggregation(), head, batch_norm=True, warmup_epochs=1)
    loaders = data.build_dataloader(train, 16), data.build_dataloader(heldout, 16, shuffle=False)
    trainer = L.Trainer(max_epochs=3, callbacks=[callback], **QUIET)
    trainer.fit(model, *loaders)
    return np.mean((torch.cat(trainer.predict(model, loaders[1])).numpy() - heldout.Y) ** 2)


def tabular(callback: GeneralizationCallback) -> float:
    from pytorch_tabular import TabularModel, config
    from pytorch_tabular.models import CategoryEmbeddingModelConfig

    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=300), "b": rng.normal(size=300), "c": rng.choice(list("xyz"), 300)})
    table["y"] = (table.a + (table.c == "x") + rng.normal(size=300) > 0).astype(int)
    model = TabularModel(
        data_config=config.DataConfig(["y"], ["a", "b"], ["c"]),
        model_config=CategoryEmbeddingModelConfig("classification", layers="16-8", learning_rate=0.01),
        optimizer_config=config.OptimizerConfig(),
        trainer_config=config.TrainerConfig(32, max_epochs=3, progress_bar="none"),
        verbose=False,
    )
    model.fit(table[:200], table[200:], callbacks=[callback])
    return np.mean(model.predict(table[200:]).y_prediction != table.y[200:])


class FineTuned(L.LightningModule):
    def __init__(self, name: str) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.net = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2, num_hidden_layers=1).train()
        self.net.base_model.embeddings.requires_grad_(False)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        return self.net(**batch).loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.net(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self) -> dict[str, Any]:
        from transformers import get_linear_schedule_with_warmup

        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 2e-4)
        schedule = get_linear_schedule_with_warmup(optimizer, 1, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def hugging_face(callback: GeneralizationCallback) -> float:
    """Tells whether a list of words has more colours than animals."""
    from transformers import AutoTokenizer, DataCollatorWithPadding

    name, rng = "sentence-transformers/all-MiniLM-L6-v2", np.random.default_rng(0)
    words = np.array(["red", "green", "blue", "white", "pink", "dog", "cat", "horse", "bird", "fish"])
    tokenizer, drawn = (
        AutoTokenizer.from_pretrained(name),
        [rng.integers(10, size=rng.integers(4, 8)) for _ in range(96)],
    )
    rows = [{**tokenizer(" ".join(words[each])), "label": int(np.mean(each < 5) > 0.5)} for each in drawn]
    model, loader = FineTuned(name), partial(DataLoader, batch_size=16, collate_fn=DataCollatorWithPadding(tokenizer))
    L.Trainer(max_epochs=2, callbacks=[callback], **QUIET).fit(
        model, loader(rows[:64], shuffle=True), loader(rows[64:])
    )
    with torch.no_grad():
        wrong = [model.net.eval()(**batch).logits.argmax(1) != batch["labels"] for batch in loader(rows[64:])]
    return float(torch.cat(wrong).float().mean())


LIBRARIES: dict[str, Callable[[GeneralizationCallback], float | None]] = {
    "tft": partial(forecasting, "TemporalFusionTransformer"),
    "n-beats": partial(forecasting, "NBeats"),
    "deepar": partial(forecasting, "DeepAR"),
    "neuralforecast": neuralforecast,
    "darts": darts,
    "segmentation": segmentation,
    "chemprop": chemprop,
    "tabular": tabular,
    "hugging-face": hugging_face,
}


def outcome(name: str) -> tuple[bool, str]:
    """Whether the report is right, and what it says."""
    L.seed_everything(0, verbose=False)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        direct = LIBRARIES[name](GeneralizationCallback())
        # Some libraries copy the callbacks that they are given.
        (study,) = (each.parent for each in Path().rglob("report.json"))
        report = load_report(study)
    gap = report.model.gap
    runs = f"{report.runs} runs, held out {report.heldout_loss.value or report.heldout_loss.note}"
    runs += "".join(f"; {check.note}" for check in report.checks if check.passed is False)
    if direct is None:
        return gap.value is None and "training examples" in gap.note, f"no gap: {gap.note} {runs}"
    agrees = gap.heldout_loss is not None and abs(gap.heldout_loss - direct) <= _TOLERANCE * abs(direct)
    return agrees and report.runs > 0, f"held-out loss {gap.heldout_loss or gap.note}, directly {direct:.6g}; {runs}"


if __name__ == "__main__":
    lines = []
    for library in sys.argv[1:] or LIBRARIES:
        try:
            is_right, text = outcome(library)
        except Exception as error:
            traceback.print_exc()
            is_right, text = False, repr(error)
        lines.append(f"{'pass' if is_right else 'FAIL'} {library}: {text}")
        print(lines[-1], flush=True)
    print(*lines, sep="\n")
    sys.exit(any(line.startswith("FAIL") for line in lines))
