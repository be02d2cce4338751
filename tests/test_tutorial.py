"""The tutorial's script and commands, taken from the page itself, lead to the decision that the page states."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from gencallbacks import load_report
from gencallbacks._cli.main import main
from gencallbacks._show.diagnosis import diagnosis
from gencallbacks._show.verdict import next_steps
from tests.support.labels import suspect_rows
from tests.support.training import ROOT


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
def test_the_tutorial_leads_to_its_decision(monkeypatch, capsys):
    Path("train.py").write_text(*blocks("python"))
    for program, *arguments in map(shlex.split, "".join(blocks("sh")).splitlines()):
        capsys.readouterr()
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0])
        else:
            main(arguments)
    assert capsys.readouterr().out.strip().startswith("Best: dropout, ahead of wide")

    reports = {name: load_report(name) for name in ("wide", "dropout", "narrow")}
    assert min(reports, key=lambda name: reports[name].gap.value) == "narrow"
    steps, count = next_steps(reports["wide"]), reports["wide"].wrong_labels
    assert steps["Epochs"].startswith("It overfits")
    assert "no clear gain" in steps["More data"]
    assert count.low <= sum(each.source_index % 10 == 0 for each in reports["wide"].examples) == 119 <= count.high
    assert steps["Labels"].startswith("About")
    assert diagnosis(reports["dropout"], reports["dropout"].model.metric).endswith("Wrong labels could explain that.")
    assert sum(int(row["source_index"]) % 10 == 0 for row in suspect_rows("dropout")[:100]) >= 95
