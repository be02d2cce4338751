"""The page's lists of single examples: as pictures, or as a table with their texts."""

from collections.abc import Sequence

from gencallbacks._report.parts import Example
from gencallbacks._report.report import SUSPECTS_FILE, Report
from gencallbacks._report.shown_examples import shown_examples, suspect_rows
from gencallbacks._show.markup import Html, section, table, tag
from gencallbacks._show.text import format_of_loss

_OFTEN_WRONG = 0.25
_ROWS = 10


def example_sections(report: Report) -> dict[str, Html]:
    """A section for each list of examples that is not empty."""
    rest = "The index is that in the dataset of your loader; examples.csv has the whole pool."
    error = (report.heldout_loss.value or 0) if report.classification else 0
    hard = "They may just be hard."
    listed = f" {SUSPECTS_FILE} lists all such examples." if len(suspect_rows(report.examples)) else ""
    if error > _OFTEN_WRONG:
        hard = f"But the runs get {error:.0%} of unseen examples wrong, so many of these labels may be right."
    texts = {
        "most_memorised": ("Which examples are memorised most?", "Runs fit them far better if they trained on them."),
        "probably_mislabelled": (
            f"Which {'labels' if report.classification else 'targets'} should you check first?",
            f"Runs that never saw them are most sure of something else. {hard}{listed}",
        ),
    }
    lists = {key: shown for key, shown in shown_examples(report).items() if shown}
    return {
        key: section(texts[key][0], f"{texts[key][1]} {rest}", _gallery(report, shown)) for key, shown in lists.items()
    }


def _gallery(report: Report, examples: Sequence[Example]) -> Html:
    """The examples as pictures, or as a short table if some have none."""
    if all(example.picture for example in examples):
        return tag("div", *(_picture(report, example) for example in examples), kind="gallery")
    show, loss, examples = format_of_loss(report), "error" if report.classification else "loss", examples[:_ROWS]
    columns = {
        "index": [str(each.index) for each in examples],
        "text": [tag("div", each.text, kind="text") if each.text else "" for each in examples],
        "label": [each.label or "" for each in examples],
        "taken for": [each.heldout_prediction or "" for each in examples],
        f"{loss} of the runs with it": [show(each.loss_with) for each in examples],
        "without it": [show(each.loss_without) for each in examples],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    return table(list(columns), zip(*columns.values(), strict=True))


def _picture(report: Report, example: Example) -> Html:
    index, show = f"index {example.index}", format_of_loss(report)
    caption = [tag("b", example.label or ""), tag("br"), index]
    if example.heldout_prediction not in (None, example.label):
        caption += [tag("br"), f"taken for {example.heldout_prediction}"]
    losses = f"{show(example.loss_with)} in runs with it, {show(example.loss_without)} without it"
    image = tag("img", src=f"data:image/png;base64,{example.picture}", alt=index, title=f"{report.loss}: {losses}")
    return tag("figure", image, tag("figcaption", *caption))
