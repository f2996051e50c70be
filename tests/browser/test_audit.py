"""The audit on /ui."""

import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.browser.viewing import Placement, Proxy, enter, outage, run_audit
from tests.support import sample_fleet
from tests.support.fleet import machine
from tests.support.rig import Rig


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    """A host with two FPGAs, whose providers Placement lacks."""
    with closing(Placement()) as placement:
        rig = Rig(tmp_path_factory.mktemp("cloud"), config=sample_fleet.CONFIG + placement.config)
        with closing(rig), closing(Proxy(rig)) as proxy:
            rig.start_agent("gpu-01", machine(4, 4))
            proxy.placement = placement
            yield proxy


def audit_with(page, cloud, mood):
    cloud.placement.mood = mood
    run_audit(page)


def source(page, name):
    return page.locator("#sources li", has=page.locator("b", has_text=name))


def test_it_says_what_was_compared_and_why_the_rest_was_not(page, shown):
    enter(page, shown)

    run_audit(page)

    expect(page.locator("#audited")).to_contain_text("Audited 6 hosts")
    expect(page.locator("#audited")).to_contain_text("3 findings (3 on the hardware, listed above)")
    hardware = [re.compile(r"compared\d+ units on 5 hosts"), re.compile("agent silent.*gpu-03")]
    expect(source(page, "Hardware")).to_have_text(hardware)
    expect(source(page, "Placement").locator(".badge.notice")).to_have_text("not configured")
    expect(source(page, "Guests")).to_contain_text("accel audit")


def test_the_button_keeps_the_focus(page, shown):
    held = []
    page.route("**/v2/audit?*", lambda route: held.append(route))
    enter(page, shown)
    button = page.get_by_role("button", name="Run audit")

    with page.expect_request("**/v2/audit?*"):
        button.press("Enter")
    expect(button).to_be_disabled()
    # Chromium takes the focus from a disabled button only at its next frame.
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    page.keyboard.press("Enter")
    (request,) = held
    request.continue_()

    expect(button).to_be_enabled()
    expect(button).to_be_focused()


def test_a_failing_placement_and_a_hung_one_are_told_apart(page, cloud):
    enter(page, cloud)

    audit_with(page, cloud, "failing")
    expect(source(page, "Placement")).to_contain_text(re.compile("failing.*500.*database is down"))
    expect(page.locator("#attention-title")).to_have_text("Needs attention")
    audit_with(page, cloud, "hung")
    expect(source(page, "Placement").locator(".badge.failure")).to_have_text("no answer")


def test_a_finding_is_shown_whole_and_opens_to_its_remedy(page, cloud):
    page.set_viewport_size({"width": 320, "height": 700})
    enter(page, cloud)

    audit_with(page, cloud, "well")

    expect(source(page, "Placement")).to_contain_text("compared2 providers on 1 host")
    expect(page.locator("#attention-title")).to_have_text("Needs attention")
    text = page.get_by_text("the provider of gpu-01_0000:10:00.0 is not in Placement")
    assert text.evaluate("e => e.scrollWidth <= e.clientWidth && e.scrollHeight <= e.clientHeight")
    text.click()
    expect(page.locator(".command code").first).to_contain_text("accel audit --repair")


def test_findings_stay_until_a_rerun_has_checked_them(page, cloud):
    findings = page.locator("#attention li", has_text="is not in Placement")
    enter(page, cloud)
    audit_with(page, cloud, "well")

    audit_with(page, cloud, "failing")
    expect(findings).to_have_text([re.compile("Not rechecked")] * 2)
    expect(page.locator("#audited")).to_contain_text("2 earlier findings could not be rechecked")

    def with_one_repaired(route):
        reply = route.fetch().json()
        route.fulfill(json=reply | {"findings": reply["findings"][:1]})

    page.route("**/v2/audit?*", with_one_repaired)
    audit_with(page, cloud, "well")
    expect(findings).to_have_count(1)
    expect(page.locator("#attention")).not_to_contain_text("rechecked")


def test_its_status_does_not_outlive_an_outage(page, shown):
    status = page.locator("#audited")
    enter(page, shown)

    with outage(page):
        run_audit(page)
        expect(status).to_contain_text("answer")
    expect(status).to_be_hidden()

    run_audit(page)
    with outage(page):
        pass
    expect(status).to_contain_text("That was before an outage")
    run_audit(page)
    expect(status).not_to_contain_text("outage")
