from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.browser.viewing import chromium
from tests.support import sample_fleet
from tests.support.rig import Rig

# It only keeps a failure from hanging.
expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """No test may cause a script error, a dialog, a breach of the policy or an outside request."""
    page = browser.new_page(viewport={"width": 1360, "height": 900})
    page.set_default_timeout(60_000)
    page.asked, faults = [], []
    page.on("request", lambda request: page.asked.append(request.url))
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda said: "Failed to load" in said.text or faults.append(said.text))
    yield page
    origin = page.evaluate("location.origin")
    page.close()
    assert faults == []
    assert [url for url in page.asked if not url.startswith(f"{origin}/") or "token" in url] == []


@pytest.fixture
def rig(tmp_path):
    with closing(Rig(tmp_path, config=sample_fleet.CONFIG)) as rig:
        yield rig
