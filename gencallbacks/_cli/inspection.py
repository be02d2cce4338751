"""Tells, without training any run, whether stored studies are those that a config describes today.

A study's fingerprint is known only when its training starts. So a fit is started, and ended before its first step.
If the fingerprint is the same, a replay shows whether the fit would take the same course.
"""

import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from gencallbacks._callbacks.generalization import GeneralizationCallback
from gencallbacks._course import Course
from gencallbacks._errors import SetupError
from gencallbacks._examples.from_loader import examples_of
from gencallbacks._examples.heldout import Heldout
from gencallbacks._loaders.spec import LoaderSpec
from gencallbacks._measure.recorder import Recorder
from gencallbacks._store.files import write_json
from gencallbacks._store.store import Store
from gencallbacks._study.options import Options
from gencallbacks._study.studied_fit import StudiedFit

# Runs a config's fit with the callback that it gets from a function of the callback's arguments.
Fit = Callable[[Callable[..., GeneralizationCallback]], None]


@dataclass(frozen=True)
class Inspection:
    """What a config's code and data are like today.

    Attributes:
        differences: For each folder, the parts in which its study is another one.
        own_data: The digest of all data on which the config's own model is trained and tested. A fingerprint covers
            only what the copies see.
    """

    differences: list[list[str]]
    own_data: str


def inspect_studies(fit: Fit, folders: Sequence[Path], unused: Path) -> Inspection:
    """Compare the studies in the folders with that of a fit. Nothing is written to `unused`, which is its `out`."""
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        try:
            fit(lambda **arguments: _Inspector(folders, answer, **{**arguments, "out": unused, "engine": "auto"}))
        except Exception:
            # Under ddp_spawn the fit ends in another process, and `_Inspected` arrives wrapped in another error.
            if not answer.exists():
                raise
            return Inspection(**json.loads(answer.read_bytes()))
    raise SetupError("The config's training takes no step, so a sweep would have no figures. Check its data.")


class _Inspected(Exception):
    """Ends a fit that has shown its fingerprint."""


class _Inspector(GeneralizationCallback):
    """Writes its `Inspection` to the file `answer` once the study is prepared, and ends the fit."""

    def __init__(self, folders: Sequence[Path], answer: Path, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._folders, self._answer = folders, answer

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(self._fit, StudiedFit)
        study = self._fit.ensure_prepared()
        with self._fit.worker() as local:
            own_data, pool = local.call(_digests, study.copies.data.users, study.found.recorder, self._options)
        differences = [_differences(self._fit, pool, Store(folder)) for folder in self._folders]
        write_json(self._answer, asdict(Inspection(differences, own_data)))
        raise _Inspected


def _digests(loader: LoaderSpec, recorder: Recorder, options: Options) -> tuple[str, str]:
    """The digests of all data of the config's own model, and of the pool."""
    heldout = recorder.outside.source
    own = examples_of(loader, options.unaugmented_dataset, heldout.dataset)[0], Heldout(heldout).examples
    return " ".join(examples.digest() for examples in own if examples is not None), recorder.pool.digest()


def _differences(fit: StudiedFit, pool: str, store: Store) -> list[str]:
    fingerprint = fit.ensure_prepared().spec.fingerprint
    if not store.exists():
        return ["manifest"]
    differing = store.differences(fingerprint)
    if differing:
        return differing
    stored = store.pool_digest()
    if stored is not None and stored != pool:
        return ["data"]
    course = fit.foreseen_course(store.manifest.stop_after)
    return [] if course is None or course.repeats(Course.of(store.manifest.course)) else ["course"]
