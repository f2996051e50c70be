"""The page in Chromium, with a token from Keystone and an audit of Placement and Nova."""

import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.browser.viewing import chromium, names, run_audit, sign_in
from tests.openstack.test_servers import Server
from tests.support.api import vgpu
from tests.support.hardware import OFS

pytestmark = pytest.mark.short
expect.set_options(timeout=60_000)


def test_an_admin_signs_in_and_audits_and_a_member_is_refused(cloud, accel):
    accel.wait_for_placement()
    with chromium() as browser, ExitStack() as undo:
        page = browser.new_page()
        page.goto(f"{accel.url}/ui")
        expect(page.get_by_text("openstack token issue")).to_be_visible()
        sign_in(page, "nonsense")
        expect(page.get_by_role("alert")).to_have_text("That token is wrong, or has expired.")
        sign_in(page, cloud.as_user("demo-member").token)
        expect(page.get_by_role("alert")).to_contain_text("for managers and admins")
        expect(names(page)).to_have_count(0)

        server = Server(cloud, accel, undo, vgpu("simgpu-small"))
        server.reach("ACTIVE")
        sign_in(page, cloud.admin.token)
        expect(names(page)).to_have_text(cloud.hosts)
        expect(page.get_by_role("button", name=server.uuid).first).to_be_visible()

        # Or it would put the provider back before the audit misses it.
        accel.conductor.stop()
        undo.callback(accel.conductor.start)
        cloud.delete_provider(accel.api.deployable(f"{cloud.hosts[0]}_{OFS}")["rp_uuid"])
        run_audit(page)

        sources = page.locator("#sources li")
        expect(sources.filter(has_text="Placement")).to_contain_text(re.compile(r"compared\d+ pro"))
        expect(sources.filter(has_text="Nova")).to_contain_text("compared1 ")
        expect(page.locator("#attention li", has_text="is not in Placement")).to_have_count(1)
