"""Things that ordinary projects do, and that a plain pickle would lose or break."""

import io
import pickle
import sys
from pathlib import Path
from random import random
from types import ModuleType

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from numpy.random import rand
from omegaconf import OmegaConf
from PIL import Image, ImageFile
from torch.optim import AdamW  # noqa: F401 (it is looked up by its name)
from torch.utils.data import DataLoader, TensorDataset, default_collate

from gencallbacks._state.randomness import Randomness
from tests.support.reporting import heard, tell
from tests.support.training import Net, blobs, is_copy, measure, seeded, seen_by_copies
from tests.support.workers import in_a_worker

CONFIG = {"scale": 0}


class Forgetful:
    def __init__(self):
        self.handle = "open"

    def __getstate__(self):
        state = self.__dict__
        state["handle"] = None
        return state


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def test_pickling_leaves_the_users_object_as_it_is():
    assert in_a_worker(getattr, theirs := Forgetful(), "handle") is None
    assert theirs.handle == "open"


def test_a_wrapper_that_passes_attributes_on_arrives():
    assert in_a_worker(lambda wrapper: wrapper.real, Wrapper(3)) == 3


def test_functions_that_were_imported_from_random_draw_from_the_generators_that_are_seeded():
    def draws():
        Randomness().seed(1)
        return random(), rand()

    assert in_a_worker(draws) == draws()


def test_what_is_looked_up_by_its_name_is_there(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", script := ModuleType("__main__"))
    exec("class Row:\n    value = 3", vars(script))
    saved = pickle.dumps(script.Row())
    assert in_a_worker(lambda: (eval("AdamW").__name__, pickle.loads(saved).value)) == ("AdamW", 3)


def test_the_scripts_settings_of_pillow_and_its_resolvers_hold(monkeypatch, request):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)).save(
        file := io.BytesIO(), "JPEG"
    )
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    OmegaConf.register_new_resolver("double", lambda value: 2 * value)
    request.addfinalizer(OmegaConf.clear_resolvers)
    config, cut = OmegaConf.create({"base": 2, "lr": "${double:${base}}"}), file.getvalue()[:1500]
    assert in_a_worker(lambda: (config.lr, np.asarray(Image.open(io.BytesIO(cut))).shape)) == (4, (64, 64))


@pytest.mark.parametrize("held", [False, True], ids=["imported", "in an attribute"])
def test_a_global_that_a_hook_changes_is_the_one_that_the_dataset_reads(held, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_data", other := ModuleType("my_data"))
    vars(other).update(__file__=str(Path("my_data.py").absolute()), CONFIG=CONFIG)
    exec("def scale():\n    return CONFIG['scale']", vars(other))

    class Scaled(TensorDataset):
        def __getitem__(self, index):
            return *super().__getitem__(index), self.config["scale"] if held else self.scale()

    class Curriculum(Net):
        def on_train_epoch_start(self):
            CONFIG["scale"] = self.current_epoch + 1

        def on_train_batch_start(self, batch, index):
            self.last = int(batch[2][0])

    data, CONFIG["scale"] = Scaled(*blobs().tensors), 0
    vars(data).update({"config": CONFIG} if held else {"scale": other.scale})
    assert seen_by_copies(lambda _, module: module.last, seeded(Curriculum), DataLoader(data, 16)) == (2, [2] * 5)


def test_a_datamodules_collate_function_reads_the_copys_trainer():
    class Data(L.LightningDataModule):
        def collate(self, items):
            if self.trainer.training and is_copy(self.trainer):
                tell(self.trainer.current_epoch)
            return default_collate(items)

        def train_dataloader(self):
            return DataLoader(blobs(), 16, shuffle=True, collate_fn=self.collate)

    with heard() as epochs:
        assert measure(datamodule=Data()).report.runs == 4
    assert epochs[-4:] == [0, 0, 1, 1]


@pytest.mark.slow
def test_a_transformer_gives_its_hidden_states_and_its_tokenizer_is_saved_in_the_view():
    import tokenizers
    from transformers import BertConfig, BertModel

    model = BertModel(
        BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, "word"))

    def use():
        Path("saved").mkdir()
        tokenizer.save("saved/tokenizer.json")
        states = model(torch.ones(1, 2, dtype=torch.long), output_hidden_states=True).hidden_states
        return len(states), tokenizers.Tokenizer.from_file("saved/tokenizer.json").get_vocab()

    unused = in_a_worker(use)
    model(torch.ones(1, 2, dtype=torch.long), output_hidden_states=True)
    assert in_a_worker(use) == unused == (2, {"word": 0})
    assert not Path("saved").exists()
