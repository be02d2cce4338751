"""Other networks: the information that is left after each layer, and what one model gives away without any copy.

The text task is to tell from the first line of a docstring which of four installed packages it is from. The pretrained
networks need `timm` and `transformers`, which download their weights once.
"""

import ast
import contextlib
import io
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from experiments.learners import QUIET
from experiments.tables import Row, cell, columns_of, curves, markdown, report_on, where
from gencallbacks import GeneralizationCallback, Report
from gencallbacks._show.panel import Panel

CELLS = [{"network": name} for name in ("resnet-18", "minilm", "lstm")]
PACKAGES = ("scipy", "sklearn", "matplotlib", "pandas")
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_PAIRS, _TOKENS, _WIDTH = 1000, 20, 64
_TOTALS = ("gap", "information", "information_in_outputs", "eta", "contraction", "no_contraction")


class TextClassifier(pl.LightningModule):
    """A linear head on the mean of the tokens' `states`. Token 0 is padding."""

    def __init__(self, width: int, lr: float) -> None:
        super().__init__()
        self.head, self.lr = nn.Linear(width, len(PACKAGES)), lr

    def states(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        real = (batch[0] > 0)[..., None]
        return F.cross_entropy(self.head((self.states(batch[0]) * real).sum(dim=1) / real.sum(dim=1)), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


class MiniLM(TextClassifier):
    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__(384, lr=1e-4)
        self.bert = AutoModel.from_pretrained(_MINILM, add_pooling_layer=False).train()

    def states(self, tokens: Tensor) -> Tensor:
        return self.bert(tokens, attention_mask=tokens > 0).last_hidden_state


class Recurrent(TextClassifier):
    def __init__(self, words: int) -> None:
        super().__init__(_WIDTH, lr=3e-3)
        self.words, self.lstm = nn.Embedding(words, _WIDTH), nn.LSTM(_WIDTH, _WIDTH, batch_first=True)

    def states(self, tokens: Tensor) -> Tensor:
        return self.lstm(self.words(tokens))[0]


def first_lines(package: str) -> set[str]:
    """The first lines of the package's docstrings, outside of its tests, that have at least four words."""
    root, found = Path(find_spec(package).origin).parent, set()
    for file in (each for each in root.rglob("*.py") if "tests" not in each.relative_to(root).parts):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                found.add(text.splitlines()[0].lower())
    return {line for line in found if len(line.split()) >= 4}


def texts() -> tuple[Tensor, Tensor]:
    """The tokens and labels of twice `_PAIRS` different lines, as many from each package, in random order."""
    from transformers import AutoTokenizer

    rng, lines = np.random.default_rng(0), list(map(first_lines, PACKAGES))
    unique = [sorted(own.difference(*(other for other in lines if other is not own))) for own in lines]
    count = 2 * _PAIRS // len(PACKAGES)
    drawn = [own[index] for own in unique for index in rng.permutation(len(own))[:count]]
    tokenizer, order = AutoTokenizer.from_pretrained(_MINILM), torch.from_numpy(rng.permutation(len(drawn)))
    tokens = tokenizer(drawn, padding="max_length", truncation=True, max_length=_TOKENS, return_tensors="pt")
    return tokens["input_ids"][order], order // count


def measure(network: str, data: Path, folder: Path) -> list[Row]:
    """A row for the whole network, whose `layer` is 0, and one for each layer."""
    pl.seed_everything(0, verbose=False)
    if network == "resnet-18":
        model = report_on("finetune", data, folder / "out", f"--generalization.probe_pairs={_PAIRS}").model
    else:
        model = _on_texts(network, folder / "out").model
    named = {"gap": model.gap, "information": model.information, "information_in_outputs": model.information_in_outputs}
    named |= {"eta": model.eta, **model.bounds, "outputs": model.privacy.outputs, "weights": model.privacy.weights}
    rows = [{"layer": 0, "name": None, "n": model.n, "error": model.gap.heldout_loss, **columns_of(named)}]
    for number, layer in enumerate(model.layers, 1):
        figures = columns_of({"information": layer.information, "eta": layer.eta})
        rows.append({"layer": number, "name": layer.name, **figures})
    return [{"network": network, **row} for row in rows]


def _on_texts(network: str, out: Path) -> Report:
    tokens, labels = texts()
    if network == "lstm":
        tokens = tokens.unique(return_inverse=True)[1]
    module, epochs = (Recurrent(int(tokens.max()) + 1), 10) if network == "lstm" else (MiniLM(), 3)
    train, test = (TensorDataset(*side) for side in zip(tokens.split(_PAIRS), labels.split(_PAIRS), strict=True))
    callback = GeneralizationCallback(
        runs=0, probe_pairs=_PAIRS, test_loader=DataLoader(test, 32), out=out, strict=True
    )
    with contextlib.redirect_stdout(io.StringIO()):
        pl.Trainer(callbacks=[callback], max_epochs=epochs, **QUIET).fit(module, DataLoader(train, 32, shuffle=True))
    return callback.report


def summarise(rows: list[Row]) -> None:
    whole, audits = where(rows, layer=0), ("outputs", "weights")
    lines = [[name, *(row[name] for row in whole)] for name in ("n", "error", "information_out_of_fold")]
    lines += [[name, *(cell(row, name) for row in whole)] for name in _TOTALS]
    lines += [[f"{name}, %", *(cell(row, name, scale=100) for row in whole)] for name in audits]
    markdown(["figure", *(row["network"] for row in whole)], lines)
    layers = ([r["network"], r["name"], cell(r, "information"), cell(r, "eta")] for r in rows if r["layer"])
    markdown(["network", "layer", "information left", "eta"], layers)


def draw(rows: list[Row]) -> list[Panel]:
    lines = {row["network"]: (where(rows, network=row["network"]), "information") for row in where(rows, layer=0)}
    return [curves("networks", lines, "layer", "nats left after the layer")]
