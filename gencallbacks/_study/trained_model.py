"""`measure_model`: the report on a model that is already trained."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from pytorch_lightning import LightningDataModule, LightningModule

from gencallbacks._compat.namespaces import namespace_of, overrides
from gencallbacks._compat.private import attached_trainer
from gencallbacks._errors import SetupError
from gencallbacks._examples.heldout import HeldoutSource
from gencallbacks._loaders.training_data import TrainingSource
from gencallbacks._measure.unvisited import UnvisitedBatches
from gencallbacks._plan import PROBE_PAIRS
from gencallbacks._report.report import Report
from gencallbacks._scoring.eval_module import BATCH_HOOKS
from gencallbacks._scoring.kept_module import ScoringPlace
from gencallbacks._scoring.trainer_view import TrainerView
from gencallbacks._state.weights import State, as_array, changed, left_on_cpu, state_on_disk, tensors, uncompiled_name
from gencallbacks._study.error_log import ErrorLog
from gencallbacks._study.options import Options, checked_loader
from gencallbacks._study.own_model import OwnModel, model_store
from gencallbacks._study.pipeline import report_on_model
from gencallbacks._study.readable_settings import settings_of
from gencallbacks._terminal import verbosity
from gencallbacks._validation import whole_number
from gencallbacks._workers.worker import start_workers

_NO_START = (
    "Your model's initial weights are not known, so its information and its audit see less than they could. Pass "
    "`initial_weights` if you have them."
)


def measure_model(
    module: LightningModule,
    train_loader: object,
    heldout_loader: object,
    *,
    chosen_among: int = 1,
    datamodule: LightningDataModule | None = None,
    loss_fn: Callable[..., object] | None = None,
    loss_range: tuple[float, float] | None = None,
    unaugmented_dataset: object = None,
    layers: list[str] | dict[str, list[str]] | None = None,
    groups: object = None,
    out: str | os.PathLike[str] | None = None,
    initial_weights: Mapping[str, torch.Tensor] | None = None,
    probe_pairs: int = PROBE_PAIRS,
    metric: Callable[..., object] | str | None = None,
    describe: Callable[..., object] | None = None,
    verbose: bool = True,
) -> Report:
    """Report on a trained model, with no retraining: its gap, information, eta, bounds, certificate and audit.

    It is the report of `GeneralizationCallback(runs=0)`. The module is scored on its own device, and is not changed.

    Args:
        module: The trained LightningModule.
        train_loader: The data that it was trained on.
        heldout_loader: Data of the same kind that it was not trained on.
        chosen_among: Among how many checkpoints or settings you chose this model by the held-out data. The certificate
            allows for that choice.
        datamodule: One whose batch hooks, such as `on_after_batch_transfer`, the batches need. By default that of the
            module's last fit in this process.
        loss_fn: `loss_fn(module, batch)` gives one loss per example. By default it is read from `training_step`.
        loss_range: (low, high) for a loss other than the 0-1 error. The certificate needs it.
        unaugmented_dataset: The training set, in the same order, without random transforms.
        layers: Name patterns that choose the layers, or a dict from a name to the patterns that it groups.
        groups: One id per training example, for examples that are not independent.
        out: The report's folder. By default `generalization/model-<digest of the weights>`.
        initial_weights: The module's `state_dict` from before its training, such as the pretrained one. With it the
            information and the audit see more, since they can tell what the training has written into the weights.
        probe_pairs: The most training examples, and the most held-out ones, for the information and the audit.
        metric: As for `GeneralizationCallback`.
        describe: As for `GeneralizationCallback`. Its texts go into exposed.csv.
        verbose: Whether the report is printed.

    Returns:
        The report, which is also printed and written to that folder. Its figures are in `report.model`.

    Raises:
        SetupError: If an argument is invalid, an example has no loss of its own, or `out` holds a study.

    Example:
        >>> from gencallbacks import data, models
        >>> examples = data.ThresholdData()
        >>> report = measure_model(models.Threshold(), examples.train_dataloader(), examples.test_dataloader())
        ... # doctest: +ELLIPSIS
        <BLANKLINE>
        Generalization: your model, with no retraining; loss: training loss
        ...
        >>> report.model.n, report.model.gap.status
        (20, 'ok')
    """
    namespace_of(type(module))
    candidates = whole_number("chosen_among", chosen_among, 1)
    for name, loader in (("train_loader", train_loader), ("heldout_loader", heldout_loader)):
        if checked_loader(name, loader) is None:
            raise SetupError(f"`{name}` must give batches, and None does not. Pass a DataLoader.")
    design = {"runs": 0, "n": None, "twins": 0, "repeats": 0, "seed": 0}
    options = Options.of({**locals(), **design, "test_loader": heldout_loader})
    halfway = UnvisitedBatches("your model was trained before it was measured.")
    start, weights = {} if initial_weights is None else _start_of(module, initial_weights), state_on_disk(module)
    store = model_store(options, ".", weights)
    store.check_for_model()
    start_workers()
    device = _device_of(module)
    view = TrainerView(attached_trainer(module), module, device, left_on_cpu(module, device))
    hooked = view.datamodule = view.datamodule if datamodule is None else datamodule
    heldout = HeldoutSource.of(None, options.test_loader)
    data = train_loader, hooked, view.train_dataloader, view.val_dataloaders, *options.users_objects
    with ErrorLog().collecting(lambda: store.path), ScoringPlace.of(module, device, data) as place:
        # An earlier fit's average is not of the weights that were given.
        kept = place.keep(module, view, None)
        own = OwnModel(
            options=options,
            kept=kept,
            source=TrainingSource(train_loader),
            heldout=heldout,
            halfway=halfway,
            start=start,
        )
        record, request = place.call(own.record_alone, settings_of("model", module))
    if datamodule is None and any(overrides(hooked, hook) for hook in BATCH_HOOKS):
        note = f"Batches went through the hooks of {type(hooked).__name__}, the datamodule of the module's last fit."
        request = replace(request, notes=[*request.notes, note])
    if initial_weights is None and record.paired and not record.why_no_witnesses:
        request = replace(request, notes=[*request.notes, _NO_START])
    steered = "your choice of model" if candidates > 1 else ""
    with verbosity(options.verbose):
        return report_on_model(store, replace(record, candidates=candidates, steering=steered), request, options)


def _start_of(module: LightningModule, given: object) -> State:
    """The argument `initial_weights` as arrays. Raises `SetupError` unless it is an earlier state of this module."""
    wanted = "Pass a copy of `module.state_dict()` from before the training, made with `copy.deepcopy`."
    if not isinstance(given, Mapping):
        raise SetupError(f"`initial_weights` must be a `state_dict`, not a {type(given).__name__}. {wanted}")
    live, named = tensors(module), {uncompiled_name(str(name)): value for name, value in given.items()}
    start = {name: named[name] for name in live if isinstance(named.get(name), torch.Tensor)}
    for name in (uncompiled_name(name) for name, _ in module.named_parameters()):
        if name not in start or start[name].shape != live[name].shape:
            raise SetupError(f"`initial_weights` has no {name} of the shape {tuple(live[name].shape)}. {wanted}")
    found = {name: as_array(tensor) for name, tensor in start.items()}
    if not changed(found, module):
        raise SetupError(
            f"`initial_weights` equals the trained weights, as a `state_dict` that was not copied does. {wanted}"
        )
    return found


def _device_of(module: LightningModule) -> torch.device:
    """Where the module's weights are, or the GPU if some of them are on one."""
    devices = [tensor.device for tensor in tensors(module).values()]
    return max(devices, key=lambda device: device.type != "cpu", default=module.device)
