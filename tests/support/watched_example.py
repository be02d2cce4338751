"""Runs an example at small size, with and without its callback, and watches what its copies train on."""

import importlib
import json
import logging
import os
import sys
from pathlib import Path

import torch

from gencallbacks import GeneralizationCallback
from gencallbacks._compat.namespaces import Callback
from tests.support.reporting import is_copy, tell, told_in

# For each example: something that tells its examples apart, read from a training batch.
KEYS = {
    "datamodule": lambda batch: batch[0].tolist(),
    "ddp": lambda batch: batch[0].tolist(),
    "regression": lambda batch: batch[0].tolist(),
    # Cropping and flipping keep the brightest pixel, which the test puts in the middle.
    "resnet": lambda batch: batch[0].amax(dim=(1, 2, 3)).tolist(),
    "huggingface": lambda batch: [[token for token in row if token] for row in batch["input_ids"].tolist()],
}


class Watcher(Callback):
    """Writes down what one training saw."""

    def __init__(self, name):
        self.name = name

    def setup(self, trainer, module, stage):
        if not is_copy(trainer):
            logging.getLogger("gencallbacks").addHandler(_RECORDER)

    def on_train_start(self, trainer, module):
        self.seen, self.sizes = [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        keys = KEYS[self.name](batch)
        self.seen += map(str, keys)
        self.sizes.append(len(keys))

    def on_train_end(self, trainer, module):
        whose = "copy" if is_copy(trainer) else "user"
        loader = trainer.train_dataloader
        everything = []
        if whose == "user":
            with torch.random.fork_rng():
                batches = (loader.collate_fn([loader.dataset[index]]) for index in range(len(loader.dataset)))
                everything = [str(KEYS[self.name](batch)[0]) for batch in batches]
        line = {"whose": whose, "seen": self.seen, "sizes": self.sizes, "everything": everything, "pid": os.getpid()}
        tell(line)


class _Recorder(logging.Handler):
    """Writes what is told in this process, or in its children, to a file."""

    def emit(self, record):
        if (line := told_in(record)) is not None:
            with Path(f"watched-{os.getpid()}.jsonl").open("a") as file:
                print(json.dumps(line), file=file)


_RECORDER = _Recorder()


def run_example(name, measured, *args, **kwargs):
    """Gives the callback, or None without it. The final weights are left in `final.pt`."""
    example = importlib.import_module(f"examples.{name}")
    namespace = example.pl if name == "resnet" else example.L
    trainer_class, made = namespace.Trainer, [None]

    def callback(**options):
        if measured:
            made[0] = GeneralizationCallback(
                **{**options, "runs": 4, "twins": 1}, copy_callbacks=["Watcher"], strict=True
            )
        return made[0]

    def trainer(callbacks, **options):
        namespace.Trainer = trainer_class
        callbacks = [Watcher(name), *filter(None, callbacks)]
        return trainer_class(callbacks=callbacks, enable_progress_bar=False, enable_model_summary=False, **options)

    example.GeneralizationCallback, namespace.Trainer = callback, trainer
    try:
        fitted = example.main(*args, **kwargs)
    finally:
        example.GeneralizationCallback, namespace.Trainer = GeneralizationCallback, trainer_class
        logging.getLogger("gencallbacks").removeHandler(_RECORDER)
    if fitted.is_global_zero:
        torch.save(fitted.lightning_module.state_dict(), "final.pt")
    return made[0]


if __name__ == "__main__":
    found = run_example("ddp", sys.argv[1] == "measured", size=101, epochs=2, strategy=sys.argv[2])
    if found is not None and os.environ.get("LOCAL_RANK", "0") == "0":
        print("RUNS", found.report.runs)
