"""`report.html`: the verdict in plain words, then the panels."""

import html
from collections.abc import Sequence

from gencallbacks._report import Bound, Example, Quantity, Report, figures, shown_examples
from gencallbacks._show.markup import Html, chart_section, document, section, status, table, tag
from gencallbacks._show.panels import panels
from gencallbacks._show.terminal import formula, notes
from gencallbacks._show.text import interval, number, value_or_limit
from gencallbacks._show.verdict import since, verdict

_DOUBTS = {
    "violated": "Below the observed gap, so no bound here",
    "unproven": "A prediction that no theorem covers",
    "saturated": "At the estimator's ceiling; the truth may be far larger",
    "noise": "Cannot be told from noise; do not quote the value",
    "vacuous": "Beyond the range of the loss, so it says nothing",
}
_OFTEN_WRONG = 0.25
_FIRST_PANELS = ("bounds", "bounds_by_epoch", "information_by_layer", "information_by_layer_and_epoch")


def page(report: Report) -> str:
    found = panels(report)
    first = [panel for key in _FIRST_PANELS for panel in found if panel.key == key]
    sentences = verdict(report) or [f"There is no result yet. {report.gap.note.removeprefix('Missing: ').capitalize()}"]
    size = f"{report.runs} runs on {report.n} examples each; loss: {report.loss}"
    body = [
        tag("h1", f"Generalization of {report.settings.get('model', 'this learner')}"),
        tag("p", size, kind="faint"),
        tag(
            "section",
            *(tag("p", s) for s in [" ".join([sentences[0], *since(report)]), *sentences[1:]]),
            kind="verdict",
        ),
        _cards(report),
        tag("div", *map(chart_section, first), kind="panels"),
        _doubts(report),
        *_examples(report),
        tag("div", *(chart_section(panel) for panel in found if panel not in first), kind="panels"),
        _details(report),
    ]
    return document("Generalization report", body, found)


def framed(report: Report) -> str:
    """For a notebook, whose own styles and scripts stay apart from the page's."""
    size = "width: 100%; height: 900px; border: 0"
    return (
        f'<iframe sandbox="allow-scripts allow-downloads" style="{size}" srcdoc="{html.escape(page(report))}"></iframe>'
    )


def _cards(report: Report) -> Html:
    own = report.model_gap
    cards = [
        ("Observed gap", report.gap, "held-out loss minus training loss"),
        ("Contraction bound", report.bounds["contraction"], "the paper's formula"),
        ("Information, nats", report.information, "about the training set; a lower estimate"),
        ("Your own model's gap", own, f"trained on {own.n}, against your {own.against} data"),
    ]

    def card(title: str, figure: Quantity, meaning: str) -> Html:
        span = "" if figure.status == "noise" or not interval(figure) else f"95% interval {interval(figure)}"
        # Beside a gap, "ok" would read as praise.
        plain = figure.status == "ok" and not isinstance(figure, Bound)
        value = tag("div", tag("b", value_or_limit(figure)), "" if plain else status(figure.status))
        return tag(
            "div", tag("h2", title), value, tag("p", span, kind="faint"), tag("p", meaning, kind="faint"), kind="card"
        )

    return tag("div", *(card(*each) for each in cards if each[1].value is not None), kind="cards")


def _doubts(report: Report) -> Html:
    items = []
    for name, meaning in _DOUBTS.items():
        doubted = [key.removeprefix("bounds/") for key, figure in figures(report) if figure.status == name]
        if layers := sum(layer.information.status == name for layer in report.layers):
            doubted.append(f"the information in {layers} of {len(report.layers)} layers")
        if doubted:
            items.append(tag("li", status(name), f" {meaning}: {', '.join(doubted)}."))
    reading = "No bound is a certificate: each is about an expected gap, and none replaces a validation set."
    return section(
        "Which numbers to distrust",
        reading,
        tag("ul", *items, *(tag("li", n.replace("`", '"')) for n in notes(report))),
    )


def _examples(report: Report) -> list[Html]:
    rest = "Numbers are indices in your dataset; examples.csv has the whole pool."
    error = (report.heldout_loss.value or 0) if report.loss == "0-1 error" else 0
    hard = "They may just be hard."
    if error > _OFTEN_WRONG:
        hard = f"But this learner gets {error:.0%} of unseen examples wrong, so many of these labels may be right."
    texts = {
        "most_memorised": ("Which examples are memorised most?", "Runs fit them far better if they trained on them."),
        "probably_mislabelled": (
            f"Which {'labels' if report.loss == '0-1 error' else 'targets'} are probably wrong?",
            f"Runs that never saw them are most sure of something else. {hard}",
        ),
    }
    lists = {key: shown for key, shown in shown_examples(report).items() if shown}
    return [section(texts[key][0], f"{texts[key][1]} {rest}", _gallery(shown)) for key, shown in lists.items()]


def _gallery(examples: Sequence[Example]) -> Html:
    if not all(example.picture for example in examples):
        header = ["index", "label", "taken for", "loss with it", "loss without it", "held-out score"]
        numbers = [map(number, (e.loss_with, e.loss_without, e.heldout_score)) for e in examples]
        rows = [
            [str(e.source_index), e.label or "", e.heldout_prediction or "", *n]
            for e, n in zip(examples, numbers, strict=True)
        ]
        return table(header, rows[:10])

    def picture(example: Example) -> Html:
        wrong = example.heldout_prediction not in (None, example.label)
        lines = [f"#{example.source_index}", *([f"taken for {example.heldout_prediction}"] * wrong)]
        caption = tag(
            "figcaption", tag("b", example.label or ""), *(part for line in lines for part in (tag("br"), line))
        )
        losses = f"loss {number(example.loss_with)} with it, {number(example.loss_without)} without it"
        return tag(
            "figure", tag("img", src=f"data:image/png;base64,{example.picture}", alt=lines[0], title=losses), caption
        )

    return tag("div", *map(picture, examples), kind="gallery")


def _details(report: Report) -> Html:
    rows = [
        [name, value_or_limit(q), interval(q), number(q.null), status(q.status), q.note] for name, q in figures(report)
    ]
    settings = {**report.settings, **({"engine": f"{report.engine}. {report.engine_note}"} if report.engine else {})}
    return tag(
        "section",
        tag(
            "details",
            tag("summary", "Every figure, with its note"),
            tag("p", tag("code", " ".join(line.strip() for line in formula(report)))),
            table(["figure", "value", "95% interval", "null", "status", "note"], rows),
        ),
        tag(
            "details",
            tag("summary", "Settings"),
            table(["setting", "value"], ([k, str(v)] for k, v in settings.items())),
        ),
    )
