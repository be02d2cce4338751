"""`report.html`: the answer, the charts that back it in the same order, and the theory's figures in a fold."""

from collections.abc import Iterable, Sequence

from gencallbacks._report.quantity import DOUBTS, Bound, Quantity, rare_outcomes
from gencallbacks._report.report import FILE, PAGE_FILE, Report
from gencallbacks._report.selections import quantities
from gencallbacks._show import earlier, theory
from gencallbacks._show.first_screen import FAILED, FINDINGS, NOTE, Paragraph, paragraphs
from gencallbacks._show.formula import typeset
from gencallbacks._show.gallery import example_sections
from gencallbacks._show.markup import Html, chart_section, document, fold, section, status, table, tag
from gencallbacks._show.names import title_of
from gencallbacks._show.panel import Panel
from gencallbacks._show.panels import audit_panels, decision_panels, further_panels, main_panels
from gencallbacks._show.text import (
    Format,
    format_of,
    format_of_loss,
    interval,
    interval_of_value,
    number,
    value_or_limit,
)
from gencallbacks._show.verdict import headline

_TITLE = "Generalization report"
_FORMULA = (
    "The formula of Zhang, Liu and Tao (2018). H is the number of layers, n that of training examples, I the "
    "information that the weights hold about those, and eta the share of it that a layer hands on. K R is twice the "
    "range of the loss. You need none of it to choose between settings."
)


def page(report: Report) -> str:
    """The whole page, as one self-contained HTML document."""
    answer, of_earlier_method = paragraphs(report), _earlier_figures(report)
    report = earlier.without_earlier(report)
    main, decisions = main_panels(report), decision_panels(report)
    audit, further = audit_panels(report), further_panels(report)
    examples = example_sections(report)
    kind = "verdict failed" if any(each.topic == FAILED for each in answer) else "verdict"
    research = [_doubts(report), _charts(further)]
    body = [
        tag("h1", _TITLE),
        tag("p", headline(report), kind="faint"),
        tag("section", *_paragraphs(answer), kind=kind),
        _charts(decisions),
        examples.get("probably_mislabelled", Html("")),
        _charts(audit),
        examples.get("most_memorised", Html("")),
        _bound_and_gap(report),
        _charts(main),
        of_earlier_method,
        fold("For research: eta by layer, all other bounds, and the transport cost", *research),
        *_details(report),
    ]
    return document(_TITLE, body, [*decisions, *audit, *main, *further])


def notebook_view(report: Report) -> str:
    """The answer alone, with no script and no style sheet, so that a notebook stays small."""
    where = [] if report.path is None else [tag("p", "The charts are in ", tag("code", str(report.path / PAGE_FILE)))]
    return tag(
        "div", tag("p", tag("b", f"Generalization: {headline(report)}")), *_paragraphs(paragraphs(report)), *where
    )


def _paragraphs(answer: Iterable[Paragraph]) -> list[Html]:
    found = []
    for topic, text in answer:
        parts = [tag("code", part) if place % 2 else part for place, part in enumerate(text.split("`"))]
        label = [] if topic in (FAILED, FINDINGS) else [tag("b", f"{topic}: ")]
        # A notebook would take text between dollar signs for a formula.
        found.append(tag("p", *label, *parts, kind=f"tex2jax_ignore mathjax_ignore{' note' if topic == NOTE else ''}"))
    return found


def _charts(panels: Sequence[Panel]) -> Html:
    return tag("div", *map(chart_section, panels), kind="panels") if panels else Html("")


def _bound_and_gap(report: Report) -> Html:
    """The formula and its figures as cards. They are of the runs, or without those of the user's model."""
    subject, show = theory.subject_of(report), format_of_loss(report)
    bound = subject.bounds["contraction"]
    if subject.information.value is None:
        return Html("")
    eta = subject.contraction.eta if isinstance(subject, Report) else subject.eta
    cards: list[tuple[str, Quantity, Format]] = [
        ("Observed gap", subject.gap, show),
        ("Contraction bound", bound, show),
        ("Information, nats", subject.information, number),
        ("eta", eta, number),
    ]
    readings = filter(None, [theory.on_information(report), theory.when_the_gap_began(report)])
    return section(
        f"The contraction bound beside the gap of {'the runs' if isinstance(subject, Report) else 'your model'}",
        _FORMULA,
        typeset(bound, show),
        tag("div", *(_card(*each) for each in cards if each[1].value is not None), kind="cards"),
        *(tag("p", each) for each in readings),
    )


def _card(title: str, quantity: Quantity, show: Format) -> Html:
    span = f"95% interval {interval(quantity, show)}" if interval_of_value(quantity) else ""
    # Beside a gap, "ok" would read as praise.
    plain = quantity.status == "ok" and not isinstance(quantity, Bound)
    value = tag("div", tag("b", value_or_limit(quantity, show)), "" if plain else status(quantity.status))
    return tag("div", tag("h2", title), value, tag("p", span, kind="faint"), kind="card")


def _doubts(report: Report) -> Html:
    """The section that lists the quantities whose status is not "ok"."""
    items = []
    for name, doubt in DOUBTS.items():
        doubted = [title_of(key, quantity) for key, quantity in quantities(report) if quantity.status == name]
        layers = sum(layer.information.status == name for layer in report.layers)
        if layers:
            doubted.append(f"the information after {layers} of {len(report.layers)} layers")
        if doubted:
            items.append(tag("li", status(name), f" {doubt.legend}: {'; '.join(doubted)}."))
    reading = "Only the certificate is a guarantee. Each bound is an estimate, and is about an expected gap."
    few = f" {rare_outcomes(report.runs)}" if report.gap.value is not None else ""
    return section("Which numbers to distrust", reading + few, tag("ul", *items))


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


def _details(report: Report) -> list[Html]:
    """Two folded tables: every quantity of today's method, and the settings that Lightning logs."""
    rows = []
    for key, each in quantities(report):
        if not each.earlier_method and (report.n or key.startswith("model")):
            show = format_of(each, report)
            cells = value_or_limit(each, show), interval(each, show), show(each.null), number(each.out_of_fold)
            rows.append([title_of(key, each), *cells, status(each.status), each.note.replace("`", '"')])
    numbers = table(["figure", "value", "95% interval", "null", "out of fold", "status", "note"], rows)
    engine = {"engine": f"{report.engine}. {report.engine_note}"} if report.engine else {}
    listed = {**report.logged_settings, **engine}
    settings = [table(["setting", "value"], ([key, str(value)] for key, value in listed.items()))]
    if report.settings:
        settings.append(tag("p", f"Settings that Lightning does not log are only in {FILE}.", kind="faint"))
    checks = [tag("p", check.note) for check in report.checks if check.passed]
    return [
        fold("Every figure, with its note", tag("section", *checks, numbers)),
        fold("Settings", tag("section", *settings)),
    ]
