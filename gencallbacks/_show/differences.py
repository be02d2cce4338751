"""What tells studies apart: the settings in which they differ, and names for those whose folder is a digest."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import combinations

from gencallbacks._report.report import Report

_DIGEST = re.compile(r"(model-)?[0-9a-f]{12,16}(-\d+)?")
MISSING = "-"
_ABSENT_IF_UNSET = (".frozen", ".weight", ".pos_weight")
_MOST_IN_NAME = 3
# For each part of a fingerprint, what it is called and the sections of the settings that would explain a difference.
_PARTS = {
    "module": ("module's code", ("model", "self")),
    "initial weights": ("initial weights", ("model", "self")),
    "optimiser": ("optimiser or schedule", ("model", "self", "optimizer", "scheduler")),
    "training": ("loader or callbacks", ("trainer", "batch_size", "sampler")),
    "data": ("data", ("data", "examples", "groups", "n", "seed", "batch_size")),
    "measurement": ("loss_fn or layers", ()),
}


def differences(reports: Mapping[str, Report]) -> dict[str, list[str]]:
    """Each setting that is not the same in all studies, with its value in each.

    A difference in code or data that no setting explains has a row too, in which equal letters mean equal parts.
    """
    found, studies = _differing_settings(reports), list(reports.values())
    for part, (title, sections) in _PARTS.items():
        digests = [study.fingerprint.get(part) for study in studies]
        # A learner without layers has a digest of all its data, and not of the pool that its plan draws.
        planned = ("n", "seed") if not any(study.layers for study in studies) else ()
        related = [values for key, values in found.items() if key.partition(".")[0] in {*sections} - {*planned}]
        known = [index for index, digest in enumerate(digests) if digest]
        if any(digests[a] != digests[b] and all(x[a] == x[b] for x in related) for a, b in combinations(known, 2)):
            kinds = letters(filter(None, digests))
            found[title] = [kinds[digest] if digest else MISSING for digest in digests]
    return found


def names_of(reports: Mapping[str, Report]) -> dict[str, str]:
    """What to call the study in each folder. A digest gives way to the settings that tell it apart, or to a number."""
    telling = telling_apart(_differing_settings(reports))
    short = short_keys(list(telling))
    names = [", ".join(f"{short[key]}={values[i]}" for key, values in telling.items()) for i in range(len(reports))]
    if len(telling) > _MOST_IN_NAME or len(set(names)) < len(names):
        names = [f"study {number}" for number in range(1, len(reports) + 1)]
    pairs = zip(reports, names, strict=True)
    return {path: name if _DIGEST.fullmatch(path) and name not in reports else path for path, name in pairs}


def telling_apart(differing: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Those of some differing settings that each tell more studies apart than the ones before.

    >>> list(telling_apart({"width": ["1", "2", "2"], "parameters": ["5", "9", "9"], "lr": ["a", "a", "b"]}))
    ['width', 'lr']
    """
    telling: dict[str, list[str]] = {}
    kinds = 1
    for key, values in differing.items():
        more = len(set(zip(*telling.values(), values, strict=True)))
        if more > kinds:
            telling[key], kinds = values, more
    return telling


def with_letters(reports: Mapping[str, Report]) -> dict[str, Report]:
    """The reports for a page that is passed on: a letter stands for each value that Lightning does not log."""
    shown: dict[str, dict[str, str]] = {}
    for key in {key for report in reports.values() for key in report.settings}:
        having = [report for report in reports.values() if key in report.settings]
        if any(report.logged_settings.get(key) != report.settings[key] for report in having):
            shown[key] = letters(str(report.settings[key]) for report in having)
    found = {}
    for name, report in reports.items():
        lettered = {key: shown[key][str(value)] for key, value in report.settings.items() if key in shown}
        found[name] = replace(report, settings={**report.settings, **lettered})
    return found


def letters(values: Iterable[str]) -> dict[str, str]:
    """A letter for each distinct value, in the order in which they first come. Numbers follow Z.

    >>> letters(["0.1", "0.01", "0.1"])
    {'0.1': 'A', '0.01': 'B'}
    """
    distinct = enumerate(dict.fromkeys(values))
    return {value: chr(ord("A") + index) if index < 26 else f"#{index + 1}" for index, value in distinct}


def short_keys(keys: list[str]) -> dict[str, str]:
    """The last word of each key, if those tell them apart.

    >>> short_keys(["model.lr", "data.size"]), short_keys(["model.seed", "data.seed"])["data.seed"]
    ({'model.lr': 'lr', 'data.size': 'size'}, 'data.seed')
    """
    words = [key.rpartition(".")[2] for key in keys]
    return dict(zip(keys, words if len(set(words)) == len(keys) else keys, strict=True))


def _differing_settings(reports: Mapping[str, Report]) -> dict[str, list[str]]:
    columns = [{**each.settings, "runs": each.runs, "loss": each.loss} for each in reports.values()]
    found: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for column in columns for key in column):
        values = [str(column.get(key, MISSING)) for column in columns]
        # An optimiser's `lr` is often the model's, and need not be said twice.
        repeated = any(key.rpartition(".")[2] == x.rpartition(".")[2] and values == y for x, y in found.items())
        if len(_compared(key, values)) > 1 and not (repeated and key.startswith(("optimizer.", "self."))):
            found[key] = values
    return found


def _compared(key: str, values: list[str]) -> set[str]:
    """The values of a setting, less the gaps that say nothing new.

    A report on a model alone has no plan, and one of an earlier version no parts or schedule. A kind of layer that only
    some have shows in their lists of layers.
    """
    optional = key in ("n", "seed", "batch_size", "scheduler", "sampler") or key.startswith("self.")
    return set(values) - ({MISSING} if optional and not key.endswith(_ABSENT_IF_UNSET) else set())
