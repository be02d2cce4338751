import shutil
from pathlib import Path

import pytest

from tests.support.reports import pictured

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """The folder of the one trained study that the tests of the displays share. Copy it before writing to it."""
    return pictured(out=tmp_path_factory.mktemp("pictured")).out


@pytest.fixture(scope="module")
def opened():
    """Opens a file, and gives the tab with the errors and requests that it made."""
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium")
    from playwright.sync_api import sync_playwright

    def open_file(path, width=1200):
        tab, problems = browser.new_page(viewport={"width": width, "height": 900}), []
        tab.on("console", lambda message: problems.append(message.text) if message.type == "error" else None)
        tab.on("pageerror", lambda error: problems.append(error))
        tab.on(
            "request", lambda asked: None if asked.url.startswith(("file:", "data:")) else problems.append(asked.url)
        )
        tab.goto(Path(path).absolute().as_uri(), timeout=120_000)
        return tab, problems

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=OFFLINE)
        yield open_file
