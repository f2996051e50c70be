"""/ui at a site whose projects share cards."""

import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.browser.viewing import Proxy, enter
from tests.support import shared_fleet
from tests.support.quotas import set_quota
from tests.support.rig import Rig


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    with closing(Rig(tmp_path_factory.mktemp("shared"))) as rig, closing(Proxy(rig)) as proxy:
        proxy.made = shared_fleet.build(rig)
        for n in range(5):
            set_quota(rig.api, {"cards": 1}, f"idle-{n}")
        yield proxy


@pytest.fixture
def device(device):
    return device | {"timezone_id": "Asia/Kolkata"}


def test_an_admin_sees_the_projects_the_queue_and_overdue_leases(page, shown):
    enter(page, shown)
    projects, more = page.locator(".project"), page.locator("#projects-more")

    expect(projects).to_have_count(6)
    expect(projects.nth(0)).to_contain_text(f"{shared_fleet.ESCAPED}cardsover0.25 of 0.1")
    expect(projects.nth(2)).to_contain_text(re.compile("payments.*0.25.*no quota"))
    expect(page.locator("#planted")).to_have_count(0)
    expect(page.locator("#queue .badge:first-child", has_text="#")).to_have_text(["#1", "#2"])
    expect(page.locator("#leases-total")).to_have_text("3 · 2 overdue")
    expect(page.get_by_role("button", name="2 overdue")).to_be_visible()
    expect(page.locator(".card .badge").first).to_have_text("held back")
    expect(page.locator("main")).not_to_contain_text("UTC")
    more.press("Enter")
    expect(projects).to_have_count(8)
    expect(more).to_be_focused()
    projects.nth(1).press("Enter")
    expect(page.locator(".cell.found")).to_have_count(2)
    expect(projects.nth(1)).to_be_focused()
    page.get_by_role("button", name="Sign out").click()
    assert not re.search("gpu-01|vision|payments", page.content())


def test_a_reader_sees_only_its_own_project_and_it_fits_a_phone(page, shown):
    page.set_viewport_size({"width": 360, "height": 700})
    enter(page, shown, "reader")

    holdings = "visioncards0.5 of 2VGPU2 of 4self-service · leases up to 8h"
    expect(page.locator(".project")).to_have_text([holdings])
    queued = re.compile(f"held backgpu-01.*{shown.made.our_request['uuid']}")
    expect(page.locator("#queue li")).to_have_text([queued])
    leases = [re.compile("overdue.*vm-of-vision"), re.compile("Ends")]
    expect(page.locator("#leases li")).to_have_text(leases)
    expect(page.locator("main h2:visible")).to_have_text(["Projects", "Queue", "Leases"])
    expect(page.get_by_label("Map")).to_be_hidden()
    assert [s for s in shared_fleet.secrets_of_others(shown.made) if s in page.content()] == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
