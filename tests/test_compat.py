"""Each use of Lightning's and torch's private API still works, and all of them are in `_compat`."""

import ast
import copy
import inspect
import signal
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

import gencallbacks
from gencallbacks._compat import private
from gencallbacks._compat.loggers import key_prefix
from gencallbacks._compat.namespaces import overrides
from tests.support.training import QUIET, blobs, fit, loader


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def L(request):
    return import_module(request.param)


@pytest.fixture
def Model(L):
    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 1)

        def forward(self, x):
            return self.layer(x)

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self(batch[0]).mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Model


def test_a_view_shows_the_tensor_that_it_is_of():
    weight = nn.Parameter(torch.ones(4, 3))
    assert all(private.base_of(view) is weight for view in (weight, weight.T, weight[1:], weight[1:].T.unsqueeze(0)))
    assert private.base_of(product := 2 * weight) is product


def test_batch_norm_is_the_base_of_all_batch_norms_and_of_no_other_norm():
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LazyBatchNorm1d, nn.SyncBatchNorm)
    assert all(issubclass(kind, private.BatchNorm) for kind in kinds)
    assert not issubclass(nn.InstanceNorm1d, private.BatchNorm)


@pytest.mark.slow
def test_a_compiled_module_keeps_the_original_under_a_known_name():
    compiled = torch.compile(layer := nn.Linear(1, 1, bias=False), backend="eager")
    assert getattr(compiled, private.COMPILED) is layer
    assert list(dict(compiled.named_parameters())) == [f"{private.COMPILED}.weight"]


@pytest.mark.slow
def test_all_that_lightning_sets_on_a_compiled_module_is_known_and_can_be_undone(L, Model):
    model = Model()
    before = dict(vars(model))
    assert private.compiled_attributes(model) == []
    from_compiled = import_module(f"{L.__name__}.utilities.compile").from_compiled
    compiled = torch.compile(model, backend="eager")
    marks = set(vars(model)) - set(before)
    from_compiled(compiled)
    changed = {name for name, value in vars(model).items() if name not in before or value is not before[name]}
    assert set(private.compiled_attributes(model)) == changed - marks
    private.mark_uncompiled(model)
    assert private.compiled_attributes(model) == []


def test_every_save_opens_its_file_through_the_known_function(monkeypatch):
    (owner, name), argument = private.SAVE_OPENER[0].split(":"), private.SAVE_OPENER[1]
    owner = import_module(owner)
    real, save = getattr(owner, name), torch.save
    assert list(inspect.signature(real).parameters) == [argument]
    monkeypatch.setattr(owner, name, lambda path: real("elsewhere.pt"))
    save(1, "here.pt")
    assert [path.name for path in Path().iterdir()] == ["elsewhere.pt"]


def test_a_fit_changes_only_bookkeeping_on_a_module(L, Model):
    def attributes(module):
        return {name: repr(value) for name, value in vars(module).items()}

    model = Model()
    # Reading `hparams`, as a fit does, makes it. It is no bookkeeping: hyperparameters belong in a fingerprint.
    assert not model.hparams
    before = attributes(model)
    fit(model, [], namespace=L, precision="64-true")
    after = attributes(model)
    changed = {name for name in before | after if before.get(name) != after.get(name)}
    assert {"_trainer"} <= changed <= private.BOOKKEEPING


def test_batches_are_counted_from_one_and_across_a_resume(L, Model):
    counts = []
    counter = L.callbacks.LambdaCallback(on_train_batch_end=lambda t, *_: counts.append(private.batches_done(t)))
    assert private.batches_done(L.Trainer(**QUIET)) == 0
    fit(Model(), [counter], namespace=L, max_epochs=1, accumulate_grad_batches=2).save_checkpoint("half.ckpt")
    trainer = fit(Model(), [counter], namespace=L, ckpt_path="half.ckpt")
    assert (counts, private.batches_done(trainer)) == (list(range(1, 9)), 8)


def test_a_trainer_gives_its_callbacks_and_its_datamodule(L, Model):
    callback, data = L.Callback(), L.LightningDataModule.from_datasets(blobs(4))
    assert private.datamodule_of(L.Trainer(**QUIET)) is None
    trainer = fit(Model(), [callback], datamodule=data, namespace=L)
    assert (private.callbacks_of(trainer), private.datamodule_of(trainer)) == ([callback], data)


@pytest.mark.parametrize("least", [{"min_epochs": 2}, {"min_steps": 6}])
def test_stop_now_overrules_the_least_length_of_a_fit(L, Model, least):
    stopper = L.callbacks.LambdaCallback(on_train_batch_end=lambda trainer, *_: private.stop_now(trainer))
    assert fit(Model(), [stopper], namespace=L, **least).global_step == 1


def test_a_replaced_loop_runs_in_place_of_lightnings_once_the_optimiser_exists(L, Model):
    seen = []

    def replace(trainer, module):
        private.replace_fit_loop(trainer, lambda: seen.append(len(trainer.optimizers)))

    trainer = fit(Model(), [L.callbacks.LambdaCallback(on_fit_start=replace)], namespace=L)
    assert (seen, trainer.global_step) == ([1], 0)


def test_validation_loaders_are_found_although_lightning_has_not_set_them_up(L, Model):
    class Broken(Model):
        def val_dataloader(self):
            raise OSError

    trainer = fit(Model(), [], val=(validation := loader()), namespace=L)
    assert trainer.val_dataloaders is None
    assert private.validation_loaders(trainer) is validation
    assert private.validation_loaders(fit(Model(), [], namespace=L)) is None
    assert private.validation_loaders(fit(Broken(), [], namespace=L)) is None


@pytest.mark.parametrize(("strategy", "spawned"), [("auto", False), ("ddp", False), ("ddp_spawn", True)])
def test_only_a_spawning_strategy_is_spawned(L, strategy, spawned):
    assert private.is_spawned(L.Trainer(**QUIET, strategy=strategy, devices=1)) is spawned


def test_the_requeue_handler_is_the_one_that_lightning_installs(L, Model):
    slurm, installed = import_module(f"{L.__name__}.plugins.environments").SLURMEnvironment, {}
    look = L.callbacks.LambdaCallback(
        on_train_start=lambda *_: installed.update({signal.SIGUSR2: signal.getsignal(signal.SIGUSR2)})
    )
    trainer = fit(Model(), [look], namespace=L, plugins=[slurm(requeue_signal=signal.SIGUSR2)])
    ((number, handler),) = private.requeue_handlers(trainer).items()
    assert installed[number].signal_handlers == [handler]
    assert private.requeue_handlers(L.Trainer(**QUIET)) == {}
    assert private.requeue_handlers(L.Trainer(**QUIET, plugins=[slurm(auto_requeue=False)])) == {}


def test_the_last_call_of_a_fit_comes_after_all_teardown_hooks_and_the_loggers_finalize(L, Model, monkeypatch):
    calls, model, data = [], Model(), L.LightningDataModule.from_datasets(blobs(4))
    callback, logger = L.Callback(), L.loggers.CSVLogger(".")
    trainer = L.Trainer(**{**QUIET, "logger": logger}, callbacks=[callback], max_epochs=1)
    spied = [(model, "teardown"), (data, "teardown"), (callback, "teardown"), (logger, "finalize")]
    for owner, name in [*spied, last := private.last_call_of_fit(trainer)]:
        monkeypatch.setattr(owner, name, lambda *args, call=(owner, name), **kwargs: calls.append(call))
    trainer.fit(model, data)
    assert set(calls[:-1]) == set(spied)
    assert calls[-1] == last


def test_the_attached_trainer_is_none_before_a_fit(L, Model):
    assert private.attached_trainer(model := Model()) is None
    assert fit(model, [], namespace=L) is private.attached_trainer(model)


def test_a_forward_hook_is_removed_with_its_entry():
    layer, calls = nn.Identity(), []
    layer.register_forward_hook(hook := lambda *args: calls.append(args))
    assert list(private.forward_hooks(layer).values()) == [hook]
    private.forward_hooks(layer).clear()
    layer(0)
    assert calls == []


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_gradient_hooks_are_seen(register):
    weight = nn.Parameter(torch.ones(1))
    assert not private.has_gradient_hook(weight)
    getattr(weight, register)(print)
    assert private.has_gradient_hook(weight)


def test_a_tensors_version_rises_when_a_view_of_it_is_changed():
    before = private.version_of(tensor := torch.ones(3))
    assert (tensor.relu(), private.version_of(tensor))[1] == before
    tensor[1:].relu_()
    assert private.version_of(tensor) > before


def test_forward_hooks_are_seen_and_nested_arguments_are_put_together_again():
    before, after = torch.nn.ReLU(), torch.nn.ReLU()
    before.register_forward_pre_hook(print)
    after.register_forward_hook(print)
    assert list(map(private.has_forward_hook, (before, after, torch.nn.ReLU()))) == [True, True, False]
    leaves, structure = private.flatten(((1,), {"mask": [2, None]}))
    assert private.unflatten(leaves[::-1], structure) == ((None,), {"mask": [2, 1]})


def test_the_optimisers_check_that_is_skipped_is_one_that_torch_has():
    optimizer = torch.optim.Adam([torch.ones(1, requires_grad=True)])
    before = set(vars(optimizer))
    private.skip_capture_check(optimizer)
    assert any(hasattr(torch.optim.Optimizer, name) for name in set(vars(optimizer)) - before)


def test_a_copied_loader_starts_workers_of_its_own():
    original = DataLoader(range(2), num_workers=1, persistent_workers=True)
    workers = iter(original)
    copied = copy.copy(original)
    assert iter(copied) is workers
    private.forget_workers(copied)
    assert iter(copied) is not workers
    assert iter(original) is workers


def test_the_users_sampler_is_found_in_the_wrapper_that_lightning_adds(L):
    connector = import_module(f"{L.__name__}.trainer.connectors.data_connector")

    def under_ddp(sampler):
        data = DataLoader(range(4), sampler=sampler)
        return connector._get_distributed_sampler(data, False, 0, num_replicas=2, rank=0)

    assert private.wrapped_sampler(under_ddp(sampler := [3, 1])) is sampler
    assert type(plain := under_ddp(SequentialSampler(range(4)))) is DistributedSampler
    assert private.wrapped_sampler(plain) is None


def test_overrides_tells_a_hook_of_the_users_from_lightnings(L, Model):
    class Hook:
        def __call__(self): ...

    model, data = Model(), L.LightningDataModule()
    assert overrides(model, "training_step")
    assert not overrides(model, "validation_step")
    assert not overrides(data, "on_after_batch_transfer")
    assert not overrides(None, "on_after_batch_transfer")
    data.on_after_batch_transfer = Hook()
    assert overrides(data, "on_after_batch_transfer")


PACKAGE = Path(gencallbacks.__file__).parent
# Public in spite of the underscore: those of scikit-learn, of the standard library and of a named tuple.
DOCUMENTED = {"_safe_indexing", "_exit", "_getframe", "_type_", "_replace", "_asdict", "_fields"}


def defined_names(tree):
    """The functions, classes and variables of a module and its classes, and the attributes that it sets on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def private_names(tree):
    """The underscore names that a module uses as attributes, by name in `getattr` and its like, or in imports."""
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute):
            names = [node.attr]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            names = [each.value for each in node.args[1:2] if isinstance(each, ast.Constant)]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            names = [part for path in paths if not path.startswith("gencallbacks") for part in path.split(".")]
        yield from ((name, node.lineno) for name in names if name.startswith("_") and not name.endswith("__"))


def test_the_search_for_private_names_finds_each_kind_of_use():
    tree = ast.parse("import a._b\nfrom a import _c\nx._d = getattr(x, '_e')\nself._f = x.__dict__")
    assert {name for name, _ in private_names(tree)} - set(defined_names(tree)) == {"_b", "_c", "_d", "_e"}


def test_only_compat_uses_the_private_names_of_other_packages():
    trees = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}
    ours = {name for tree in trees.values() for name in defined_names(tree)}
    # A name that `_compat` takes from Lightning or torch is foreign, even if a class of ours has its like.
    foreign = {name for name, _ in private_names(trees["_compat/private.py"])}
    uses = [
        f"{file}:{line}: {name}"
        for file, tree in trees.items()
        if not file.startswith("_compat/")
        for name, line in private_names(tree)
        if (name in foreign and f"self.{name}" not in (PACKAGE / file).read_text().splitlines()[line - 1])
        or name not in ours | DOCUMENTED
    ]
    assert uses == []


@pytest.mark.parametrize("name", ["WandbLogger", "TensorBoardLogger", "CSVLogger"])
def test_a_logger_shows_its_prefix(L, name):
    kind = getattr(L.loggers, name)
    assert (key_prefix(kind(save_dir=".", prefix="fold1")), key_prefix(kind(save_dir="."))) == ("fold1-", "")


def test_a_loader_reads_its_dataset_only_inside_the_known_methods(monkeypatch):
    inside, seen = [], []

    def watched(real):
        def method(*args):
            inside.append(real)
            try:
                return real(*args)
            finally:
                inside.pop()

        return method

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            seen.append(bool(inside))
            return (seen.append(bool(inside)) or 0 for _ in range(1))

    for path in private.FETCHING:
        owner, _, name = path.rpartition(".")
        monkeypatch.setattr(resolve_name(owner), name, watched(getattr(resolve_name(owner), name)))
    list(torch.utils.data.DataLoader(Stream()))
    list(torch.utils.data.DataLoader([0], collate_fn=lambda _: seen.append(bool(inside))))
    assert seen == [True] * 3


def test_a_submodule_can_stay_where_it_is():
    module = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    private.move_except(module, torch.device("meta"), ["0"])
    assert [part.weight.device.type for part in module] == ["cpu", "meta"]


def test_a_trainer_shows_how_it_combines_its_loaders_and_whether_it_validates_in_inference_mode(L, Model):
    class First(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[0], batch_idx)

    both = L.utilities.CombinedLoader([loader(), loader(32)], "min_size")
    trainer = fit(First(), [], both, namespace=L, inference_mode=False)
    assert (private.combining_mode(trainer), private.uses_inference_mode(trainer)) == ("min_size", False)
    assert not private.validates_by_time(trainer)


def test_a_node_of_autograd_shows_its_constants():
    x = torch.ones(2, requires_grad=True)
    losses = x**3, nn.functional.huber_loss(x, 2 * x.detach(), delta=0.5), x.exp()
    assert [private.constants_of(loss.grad_fn) for loss in losses] == [[3], [0.5], []]


def test_a_strategy_shows_its_communication_hook(L):
    assert private.communication_hook(L.strategies.DDPStrategy(ddp_comm_hook=print)) is print
    assert private.communication_hook(L.strategies.DDPStrategy()) is None
    assert private.communication_hook(L.strategies.SingleDeviceStrategy()) is None
