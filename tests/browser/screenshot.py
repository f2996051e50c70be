"""Remakes docs/images/ui.png: python -m tests.browser.screenshot"""

import tempfile
from contextlib import closing
from pathlib import Path

from tests.browser.viewing import Proxy, chromium, sign_in
from tests.support import sample_fleet
from tests.support.processes import ROOT
from tests.support.rig import Rig


def main():
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Rig(Path(directory), config=sample_fleet.CONFIG)) as rig,
        closing(Proxy(rig)) as proxy,
        chromium() as browser,
    ):
        sample_fleet.build(rig)
        page = browser.new_page(viewport={"width": 1360, "height": 934}, timezone_id="UTC")
        page.clock.set_fixed_time(rig.ledger.clock().isoformat() + "Z")
        page.goto(proxy.page)
        sign_in(page, "token-of-admin")
        page.get_by_text("Updated").wait_for()
        page.mouse.move(0, 0)
        page.screenshot(path=ROOT / "docs/images/ui.png")


if __name__ == "__main__":
    main()
