"""Checks of manifest.json and request.json, which have no checksum and which people edit."""

import json
from dataclasses import fields
from types import UnionType
from typing import get_args, get_origin

import numpy as np

from gencallbacks._errors import SetupError, checked_constant, checked_eta, checked_loss_range, is_number, whole_number
from gencallbacks._metric_names import checked_metric_name
from gencallbacks._plan import MIN_RUNS, MOST_COUNT, Plan
from gencallbacks._store.records import Manifest, Pool, Request


def check_fields(content: Manifest | Request) -> None:
    """Raise `SetupError` for a field that does not have its annotated type, or has a value that no study can have."""
    for each in fields(content):
        if not has_type(value := getattr(content, each.name), each.type):
            wanted = each.type.__name__ if get_origin(each.type) is None else each.type  # type: ignore[union-attr]
            raise SetupError(f"`{each.name}` must be {wanted}, not {json.dumps(value)[:80]}.")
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
    if content.curve_pairs != (pairs := min(Manifest.curve_pairs, content.probe_pairs)):
        raise SetupError(f"`curve_pairs` must be {pairs} with this `probe_pairs`, not {content.curve_pairs}.")
    if content.budget_pairs is not None:
        whole_number("budget_pairs", content.budget_pairs, 2, most=content.probe_pairs)
    if any(len(row) != 6 for row in content.course):
        raise SetupError("each row of `course` must have six numbers.")
    for epoch in content.checkpoints:
        whole_number("checkpoints", epoch, 1)


def has_type(value: object, annotation: object) -> bool:
    """Whether a value from JSON has a type. A whole number is a float too, but True is no number.

    >>> has_type([1, 0.5], float | list[float]), has_type(True, int | None), has_type({"a": "1"}, dict[str, int])
    (True, False, False)
    """
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return any(has_type(value, part) for part in parts)
    if origin is list:
        return isinstance(value, list) and all(has_type(item, parts[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(has_type(item, parts[1]) for item in value.values())
    return is_number(value) if annotation is float else type(value) is annotation


def check_plan(manifest: Manifest, pool: Pool) -> None:
    """Raise `SetupError` if the manifest's plan is not the one that drew the stored pool."""
    if manifest.n != len(pool.signature):
        raise SetupError(f"`n` is {manifest.n}, but the stored runs have n = {len(pool.signature)}.")
    plan = Plan(manifest.size, manifest.n, MIN_RUNS, manifest.twins, manifest.repeats, manifest.seed)
    if not np.array_equal(plan.signature(), pool.signature):
        raise SetupError(f"`seed` is {manifest.seed}, but the stored runs were drawn with another seed.")
