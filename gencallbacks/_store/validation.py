"""Checks of manifest.json and request.json, which have no checksum and which people edit."""

from collections.abc import Callable
from dataclasses import fields
from functools import cache

import numpy as np
from pydantic import TypeAdapter, ValidationError

from gencallbacks._errors import SetupError
from gencallbacks._metric_names import checked_metric_name
from gencallbacks._plan import MIN_RUNS, MOST_COUNT, Plan
from gencallbacks._store.records import Manifest, Pool, Request
from gencallbacks._validation import checked_constant, checked_eta, checked_loss_range, whole_number

_adapter: Callable[[object], TypeAdapter[object]] = cache(TypeAdapter)


def check_fields(content: Manifest | Request) -> None:
    """Raise `SetupError` for a field that does not have its annotated type, or has a value that no study can have."""
    for each in fields(content):
        try:
            _adapter(each.type).validate_python(getattr(content, each.name), strict=True)
        except ValidationError as error:
            raise SetupError(f"`{each.name}` has no valid value ({error.errors()[0]['msg']}).") from None
    if isinstance(content, Request):
        whole_number("runs", content.runs, 0, most=MOST_COUNT)
        checked_eta(content.eta)
        if content.metric:
            checked_metric_name(content.metric)
        checked_constant("K", content.K)
        checked_loss_range(content.loss_range)
        if content.vc_dimension is not None:
            whole_number("vc_dimension", content.vc_dimension, 1)
        return
    whole_number("n", content.n, 1, most=content.size // 2)
    whole_number("seed", content.seed, 0)
    for name in ("twins", "repeats"):
        whole_number(name, getattr(content, name), 0, most=MOST_COUNT)
    whole_number("probe_pairs", content.probe_pairs, 1)
    pairs = min(Manifest.curve_pairs, content.probe_pairs)
    if content.curve_pairs != pairs:
        raise SetupError(f"`curve_pairs` must be {pairs} with this `probe_pairs`, not {content.curve_pairs}.")
    if content.budget_pairs is not None:
        whole_number("budget_pairs", content.budget_pairs, 2, most=content.probe_pairs)
    if any(len(row) != 6 for row in content.course):
        raise SetupError("each row of `course` must have six numbers.")
    for epoch in content.checkpoints:
        whole_number("checkpoints", epoch, 1)


def check_plan(manifest: Manifest, pool: Pool) -> None:
    """Raise `SetupError` if the manifest's plan is not the one that drew the stored pool."""
    if manifest.n != len(pool.signature):
        raise SetupError(f"`n` is {manifest.n}, but the stored runs have n = {len(pool.signature)}.")
    plan = Plan(manifest.size, manifest.n, MIN_RUNS, manifest.twins, manifest.repeats, manifest.seed)
    if not np.array_equal(plan.signature(), pool.signature):
        raise SetupError(f"`seed` is {manifest.seed}, but the stored runs were drawn with another seed.")
