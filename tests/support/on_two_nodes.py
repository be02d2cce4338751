"""A script: a study on two Ray nodes, one of which is killed. The nodes cannot import the module's class."""

import sys
from pathlib import Path

from experiments.cluster import killing_after, two_nodes
from tests.support.engines import assert_same_study
from tests.support.reporting import heard
from tests.support.training import measure, seeded

MODULE = """
import os, time, psutil
from tests.support.reporting import tell
from tests.support.training import Net

class OnlyHere(Net):
    def on_train_end(self):
        if "RAY_JOB_ID" in os.environ:
            tell(psutil.Process().parent().ppid())
            open({file!r}, "w").close()
            time.sleep(0.5)
"""


def main():
    with two_nodes() as kill:
        (folder := Path("driver").absolute()).mkdir()
        (folder / "only_here.py").write_text(MODULE.format(file=str(folder / "written by a copy")))
        sys.path.insert(0, str(folder))
        from only_here import OnlyHere

        def once_both_work():
            if len(set(nodes)) == 2:
                killed.append(kill())

        killed = []
        with heard() as nodes, killing_after(8, once_both_work) as written:
            found = measure(seeded(OnlyHere), runs=12, engine="ray", out="ray")
    assert killed
    assert not (folder / "written by a copy").exists()
    assert (found.report.engine, found.report.runs) == ("ray", 12)
    assert len(written) == len(set(written)) == 13
    assert_same_study(measure(seeded(OnlyHere), runs=12, engine="lightning"), found, tolerance=0)


if __name__ == "__main__":
    main()
