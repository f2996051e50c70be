from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.browser.viewing import Proxy, chromium
from tests.support import sample_fleet
from tests.support.rig import Rig

# It only keeps a failure from hanging.
expect.set_options(timeout=20_000)


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def device():
    """Playwright's options for the viewer's device."""
    return {"viewport": {"width": 1360, "height": 900}}


@pytest.fixture
def page(browser, device):
    """No test may cause a script error, a dialog, a breach of the policy or an outside request."""
    page = browser.new_page(**device)
    page.set_default_timeout(20_000)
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


@pytest.fixture
def proxy(rig):
    with closing(Proxy(rig)) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def shown(tmp_path_factory):
    """The sample fleet, which no test may change."""
    rig = Rig(tmp_path_factory.mktemp("shown"), config=sample_fleet.CONFIG)
    with closing(rig), closing(Proxy(rig)) as proxy:
        proxy.made = sample_fleet.build(rig)
        yield proxy
