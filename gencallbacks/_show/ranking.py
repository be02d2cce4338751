"""A ranking in words and as a table, for `compare` and for sweeps."""

from collections.abc import Sequence

from gencallbacks._ranking import Place, Ranking
from gencallbacks._show.text import amount, level, loss_word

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
    (first, *others), what = ranking.ranked, _what(ranking)
    if ranking.basis == "report":
        return f"No pick: {first.name} has the lowest {what}, but {others[0].behind.reason}"
    if close := [place for place in others if place.behind.is_noise]:
        return f"Too close to call: {first.name} has the lowest {what}, but {_listed(close)} may be as good."
    lead = f"ahead of {others[0].name} by {amount(ranking, others[0].behind)}"
    if ranking.winner is None:
        return f"No pick: {first.name} has the lowest {what}, {lead}, but perhaps not because of its setting."
    among = "" if len(ranking.ranked) == len(ranking.places) else " of those ranked"
    return f"Best{among}: {first.name}, {lead}."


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
    return f"The {_what(ranking)} is that of {_WHOSE[ranking.basis]}."


def columns(ranking: Ranking) -> list[str]:
    """The headers over `cells`."""
    return [_what(ranking), "behind (95% interval)"]


def cells(place: Place, ranking: Ranking) -> list[str]:
    """A study's loss, and how far it is behind the first."""
    behind = "" if place is ranking.places[0] or place.behind.value is None else amount(ranking, place.behind)
    return [level(ranking, place.heldout_loss), behind]


def _what(ranking: Ranking) -> str:
    return f"held-out {loss_word(ranking)}"


def _listed(places: Sequence[Place]) -> str:
    names = [place.name for place in places]
    *most, last = names if len(names) <= _NAMED else [*names[: _NAMED - 1], f"{len(names) - _NAMED + 1} others"]
    return f"{'; '.join(most)} and {last}" if most else last
