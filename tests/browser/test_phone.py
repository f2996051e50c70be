"""/ui on a phone."""

import pytest
from playwright.sync_api import expect

from tests.browser.viewing import PHONE, enter, names, outage, problem, unit


@pytest.fixture
def device():
    return PHONE


def test_a_tap_on_a_hosts_problem_shows_what_to_do(page, shown):
    enter(page, shown)

    problem(page, "silent").tap()

    expect(page.get_by_text("accel host forget gpu-03")).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Show on the map").tap()
    expect(names(page)).to_have_text(["gpu-03"])
    expect(names(page)).to_be_in_viewport()


def test_the_panel_leaves_the_outage_banner_in_view(page, shown):
    enter(page, shown)
    unit(page, shown.made.ours).tap()
    expect(page.locator(".history")).to_be_visible()

    with outage(page):
        # A trial fails if something else would take the tap.
        page.locator("#outage").tap(trial=True)
        page.get_by_label("Close").tap(trial=True)
        expect(page.locator("#outage")).to_be_in_viewport(ratio=1)
        expect(page.get_by_label("Details")).to_contain_text(shown.made.ours["instance_uuid"])


def test_back_undoes_one_step_and_stays_on_the_page(page, shown):
    enter(page, shown)
    panel, ours = page.get_by_label("Details"), unit(page, shown.made.ours)
    page.get_by_role("searchbox").press_sequentially("gpu-01")
    page.locator(".type", has_text="SIM-8Q").tap()

    ours.tap()
    expect(panel).to_be_visible()
    page.go_back()
    expect(panel).to_be_hidden()
    expect(ours).to_be_focused()
    expect(ours).to_be_in_viewport()

    # A panel that was closed is not a step.
    ours.tap()
    page.evaluate("void addEventListener('popstate', (e) => (window.wentBack ||= e.isTrusted))")
    page.get_by_label("Close").tap()
    page.wait_for_function("() => window.wentBack")
    page.go_back()
    expect(page.get_by_label("Type", exact=True)).to_have_value("")
    expect(names(page)).to_have_text(["gpu-01"])
    page.go_back()
    expect(names(page)).to_have_count(6)


def test_mig_slices_and_all_other_units_are_large_enough_to_tap(page, shown):
    enter(page, shown)

    sizes = page.locator("#hosts button").evaluate_all(
        "(all) => all.map((each) => Math.min(each.offsetWidth, each.offsetHeight))"
    )

    expect(page.locator("#hosts").get_by_role("button", name="1g.5gb")).to_have_count(7)
    assert min(sizes) >= 44
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
