"""Counts what a GPU would be asked to do: kernels, and waits of the host. It measures no time.

Usage: python tests/support/second_device.py cuda -m experiments.bench_launches
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from experiments.recipes import ResNet9
from experiments.timing import quietly, seconds_to_fit
from gencallbacks import GeneralizationCallback
from gencallbacks._engines.backends import Backend, LightningBackend, LoopBackend, StackBackend, TrainRequest
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._state.stubs import do_nothing
from gencallbacks.models import MLP

_RUNS, _BATCH, _FEW, _MANY = 8, 8, 4, 12
_MODELS = {"MLP": (MLP, (784,)), "ResNet-9": (partial(ResNet9, 2), (3, 32, 32))}


def counts(work: Callable[[], object]) -> np.ndarray:
    """The kernels that it launches, and how often the host waits."""
    device = torch._second_device
    before = np.array([device.kernels, device.waits + device.uploads])
    work()
    return np.array([device.kernels, device.waits + device.uploads]) - before


def per_step(runner: JobRunner, backend: Backend) -> np.ndarray:
    """The counts for one step of one copy: the difference between two lengths of the first epoch."""
    jobs = runner.copies.plan.jobs()[: backend.members]
    requests = [TrainRequest(runner.copies, jobs, steps, (), do_nothing) for steps in (_FEW, _FEW, _MANY)]
    _, few, many = (counts(partial(backend.train, request)) for request in requests)
    return (many - few) / (_MANY - _FEW) / len(jobs)


def measure(name: str, out: Path) -> dict[str, np.ndarray]:
    build, shape = _MODELS[name]
    size = 2 * _BATCH * (_MANY + 1)
    loader = DataLoader(TensorDataset(torch.randn(size, *shape), torch.randint(10, (size,))), _BATCH, shuffle=True)
    callback = GeneralizationCallback(_RUNS, out=out, defer=True, match="epochs")
    seconds_to_fit(build, loader, max_epochs=1, accelerator="cuda", callbacks=[callback])
    study = callback._fit.study
    with callback._fit._lightning_engine(study, study.spec.manifest()) as engine:
        backends = LightningBackend(), LoopBackend(), StackBackend(_RUNS)
        return {backend.name: engine.local.call(per_step, engine.runner, backend) for backend in backends}


if __name__ == "__main__":
    print("| Network | Engine | Kernels | Waits |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for network in _MODELS:
            for engine_name, (kernels, waits) in quietly(measure, network, Path(folder, network)).items():
                print(f"| {network} | `{engine_name}` | {kernels:.0f} | {waits:.2g} |", flush=True)
