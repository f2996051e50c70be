"""Chromium, and the API as a viewer meets it: behind a proxy, at a prefix, with a token."""

import shutil
import threading
from contextlib import contextmanager

import webob
from playwright.sync_api import expect, sync_playwright

from tests.support.stand_in import StandIn

PREFIX = "/cloud/accelerator"
ROLES = ("admin", "manager", "reader")
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-lcd-text",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "These tests need chromium on PATH; `make test-deps` installs it."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        yield browser
        browser.close()


class Proxy(StandIn):
    """As Keystone's middleware does, it turns a token into roles. Each token names its role."""

    def __init__(self, rig):
        super().__init__(self._forward)
        self.rig, self.turn = rig, threading.Lock()
        self.page = f"{self.url}{PREFIX}/ui"

    def _forward(self, request):
        if not request.path_info.startswith(PREFIX):
            return 404, {}
        request = request.copy()
        request.script_name, request.path_info = PREFIX, request.path_info.removeprefix(PREFIX)
        role = request.headers.get("X-Auth-Token", "").removeprefix("token-of-")
        if request.path_info.startswith("/v2/") and role not in ROLES:
            return webob.Response(status=401, json_body={"error": {"code": 401}})
        request.headers.update({"X-Roles": role, "X-Project-Id": "vision"})
        with self.turn:
            return request.get_response(self.rig.api.target)


class Placement(StandIn):
    """A Placement that has no providers. Its `mood` makes it fail or hang instead."""

    def __init__(self):
        super().__init__(self._answer)
        self.mood, self._closed = "well", threading.Event()
        self.config = self.section("placement") + "timeout = 1\n"

    def _answer(self, request):
        if self.mood == "hung":
            self._closed.wait()
        if self.mood == "well":
            return 200, {"resource_providers": []}
        return 500, {"errors": [{"detail": "its database is down"}]}

    def close(self):
        self._closed.set()
        super().close()


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Show the fleet").click()


def enter(page, proxy, role="admin", tail=""):
    page.goto(proxy.page + tail)
    sign_in(page, f"token-of-{role}")
    expect(page.locator("#status")).to_contain_text("Updated")


def refresh(page):
    """Have the page read the map now, as it does when its tab comes to the front."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


@contextmanager
def outage(page):
    """During the block, the browser cannot reach the API."""
    page.context.set_offline(True)
    refresh(page)
    expect(page.locator("#outage")).to_be_visible()
    yield
    page.context.set_offline(False)
    refresh(page)
    expect(page.locator("#outage")).to_be_hidden()


def run_audit(page):
    """Press the button by keyboard, and wait until that audit has ended."""
    button = page.get_by_role("button", name="Run audit")
    with page.expect_request("**/v2/audit?*"):
        button.press("Enter")
    expect(button).to_be_enabled()


def names(page):
    return page.locator(".host h3")


def unit(page, binding):
    return page.get_by_role("button", name=binding["instance_uuid"]).first


def problem(page, kind):
    """Return the row of the first problem of a kind."""
    return page.locator("#problems button", has=page.get_by_text(kind, exact=True)).first
