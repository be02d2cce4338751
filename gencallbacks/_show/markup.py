"""The parts of a self-contained page. Text is escaped here, and only `Html` is taken as it is."""

import html
import json
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files

from gencallbacks._show.charts import chart
from gencallbacks._show.panel import Panel
from gencallbacks._terminal import printable

# The browser itself then refuses any request.
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
# A chart inside a closed fold has no width, so it is drawn when that opens.
_DRAW = """
for (const [key, figure] of Object.entries(JSON.parse(document.getElementById("charts").textContent))) {
  const config = {responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]]};
  const place = document.getElementById("chart-" + key), fold = place.closest("details");
  const draw = () => Plotly.newPlot(place, figure.data, figure.layout, config);
  if (fold) fold.addEventListener("toggle", draw, {once: true}); else draw();
}
"""


class Html(str):
    """Markup that is safe already."""


def tag(name: str, *children: str, **attributes: str) -> Html:
    """An element. The attribute `kind` is its class.

    >>> tag("p", "<script>", tag("b", "x"), kind="a")
    '<p class="a">&lt;script&gt;<b>x</b></p>'
    """
    listed = "".join(f' {"class" if k == "kind" else k}="{html.escape(v)}"' for k, v in attributes.items())
    inner = "".join(child if isinstance(child, Html) else html.escape(printable(child)) for child in children)
    return Html(f"<{name}{listed}>" + ("" if name in ("img", "br") else f"{inner}</{name}>"))


def status(name: str) -> Html:
    return tag("span", name, kind=f"status {name}")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return tag("div", tag("table", tag("tr", *(tag("th", cell) for cell in header)), *lines), kind="scroll")


def section(title: str, reading: str, *content: str) -> Html:
    return tag("section", tag("h2", title), tag("p", reading.replace("`", '"'), kind="faint"), *content)


def fold(title: str, *content: str) -> Html:
    """A part of the page that is closed at first."""
    return tag("details", tag("summary", title), *content)


def chart_section(panel: Panel) -> Html:
    place = tag("div", id=f"chart-{panel.key}", kind="chart", role="img", **{"aria-label": panel.title})
    return section(panel.title, panel.reading, place)


def document(title: str, body: Sequence[Html], panels: Sequence[Panel]) -> str:
    """A whole HTML document. The body must hold a `chart_section` for each of the panels."""
    charts = json.dumps({panel.key: chart(panel) for panel in panels}, allow_nan=False).replace("<", "\\u003c")
    scripts = f'<script type="application/json" id="charts">{charts}</script>'
    scripts += f"<script>{_plotly()}</script><script>{_DRAW}</script>"
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"{tag('title', title)}<style>{files(__package__).joinpath('page.css').read_text(encoding='utf-8')}</style>"
        f"</head><body>{tag('main', *body)}{scripts if panels else ''}</body></html>"
    )


@cache
def _plotly() -> str:
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs())
