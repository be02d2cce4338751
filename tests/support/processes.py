"""New processes that need not import torch and Lightning, which takes longer than most tests.

They are forked from one server that has done so. The tests of how a worker or a script starts use real interpreters.
"""

import multiprocessing
import os
import runpy
import sys
import uuid
from multiprocessing import forkserver, spawn
from pathlib import Path

from gencallbacks._workers import worker

_PRELOADED = multiprocessing.get_context("forkserver")
_PRELOADED.set_forkserver_preload(["gencallbacks._study.studied_fit", "gencallbacks._workers.serve", "torch._dynamo"])


def start_workers_preloaded():
    worker.LokyProcess = _PRELOADED.Process


class Script:
    """`python FILE ...` or `python -m MODULE ...`, under way. `variables` are added to its environment."""

    def __init__(self, *arguments, cwd=".", **variables):
        self._output = Path(cwd, f"printed-{uuid.uuid4().hex}.txt").absolute()
        place = Path(cwd).absolute(), {**os.environ, **variables}, self._output
        self.process = _PRELOADED.Process(target=_run, args=(list(map(str, arguments)), *place))
        self.process.start()

    def printed(self):
        """Wait for it to end without an error, and give what it has printed."""
        self.process.join(400)
        code = self.process.exitcode
        self.process.kill()
        text = self._output.read_text()
        assert code == 0, text[-4000:]
        return text


def _run(arguments, cwd, environment, output):
    os.chdir(cwd)
    os.environ.clear()
    # The test's own W&B service would read this script's relative paths from another folder.
    os.environ.update({name: value for name, value in environment.items() if "WANDB_SERVICE" not in name})
    with open(output, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # Its workers come from the same server.
    forkserver._forkserver.ensure_running = lambda: None
    start_workers_preloaded()
    # Like loky's workers, they must not run the script again.
    prepared = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {k: v for k, v in prepared(name).items() if "init_main" not in k}
    multiprocessing.set_start_method(None, force=True)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
