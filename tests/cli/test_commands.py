import json
import subprocess
import sys

import pytest

from gencallbacks import load_report
from gencallbacks._cli.main import main
from tests.support.training import files_of, measure


@pytest.mark.parametrize(
    ("n", "a", "exact", "shortcut"),
    [
        (1, 0.6, 0.216, 0.2160),
        (10, 0.2, 0.01098670, 0.1079),
        (10, 0.6, 0.01514669, 0.3442),
        pytest.param(100, 0.6, 0.00019414, 0.4103, marks=pytest.mark.slow),
    ],
)
def test_toy_is_within_three_percent_of_the_closed_forms(capsys, n, a, exact, shortcut):
    main(["toy", "--n", str(n), "--a", str(a), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["transport_exact"], found["gap_exact"]) == pytest.approx((exact, exact / 2), abs=1e-8)
    assert found["transport_shortcut"] == pytest.approx(shortcut, abs=1e-4)
    assert (found["transport"], found["gap"]) == pytest.approx((exact, exact / 2), rel=0.03)


def test_toy_explains_the_shortcut_without_loading_torch():
    code = (
        "import sys; from gencallbacks._cli.main import main; main(['toy', '--n=1']); assert 'torch' not in sys.modules"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "0.216" in printed
    assert "right only for" in printed


@pytest.mark.slow
def test_the_demo_finds_a_real_signal():
    main(["demo", "--out", "demo"])
    report = load_report("demo")
    assert report.information.status == report.bounds["contraction"].status == report.model_gap.status == "ok"
    assert report.bounds["contraction"].value > report.gap.value > 0.02


@pytest.mark.slow
def test_report_analyses_again_with_the_users_constants():
    first, runs = measure(out="study").report, files_of("study/runs")
    main(["report", "study", "--eta", "0.5,0.125", "--K", "2", "--R", "3"])
    bounds = load_report("study").bounds
    assert bounds["contraction_assumed"].inputs["eta"] == pytest.approx(0.25)
    assert bounds["contraction_weights"].inputs["KR"] == 6
    assert bounds["transport_weights"].value == pytest.approx(2 * first.transport.upper.value)
    main(["report", "study"])
    assert load_report("study") == first
    assert files_of("study/runs") == runs


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["toy", "--n", "0"], "`--n`"),
        (["toy", "--a", "1.5"], "`--a`"),
        (["report", "nowhere"], "not a study"),
        (["report", ".", "--eta", "2"], "(0, 1]"),
        (["report", ".", "--K", "-1"], "`K`"),
        (["report", ".", "--R", "1e308"], "`--R` can be at most"),
        (["run"], "Name the config"),
        (["run", "missing.yaml"], "cannot be read"),
    ],
)
def test_bad_input_gets_one_line_and_no_traceback(capsys, argv, message):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
