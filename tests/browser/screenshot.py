"""Remakes docs/images/ui.png: python -m tests.browser.screenshot

Given a directory, it saves the page's main views there instead, for a desktop and a phone, in
light and dark.
"""

import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.browser import viewing
from tests.browser.viewing import PHONE, Placement, Proxy, chromium, sign_in
from tests.support import sample_fleet
from tests.support.processes import ROOT
from tests.support.rig import Rig

DEVICES = {"desktop": {"viewport": {"width": 1280, "height": 960}}, "phone": PHONE}


def start_move(rig):
    """Start to move an instance from gpu-01 to gpu-02."""
    vans = rig.api.all("vans", "hostname=gpu-01")
    instance = next(van["instance_uuid"] for van in vans if van["state"] == "Ready")
    rig.api.expect(202, "POST", "/v2/moves", {"instance_uuid": instance, "hostname": "gpu-02"})
    rig.settle()


def open_page(browser, proxy, **options):
    page = browser.new_page(timezone_id="UTC", **options)
    page.clock.set_fixed_time(proxy.rig.ledger.clock().isoformat() + "Z")
    page.goto(proxy.page)
    return page


def show_map(page):
    sign_in(page, "token-of-admin")
    page.get_by_text("Updated").wait_for()
    page.mouse.move(0, 0)


def views(page, placement):
    """Bring each view up in turn, and yield its name."""
    page.get_by_label("Token").wait_for()
    yield "sign-in"
    show_map(page)
    yield "top"
    page.locator("#map").evaluate("(map) => map.scrollIntoView()")
    yield "map"
    viewing.names(page).nth(4).evaluate("(name) => name.scrollIntoView()")
    yield "slices"
    viewing.problem(page, "quarantined").click()
    yield "problem"
    with viewing.outage(page):
        yield "outage"
    page.keyboard.press("Escape")
    page.get_by_role("button", name="1 silent", exact=True).click()
    for placement.mood in ("failing", "well", "hung"):
        viewing.run_audit(page)
        yield f"audit-{placement.mood}"


def save_views(browser, proxy, placement, directory):
    for device, options in DEVICES.items():
        with open_page(browser, proxy, **options) as page:
            for view in views(page, placement):
                for scheme in ("light", "dark"):
                    page.emulate_media(color_scheme=scheme)
                    page.screenshot(path=directory / f"{view}-{device}-{scheme}.png")


def main():
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Placement()) as placement,
        closing(Rig(Path(directory), config=sample_fleet.CONFIG + placement.config)) as rig,
        closing(Proxy(rig)) as proxy,
        chromium() as browser,
    ):
        sample_fleet.build(rig)
        if sys.argv[1:]:
            start_move(rig)
            save_views(browser, proxy, placement, Path(sys.argv[1]))
        else:
            page = open_page(browser, proxy, **DEVICES["desktop"])
            show_map(page)
            page.screenshot(path=ROOT / "docs/images/ui.png")


if __name__ == "__main__":
    main()
