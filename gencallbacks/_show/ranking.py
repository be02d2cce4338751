"""A ranking in words and as a table, for `compare` and for sweeps."""

from collections.abc import Sequence

from gencallbacks._report.quantity import Quantity
from gencallbacks._report.ranking import Place, Ranking
from gencallbacks._show.text import format_of_metric, listed, number, percent

_WHOSE = {
    "pool": "retrained copies, on examples that each left out",
    "outside": "retrained copies, on your own held-out data",
    "model": "your own models, on your held-out data",
    "report": "retrained copies, as their reports give it",
}
_NAMED = 3


def verdict(ranking: Ranking) -> str:
    """Which study to pick, or why none can be."""
    if not ranking.ranked:
        return "No pick: fewer than two studies have a held-out loss of the same kind."
    first, *others = ranking.ranked
    what = f"{'highest' if ranking.metric.higher_is_better else 'lowest'} {_what(ranking)}"
    if ranking.basis == "report":
        return f"No pick: {first.name} has the {what}, but {others[0].behind.reason}"
    unclear = [place for place in others if place.behind.is_noise]
    if unclear:
        return f"Too close to call: {first.name} has the {what}, but {_why_unclear(unclear, others)}."
    by = "" if ranking.metric.is_loss else f" in {ranking.metric.title}"
    lead = f"ahead of {others[0].name}{by} by {_amount(ranking, others[0].behind)}"
    if ranking.winner is None:
        return f"No pick: {first.name} has the {what}, {lead}, but perhaps not because of its setting."
    among = "" if len(ranking.ranked) == len(ranking.places) else " of those ranked"
    return f"Best{among}: {first.name}, {lead}."


def _why_unclear(unclear: Sequence[Place], others: Sequence[Place]) -> str:
    """A study that is further behind than one which is clearly behind is not close, but erratic."""
    nearest_clear = min((place.behind.value or 0 for place in others if place not in unclear), default=float("inf"))
    close = [place for place in unclear if (place.behind.value or 0) < nearest_clear]
    erratic = [place for place in unclear if place not in close]
    reasons = [f"{_listed(close)} may be as good"] if close else []
    reasons += [f"the runs of {_listed(erratic)} vary too much to rule it out"] if erratic else []
    return ", and ".join(reasons)


def notes(ranking: Ranking) -> list[str]:
    """What limits the ranking. Each doubt is given once, with the studies that it is about."""
    doubted: dict[str, list[Place]] = {}
    for place in ranking.places:
        for doubt in place.doubts:
            doubted.setdefault(doubt, []).append(place)
    everyone, first = len(ranking.ranked) - 1, ranking.places[0].name
    return [
        *(x if len(places) == everyone else f"{first} against {_listed(places)}: {x}" for x, places in doubted.items()),
        *(f"{place.name} is not ranked: {place.behind.reason}" for place in ranking.places[len(ranking.ranked) :]),
        *ranking.notes,
    ]


def caption(ranking: Ranking) -> str:
    constant, show = ranking.metric.constant, format_of_metric(ranking.metric)
    guess = "" if constant is None else f" A constant guess has {show(constant)}."
    return f"The {_what(ranking)} is that of {_WHOSE[ranking.basis]}.{guess}"


def columns(ranking: Ranking) -> list[str]:
    """The headers over `cells`."""
    return [_what(ranking), "behind (95% interval)"]


def cells(place: Place, ranking: Ranking) -> list[str]:
    """A study's metric, and how far it is behind the first."""
    behind = "" if place is ranking.places[0] or place.behind.value is None else _amount(ranking, place.behind)
    return [format_of_metric(ranking.metric)(place.value), behind]


def _amount(ranking: Ranking, behind: Quantity) -> str:
    """A difference with its interval. That of two percentages is in points."""
    if ranking.metric.unit != "share":
        return f"{number(behind.value)} ({number(behind.low)} to {number(behind.high)})"
    value, low, high = (percent(each).removesuffix("%") for each in (behind.value, behind.low, behind.high))
    return f"{value} points ({low} to {high})"


def _what(ranking: Ranking) -> str:
    return f"held-out {ranking.metric.title}"


def _listed(places: Sequence[Place]) -> str:
    names = [place.name for place in places]
    return listed(names if len(names) <= _NAMED else [*names[: _NAMED - 1], f"{len(names) - _NAMED + 1} others"], "; ")
