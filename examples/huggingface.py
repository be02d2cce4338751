"""Fine-tuning the top of a pretrained Hugging Face model, with dict batches. Needs `transformers`.

The task is to tell from a function's one-line summary which part of SciPy it belongs to.
"""

import inspect
from typing import Any

import lightning.pytorch as L
import torch
from scipy import linalg, signal, stats
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from gencallbacks import GeneralizationCallback


class FineTuner(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=3).train()
        self.model.distilbert.embeddings.requires_grad_(False)
        self.model.distilbert.transformer.layer[:-2].requires_grad_(False)

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], lr=2e-4)


def summaries() -> dict[str, int]:
    functions = [
        (f, label)
        for label, part in enumerate([linalg, signal, stats])
        for _, f in inspect.getmembers(part, inspect.isfunction)
    ]
    return {inspect.getdoc(function).splitlines()[0]: label for function, label in functions if function.__doc__}


def main(labelled: dict[str, int], name: str = "distilbert/distilbert-base-uncased", epochs: int = 4) -> L.Trainer:
    L.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    examples = [{**tokenizer(text, return_token_type_ids=False), "labels": label} for text, label in labelled.items()]
    train, val = random_split(examples, [0.8, 0.2])
    pad = DataCollatorWithPadding(tokenizer)
    callbacks = [L.callbacks.ModelCheckpoint("checkpoints")]
    callbacks.append(GeneralizationCallback(runs=8))
    trainer = L.Trainer(max_epochs=epochs, callbacks=callbacks, logger=False)
    trainer.fit(
        FineTuner(name), DataLoader(train, 16, shuffle=True, collate_fn=pad), DataLoader(val, 64, collate_fn=pad)
    )
    return trainer


if __name__ == "__main__":
    main(summaries())
