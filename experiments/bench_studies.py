"""The benchmarks of whole studies: against a loop of plain fits, and engine by engine."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from experiments.recipes import Recipe, ResNet9
from experiments.timing import Rows, Timed, fresh, images, seconds_to_fit, timed_study
from gencallbacks.models import CNN, MLP

_MODELS = {"mnist": MLP, "cifar": CNN}
# As in the configs. So many plain fits are timed, and stand for all.
_RUNS, _TWINS, _TIMED_FITS = 16, 32, 8
_ENGINES = ("lightning", "loop", "stacked", "workers")
# ResNet-9 on all of CIFAR-10.
_LARGE = Recipe(
    width=64, size=50_000, held_out=10_000, epochs=8, batch_size=128, precision="bf16-mixed", loader_workers=8
)
_TINY = replace(_LARGE, width=2, size=256, held_out=64, epochs=1, batch_size=32, loader_workers=1)


def _half(dataset: Any, seed: int) -> Subset:
    return Subset(dataset, np.random.default_rng(seed).permutation(len(dataset))[: len(dataset) // 2].tolist())


def plain_fits(data: Path, kind: str, fits: int, size: int = 4000, epochs: int = 20, device: str = "cpu") -> float:
    """The seconds of so many Lightning fits on halves of the data, after one to warm up."""
    whole, fit = (
        images(data, kind, size).train_dataloader().dataset,
        partial(seconds_to_fit, _MODELS[kind], accelerator=device),
    )
    fit(DataLoader(whole, 64), max_epochs=1)
    return sum(fit(DataLoader(_half(whole, each), 64, shuffle=True), max_epochs=epochs) for each in range(fits))


def study(
    data: Path, kind: str, out: Path, size: int = 4000, epochs: int = 20, device: str = "cpu", **options: Any
) -> Timed:
    loader = images(data, kind, size).train_dataloader()
    fit = partial(seconds_to_fit, _MODELS[kind], loader, max_epochs=epochs, accelerator=device)
    return timed_study(fit, out, match="epochs", **options)


def _recipe_fit(recipe: Recipe, train: Any, val: Any, device: str, seed: int = 0) -> Any:
    loaders = [recipe.loader(train, True), *([] if val is None else [recipe.loader(val, False)])]
    trainer = {"max_epochs": recipe.epochs, "precision": recipe.precision, "accelerator": device}
    return partial(seconds_to_fit, partial(ResNet9, recipe.width), *loaders, seed=seed, **trainer)


def recipe_fits(data: Path, recipe: Recipe, fits: int, device: str) -> float:
    """As `plain_fits`."""
    train = recipe.datasets(data)[0]
    _recipe_fit(recipe, _half(train, 0), None, device)(max_epochs=1)
    return sum(_recipe_fit(recipe, _half(train, each), None, device)() for each in range(fits))


def recipe_study(data: Path, recipe: Recipe, out: Path, device: str = "cpu", seed: int = 0, **options: Any) -> Timed:
    train, plain, val = recipe.datasets(data)
    fit = _recipe_fit(recipe, train, val, device, seed)
    return timed_study(fit, out, unaugmented_dataset=plain, match="epochs", seed=seed, **options)


def _against_the_loop(name: str, per_fit: float, found: Timed) -> Rows:
    fits = found.report.runs + found.report.twins
    yield f"{name}: {fits} plain fits", f"{fits * per_fit:.0f} s"
    what = f"{name}: the study of {found.report.runs} runs and {found.report.twins} twins, `{found.report.engine}`"
    yield what, f"{fits * per_fit / found.seconds:.2f} times faster: {found}"


def whole_study(data: Path, scratch: Path, kind: str) -> Rows:
    per_fit = fresh(plain_fits, data, kind, _TIMED_FITS) / _TIMED_FITS
    yield from _against_the_loop(kind, per_fit, fresh(study, data, kind, scratch / kind, runs=_RUNS, twins=_TWINS))


def _on_one_thread(*arguments: Any, **options: Any) -> Timed:
    torch.set_num_threads(1)
    return recipe_study(*arguments, **options)


def engines(data: Path, scratch: Path) -> Rows:
    """Nothing is timed here, so two studies run at once."""

    def measured(cell: tuple[int, str]) -> dict[str, Any]:
        seed, engine = cell
        options = {"seed": seed, "engine": engine, "runs": 8, "twins": 0, "checkpoints": 0}
        report = fresh(_on_one_thread, data, Recipe(), scratch / f"{engine}-{seed}", **options).report
        assert report.engine.startswith(engine)
        return {"gap": report.gap, "information": report.information}

    cells = [(seed, engine) for seed in range(3) for engine in _ENGINES]
    with ThreadPoolExecutor(2) as threads:
        for (seed, engine), found in zip(cells, threads.map(measured, cells), strict=True):
            if engine == "lightning":
                plain = found
            shown = ", ".join(
                f"{name} {q.value:.3g} ({q.low:.3g} to {q.high:.3g}, {q.status})" for name, q in found.items()
            )
            inside = all(plain[name].low <= q.value <= plain[name].high for name, q in found.items())
            yield (
                f"ordinary recipe, 8 runs, seed {seed}, `{engine}`",
                f"{shown}; {'' if inside else 'not '}within the plain intervals",
            )


def device(data: Path, scratch: Path) -> Rows:
    """At full size on a CUDA device, and else at a size that only shows that it runs. Some fits stand for all."""
    cuda = fresh(torch.cuda.is_available)
    where, name = ("cuda", fresh(torch.cuda.get_device_name)) if cuda else ("cpu", "the CPU, at small size")
    counts, sizes = ({"runs": _RUNS, "twins": _TWINS}, {}) if cuda else ({"runs": 4}, {"size": 400, "epochs": 2})
    per_fit = fresh(plain_fits, data, "mnist", 4, device=where, **sizes) / 4
    found = fresh(study, data, "mnist", scratch / "device-mlp", device=where, **counts, **sizes)
    yield from _against_the_loop(f"MLP on {name}", per_fit, found)
    runs, recipe = (8, _LARGE) if cuda else (4, _TINY)
    per_fit = fresh(recipe_fits, data, recipe, 1, where)
    found = fresh(recipe_study, data, recipe, scratch / "device-resnet", where, runs=runs)
    yield from _against_the_loop(f"ResNet-9 on {name}", per_fit, found)
