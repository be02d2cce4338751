"""The pages, in a real browser."""

import csv
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from gencallbacks import load_report
from gencallbacks._analyse.analysis import analyse
from gencallbacks._cli.main import main
from gencallbacks._show.page import page
from gencallbacks._show.panels import panels
from tests.support.reports import HOSTILE, by_hand
from tests.support.stores import FORMAT_1, simulated
from tests.support.training import loader, measure

MARKS = ".point, .heatmaplayer image"


@pytest.fixture(scope="module")
def wide(opened, study):
    """The study's page, which takes seconds to open, for the tests that only look at it."""
    return opened(study / "report.html")


def assert_drawn(tab, keys):
    tab.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    for key in keys:
        tab.locator(f"#chart-{key}").locator(MARKS).first.wait_for(state="attached", timeout=60_000)
        assert tab.locator(f"#chart-{key} .nsewdrag").bounding_box()["width"] > 100
    assert tab.locator(".chart").count() == len(keys)


@pytest.mark.parametrize("width", [1200, 380])
@pytest.mark.slow
def test_every_chart_is_drawn_without_an_error_or_a_request(opened, wide, study, width):
    tab, problems = wide if width == 1200 else opened(study / "report.html", width)
    keys = [panel.key for panel in panels(load_report(study))]
    assert len(keys) == len(set(keys)) > 12
    assert_drawn(tab, keys)
    assert tab.evaluate("[...document.images].filter(image => image.naturalWidth == 8).length") == 48
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert "of unseen examples wrong" in tab.locator("section").first.inner_text()
    assert problems == []


@pytest.mark.slow
def test_the_charts_hold_the_reports_numbers_and_vacuous_bounds_do_not_flatten_them(wide, study):
    (tab, _), report = wide, load_report(study)
    assert_drawn(tab, [panel.key for panel in panels(report)])
    chart = "document.getElementById('chart-bounds')"
    useful = [bound for bound in report.bounds.values() if bound.status not in ("vacuous", "noise", "unavailable")]
    assert {bound.value for bound in useful} <= set(tab.evaluate(f"{chart}.data[1].x"))
    assert tab.evaluate(f"{chart}.layout.xaxis.range[1]") < 1.5 < report.bounds["contraction_weights"].value
    assert tab.evaluate("document.getElementById('chart-bounds_by_epoch').data[1].y") == [
        m.gap.value for m in report.curve
    ]


@pytest.mark.slow
def test_names_stay_text_in_the_page_and_the_csv(wide, study):
    tab, problems = wide
    assert tab.title() == "Generalization report"
    assert set(tab.locator("figcaption b").all_inner_texts()) >= set(HOSTILE[:2])
    ticks = tab.locator("#chart-eta_by_layer .ytick").all_text_contents()
    assert [tick.split()[0] for tick in ticks] == ["</script><b>", "=1+1"]
    assert (tab.locator("script").count(), tab.locator("main a[href]").count(), problems) == (3, 0, [])
    assert {row["label"] for row in csv.DictReader((study / "examples.csv").open())} == {
        HOSTILE[0],
        "'=1+1",
        HOSTILE[2],
    }


@pytest.mark.slow
def test_the_charts_follow_the_order_of_the_answer_and_the_theory_is_folded(opened):
    Path("page.html").write_text(page(report := by_hand()), encoding="utf-8")
    tab, problems = opened("page.html")
    visible = tab.eval_on_selector_all("main > .panels .chart", "all => all.map(each => each.id.slice(6))")
    order = ["loss_by_epoch", "error_by_class", "model_privacy", "information_by_layer", "model_information_by_layer"]
    assert [key for key in visible if key in order] == order
    assert visible[-1] == order[-1]
    assert tab.locator("math mfrac").first.bounding_box()["height"] > 25
    assert tab.locator(".formula").inner_text().split()[-1] == "64.5%"
    assert_drawn(tab, [panel.key for panel in panels(report)])
    assert not re.search(
        r"[a-z]/[a-z]+_|bounds/|model/|no_contraction",
        " ".join(tab.locator("td:first-child, li, .ytick").all_text_contents()),
    )
    assert all(tick.endswith("%") for tick in tab.locator("#chart-bounds .xtick").all_text_contents())
    drawn = tab.eval_on_selector_all(".chart", "all => all.map(each => each.id)")
    assert {"chart-model_privacy", "chart-model_exposed_by_level", "chart-transport_predictions"} <= set(drawn)
    assert [tab.locator(f"#chart-{key}_by_layer .js-line").count() for key in ("information", "eta")] == [1, 0]
    assert problems == []


@pytest.mark.slow
@pytest.mark.parametrize("width", [1200, 380])
def test_texts_that_hold_markup_stay_text_on_the_page_and_in_a_notebook(opened, width):
    text = f"{' '.join(HOSTILE)} <img src=x onerror=alert(1)> {'w' * 300}"
    options = {"describe": lambda example: text, "bounds": {"a.b": lambda runs: 1 / 0}, "metric": "auroc"}
    report = measure(train=loader(200), val=loader(200, 1), **options).report
    Path("cell.html").write_text(replace(report, notes=[text])._repr_html_(), encoding="utf-8")
    assert Path("cell.html").stat().st_size < 5000
    for file in (report.path / "report.html", "cell.html"):
        tab, problems = opened(file, width)
        assert text in tab.inner_text("body")
        assert (tab.locator("img, a:not(.modebar-btn)").count(), tab.title() == "x", problems) == (0, False, [])
    assert opened(report.path / "report.html", width)[0].evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("runs", [2, 8])
@pytest.mark.slow
def test_a_study_without_a_result_or_without_a_signal_has_a_page(opened, runs):
    report = analyse(simulated("blind", lambda trained, rng: 0 * trained, runs=runs))
    Path("page.html").write_text(page(replace(report, notes=["<i>"])), encoding="utf-8")
    tab, problems = opened("page.html")
    assert_drawn(tab, [panel.key for panel in panels(report)])
    assert ("no result yet" if runs == 2 else "no clear gap") in tab.inner_text("main")
    assert ("<i>" in tab.inner_text("main"), problems) == (True, [])


@pytest.mark.slow
def test_the_page_of_compare_has_the_verdict_the_settings_and_its_charts(opened, study):
    for name, lr in (("slow", 0.001), ("<b>", 0.05)):
        report = load_report(shutil.copytree(study, name))
        changed = replace(report, settings={**report.settings, "model.lr": lr}, logged_settings={"model.lr": lr})
        Path(name, "report.json").write_text(json.dumps(changed.to_dict()))
    main(["compare", "slow", "<b>"])
    tab, problems = opened("compare.html")
    charts = ["behind", "heldout_curves", "curves", "gap", "bounds_contraction", "information"]
    assert_drawn(tab, [*charts, "information_in_outputs", "eta"])
    assert tab.inner_text(".verdict").startswith("Too close to call: slow has the lowest held-out error, but <b> may")
    assert tab.locator("table").nth(1).inner_text().split() == ["slow", "<b>", "model.lr", "0.001", "0.05"]
    assert problems == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["one", "./one"], "two different studies"),
        (["one", "nowhere"], "not a study"),
        (["one", "two", "--out=data.csv"], "must name an HTML file"),
        (["one", "two", "--out=one/report.html"], "other than a study's own report"),
    ],
)
def test_compare_refuses_what_is_not_two_studies_and_a_page(capsys, arguments, message):
    for name in ("one", "two"):
        shutil.copytree(FORMAT_1, name)
    before = set(Path().rglob("*"))
    with pytest.raises(SystemExit, match="2"):
        main(["compare", *arguments])
    assert message in capsys.readouterr().err
    assert set(Path().rglob("*")) == before


@pytest.mark.slow
def test_figures_are_saved_as_png_and_pdf(study):
    main(["report", str(shutil.copytree(study, "copy")), "--figures"])
    for panel in panels(load_report(study)):
        assert len(Image.open(f"copy/figures/{panel.key}.png").getcolors(2**20)) > 50
        assert b"/Type3" not in Path(f"copy/figures/{panel.key}.pdf").read_bytes()
