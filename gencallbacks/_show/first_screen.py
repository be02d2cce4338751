"""The report's answer, in the order in which the terminal, a notebook and the top of the page all give it."""

from typing import NamedTuple

from gencallbacks._report.report import Report
from gencallbacks._report.selections import failed_checks
from gencallbacks._show import earlier, privacy, theory
from gencallbacks._show.verdict import findings, next_steps, notes

FAILED, FINDINGS, NOTE, BOUND = "Failed check", "Findings", "Note", "Bound"


class Paragraph(NamedTuple):
    topic: str
    text: str


def paragraphs(report: Report) -> list[Paragraph]:
    """Failed checks, the user's model, what to try next, what it gives away, notes, and the bound beside the gap."""
    has_earlier, report = bool(earlier.figures(report)), earlier.without_earlier(report)
    failed, sentences = failed_checks(report), findings(report)
    own = sentences[len(failed) :]
    if not report.n and not sentences:
        own.append("There is no result.")
    elif report.gap.value is None and report.n and not failed:
        reason = report.gap.reason or ""
        own.append(f"There is no result{' from the runs' if own else ''} yet. {reason[:1].upper()}{reason[1:]}")
    found = [
        *((FAILED, text) for text in failed),
        (FINDINGS, " ".join(own)),
        *next_steps(report).items(),
        ("Privacy", privacy.sentence(report)),
        *((NOTE, text) for text in notes(report)),
        (NOTE, f"{earlier.TITLE}: on the page, and with `report --details`." if has_earlier else ""),
        ("Yours", theory.own_figures(report)),
        (BOUND, theory.on_the_bound(report)),
    ]
    return [Paragraph(topic, text) for topic, text in found if text]
