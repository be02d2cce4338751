"""`report.html`: the verdict and the charts that back it, then the theory's figures."""

import html
from collections.abc import Sequence

from gencallbacks._report import (
    DOUBTS,
    FILE,
    SUSPECTS_FILE,
    Bound,
    Example,
    Quantity,
    Report,
    bound_keys,
    failed_checks,
    quantities,
)
from gencallbacks._show import earlier, own_model, theory
from gencallbacks._show.markup import Html, chart_section, document, section, status, table, tag
from gencallbacks._show.panel import Panel
from gencallbacks._show.panels import audit_panels, decision_panels, further_panels, main_panels
from gencallbacks._show.text import interval, interval_of_value, number, value_or_limit
from gencallbacks._show.verdict import findings, headline, next_steps, notes
from gencallbacks._shown_examples import shown_examples, suspects

_TITLE = "Generalization report"
_OFTEN_WRONG = 0.25
_BEHIND = (
    "The rest is for research on generalization: each layer's eta, the bounds, and the information that they "
    "rest on. None of it is needed to choose between settings."
)


def page(report: Report) -> str:
    """The whole page, as one self-contained HTML document."""
    of_earlier_method, report = _earlier_figures(report), earlier.without_earlier(report)
    main, decisions = main_panels(report), decision_panels(report)
    audit, further = audit_panels(report), further_panels(report)
    examples = _examples(report)
    readings = filter(None, [theory.on_information(report), theory.when_the_gap_began(report)])
    body = [
        tag("h1", _TITLE),
        tag("p", headline(report), kind="faint"),
        _verdict(report),
        *_gap_and_formula(report),
        _charts(main),
        _charts(decisions),
        _charts(audit),
        examples.get("probably_mislabelled", Html("")),
        _doubts(report),
        section("What lies behind the gap", _BEHIND, *(tag("p", each) for each in readings)),
        _charts(further),
        examples.get("most_memorised", Html("")),
        of_earlier_method,
        _details(report),
    ]
    return document(_TITLE, body, [*main, *decisions, *audit, *further])


def notebook_view(report: Report) -> str:
    """The page inside a frame, which keeps a notebook's styles and scripts apart from the page's."""
    size, content = "width: 100%; height: 900px; border: 0", html.escape(page(report))
    return f'<iframe sandbox="allow-scripts allow-downloads" style="{size}" srcdoc="{content}"></iframe>'


def _charts(panels: Sequence[Panel]) -> Html:
    return tag("div", *map(chart_section, panels), kind="panels") if panels else Html("")


def _verdict(report: Report) -> Html:
    failed, sentences = failed_checks(report), findings(report)
    paragraphs = [*failed, " ".join(sentences[len(failed) :])]
    if report.gap.value is None and (report.n or not sentences):
        reason = (report.gap.reason or "").capitalize()
        paragraphs.append(f"There is no result{' from the runs' * bool(sentences)} yet. {reason}")
    steps = [tag("p", tag("b", f"{topic}: "), _plain(text)) for topic, text in next_steps(report).items()]
    kind = "verdict failed" if failed else "verdict"
    return tag("section", *(tag("p", _plain(each)) for each in paragraphs if each), *steps, kind=kind)


def _plain(text: str) -> str:
    return text.replace("`", '"')


def _gap_and_formula(report: Report) -> list[Html]:
    """A row of cards, and the formula with its numbers. They are of the runs, or without those of the user's model."""
    model = report.model
    own = report.model_gap if model is None else model.gap
    which = "" if model is None else f"{own_model.which_weights(model)}, "
    cards: list[tuple[str, Quantity, str]] = [
        ("Your own model's gap", own, f"{which}trained on {own.n}, against your {own.against} data"),
        ("Observed gap", report.gap, "of the runs: held-out loss minus training loss"),
    ]
    if report.gap.value is None and model is not None:
        cards += [
            ("Its contraction formula", model.bounds["contraction"], "with its measured eta; an estimate"),
            ("Its information, nats", model.information, "about its training set; a lower estimate"),
        ]
    meaning = "on the expected gap; an estimate"
    cards += [(f"{key.capitalize()} bound", report.bounds[key], meaning) for key in bound_keys(report, "headline")]
    cards.append(("Information, nats", report.information, "about the training set; a lower estimate"))
    filled = " ".join(line.strip() for line in theory.formula(report))
    row = tag("div", *(_card(*each) for each in cards if each[1].value is not None), kind="cards")
    if not (inputs := theory.ingredients(report)):
        return [row]
    reading = tag("p", _plain(f"{inputs}. {theory.on_the_bound(report)}"), kind="faint")
    return [row, tag("section", tag("code", filled), reading)]


def _card(title: str, quantity: Quantity, meaning: str) -> Html:
    span = f"95% interval {interval(quantity)}" if interval_of_value(quantity) else ""
    # Beside a gap, "ok" would read as praise.
    plain = quantity.status == "ok" and not isinstance(quantity, Bound)
    value = tag("div", tag("b", value_or_limit(quantity)), "" if plain else status(quantity.status))
    return tag("div", tag("h2", title), value, *(tag("p", s, kind="faint") for s in (span, meaning)), kind="card")


def _doubts(report: Report) -> Html:
    """The section that lists the quantities whose status is not "ok", and the notes."""
    items = []
    for name, doubt in DOUBTS.items():
        doubted = [key.removeprefix("bounds/") for key, quantity in quantities(report) if quantity.status == name]
        if layers := sum(layer.information.status == name for layer in report.layers):
            doubted.append(f"the information after {layers} of {len(report.layers)} layers")
        if doubted:
            items.append(tag("li", status(name), f" {doubt.legend}: {', '.join(doubted)}."))
    reading = "Only the certificate is a guarantee. Each bound is an estimate, and is about an expected gap."
    items += [tag("li", _plain(note)) for note in notes(report)]
    return section("Which numbers to distrust", reading, tag("ul", *items))


def _examples(report: Report) -> dict[str, Html]:
    """A section for each list of examples that is not empty."""
    rest = "Numbers are indices in your dataset; examples.csv has the whole pool."
    error = (report.heldout_loss.value or 0) if report.classification else 0
    hard = "They may just be hard."
    listed = f" {SUSPECTS_FILE} lists all such examples." if suspects(report.examples) else ""
    if error > _OFTEN_WRONG:
        hard = f"But this learner gets {error:.0%} of unseen examples wrong, so many of these labels may be right."
    texts = {
        "most_memorised": ("Which examples are memorised most?", "Runs fit them far better if they trained on them."),
        "probably_mislabelled": (
            f"Which {'labels' if report.classification else 'targets'} are probably wrong?",
            f"Runs that never saw them are most sure of something else. {hard}{listed}",
        ),
    }
    lists = {key: shown for key, shown in shown_examples(report).items() if shown}
    return {key: section(texts[key][0], f"{texts[key][1]} {rest}", _gallery(shown)) for key, shown in lists.items()}


def _gallery(examples: Sequence[Example]) -> Html:
    """The examples as pictures, or as a short table if some have none."""
    if not all(example.picture for example in examples):
        header = ["index", "label", "taken for", "loss with it", "loss without it", "held-out score"]
        return table(header, map(_example_row, examples[:10]))
    return tag("div", *map(_picture, examples), kind="gallery")


def _example_row(example: Example) -> list[str]:
    numbers = map(number, (example.loss_with, example.loss_without, example.heldout_score))
    return [str(example.source_index), example.label or "", example.heldout_prediction or "", *numbers]


def _picture(example: Example) -> Html:
    index = f"#{example.source_index}"
    caption = [tag("b", example.label or ""), tag("br"), index]
    if example.heldout_prediction not in (None, example.label):
        caption += [tag("br"), f"taken for {example.heldout_prediction}"]
    losses = f"loss {number(example.loss_with)} with it, {number(example.loss_without)} without it"
    image = tag("img", src=f"data:image/png;base64,{example.picture}", alt=index, title=losses)
    return tag("figure", image, tag("figcaption", *caption))


def _earlier_figures(report: Report) -> Html:
    """The section with every figure of the earlier method, as it was stored. Empty if the report has none."""
    rows = []
    for name, by_place in earlier.figures(report).items():
        values = [tag("div", _as_stored(place, each), kind="whole") for place, each in by_place.items()]
        notes = dict.fromkeys(each.note for each in by_place.values())
        rows.append(
            [tag("div", name, kind="whole"), tag("div", *values), tag("div", *(tag("div", note) for note in notes))]
        )
    header = ["figure of the earlier method", "value (95% interval)", "note"]
    return section(earlier.TITLE, earlier.CAUTION, table(header, rows)) if rows else Html("")


def _as_stored(place: str, quantity: Quantity) -> str:
    span = f" ({interval(quantity)})" if interval(quantity) else ""
    found = f"{number(quantity.value)}{span}, {quantity.status}"
    return f"{place}: {found}" if place else found


def _details(report: Report) -> Html:
    """Two folded tables: every quantity of today's method, and the settings that Lightning logs."""
    rows = [
        [name, value_or_limit(q), interval(q), number(q.null), number(q.out_of_fold), status(q.status), q.note]
        for name, q in quantities(report)
        if not q.earlier_method and (report.n or name.startswith("model"))
    ]
    numbers = table(["figure", "value", "95% interval", "null", "out of fold", "status", "note"], rows)
    engine = {"engine": f"{report.engine}. {report.engine_note}"} if report.engine else {}
    listed = {**report.logged_settings, **engine}
    settings = [table(["setting", "value"], ([key, str(value)] for key, value in listed.items()))]
    if report.settings:
        settings.append(tag("p", f"Settings that Lightning does not log are only in {FILE}.", kind="faint"))
    checks = [tag("p", check.note) for check in report.checks if check.passed]
    every = tag("details", tag("summary", "Every figure, with its note"), *checks, numbers)
    return tag("section", every, tag("details", tag("summary", "Settings"), *settings))
