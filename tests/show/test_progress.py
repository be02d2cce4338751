"""Progress in a log file and in a real notebook kernel."""

import os
from types import SimpleNamespace

import pytest

from gencallbacks._show.progress import Count, Expected, progress
from tests.support.training import ROOT

SETUP = """
import warnings
from gencallbacks._show import progress
from tests.support.training import Net, measure

progress._SECONDS_BETWEEN_UPDATES = 0
# Lightning's own, which come without us too.
warnings.filterwarnings("ignore", module="lightning")
"""
CLASS = """
class InACell(Net):
    def training_step(self, batch, index):
        return 2 * super().training_step(batch, index)
"""


@pytest.mark.parametrize(("visible", "lines"), [(True, 1), (False, 0)])
def test_a_log_file_gets_few_plain_lines(capsys, monkeypatch, visible, lines):
    monkeypatch.setattr("gencallbacks._show.progress._SECONDS_BETWEEN_LINES", 1e9)
    with progress(5, visible) as count:
        for _ in range(5):
            count.advance()
    said = [line.partition(",")[0] for line in capsys.readouterr().err.splitlines()]
    assert said == ["gencallbacks: 1 of 5 trainings done"] * lines


@pytest.mark.parametrize(
    ("expected", "ends", "left"),
    [
        (Expected(10, 5), [30, 50, 90], [95, 45, 35]),
        (Expected(10, 5, slots=2), [20, 22, 50], [25, 27, 5]),
        (Expected(50, 5, members=4), [40, 42, 44], [15, 13, 11]),
    ],
    ids=["one by one", "two workers", "a stack"],
)
def test_the_time_left_follows_the_pace_of_the_finished_trainings(monkeypatch, expected, ends, left):
    clock, said = iter([0, *ends]), []
    monkeypatch.setattr("gencallbacks._show.progress.time", SimpleNamespace(perf_counter=clock.__next__))
    count = Count(4, lambda done, text: said.append(float(text.split()[1])), expected)
    for _ in ends:
        count.advance()
    assert said == left


@pytest.mark.slow
def test_a_notebook_gets_one_bar_that_goes_away_and_no_warning(monkeypatch, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    sources = [SETUP, "measure(out='imported');", f"{CLASS}\nmeasure(InACell(), out='defined');"]
    notebook, updates = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *args):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"]["text/plain"])
            return super().process_message(message, *args)

    Client(notebook).execute()
    for cell in notebook.cells[1:]:
        shown = "".join(output.get("text") or output["data"]["text/plain"] for output in cell.outputs)
        assert "report.html" in shown
        assert "Warning" not in shown
        assert "gencallbacks: retraining" not in shown
    assert sum("5/5" in update for update in updates) == 2
