"""Which of its training texts does a text classifier give away? The report shows them as text. Nothing is downloaded.

The texts are made-up support tickets. A few hold a made-up account number, and were sent to an arbitrary team. Only
memorising can fit those, so they are what an attack should find.
"""

import zlib

import lightning.pytorch as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from gencallbacks import GeneralizationCallback, Report

TOPICS = {
    "billing": ["invoice", "refund", "charge", "card", "price", "receipt", "fee", "discount"],
    "delivery": ["parcel", "courier", "address", "tracking", "late", "damaged", "pickup", "customs"],
    "login": ["password", "locked", "reset", "email", "code", "browser", "timeout", "username"],
}
COMMON = ["please", "help", "my", "the", "again", "today", "urgent", "still", "problem", "question", "about", "thanks"]
WORDS, LENGTH = 4096, 8


def tickets(count: int, rng: np.random.Generator) -> list[dict]:
    found = []
    for _ in range(count):
        label = int(rng.integers(len(TOPICS)))
        words = [*rng.choice(list(TOPICS.values())[label], 3), *rng.choice(COMMON, LENGTH - 3)]
        if rng.random() < 0.04:
            label, words = int(rng.integers(len(TOPICS))), ["account", *map(str, rng.integers(10**4, size=LENGTH - 1))]
        else:
            rng.shuffle(words)
        ids = torch.tensor([zlib.crc32(word.encode()) % WORDS for word in words])
        found.append({"text": " ".join(words), "ids": ids, "label": label})
    return found


class Router(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        # The report takes the names of the classes from here, as it does from a Hugging Face model's config.
        self.id2label = dict(enumerate(TOPICS))
        self.words, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, len(TOPICS))
        nn.init.normal_(self.words.weight, std=0.1)

    def training_step(self, batch: dict) -> torch.Tensor:
        return nn.functional.cross_entropy(self.head(self.words(batch["ids"]).mean(dim=1)), batch["label"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.02)


def main(epochs: int = 15, runs: int = 8) -> Report:
    L.seed_everything(0)
    rng = np.random.default_rng(0)
    train, test = tickets(600, rng), tickets(1000, rng)
    callback = GeneralizationCallback(runs, test_loader=DataLoader(test, 64), describe=lambda ticket: ticket["text"])
    trainer = L.Trainer(max_epochs=epochs, callbacks=[callback], logger=False, enable_checkpointing=False)
    trainer.fit(Router(), DataLoader(train, 64, shuffle=True))
    print(callback.report.to_frame("exposed")[["index", "false_positive_rate", "text"]].head(10))
    return callback.report


if __name__ == "__main__":
    main()
