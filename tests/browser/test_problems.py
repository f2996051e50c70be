"""Problems on /ui: their full text, what to do, and their times."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.viewing import enter, names, problem, refresh, unit
from tests.support.api import vgpu
from tests.support.fleet import machine
from tests.support.sample_fleet import SECOND


@pytest.fixture
def device(device):
    zone = {"timezone_id": "Asia/Kolkata", "locale": "en-US"}
    return device | zone | {"permissions": ["clipboard-read", "clipboard-write"]}


def test_each_problem_opens_to_the_apis_text_remedy_and_commands(page, shown):
    with shown.turn:
        given = [each for h in shown.rig.api.get("/v2/fleet")["hosts"] for each in h["problems"]]
    panel = page.get_by_label("Details")
    enter(page, shown)
    page.get_by_role("button", name="4 more").click()

    assert {"silent", "drained", "failed"} < {each["kind"] for each in given}
    for each in given:
        problem(page, each["kind"]).click()
        expect(panel).to_contain_text(each["detail"].replace("`", "").partition("2030-")[0])
        expect(panel).to_contain_text(each["remedy"].replace("`", ""))
        expect(panel.locator(".command code")).to_have_text(
            [command["command"] for command in each["commands"]]
        )
    problem(page, "drained").click()
    panel.get_by_role("button", name="Copy").first.click()
    expect(panel.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "accel host resume mixed-01"


def test_a_failed_bind_reads_as_one_and_leads_to_its_history(page, shown):
    panel = page.get_by_label("Details")
    enter(page, shown)

    problem(page, "failed").click()

    expect(panel.locator("h2")).to_have_text("Bind failed")
    expect(panel).to_contain_text(shown.made.failed["instance_uuid"])
    panel.get_by_role("button", name="Unit and history").click()
    expect(panel.locator(".history")).to_contain_text("failed")
    expect(panel.locator(".state")).to_have_count(0)


def test_a_drained_or_silent_host_opens_from_the_map(page, shown):
    panel = page.get_by_label("Details")
    enter(page, shown)

    page.locator(".host").get_by_text("drained", exact=True).click()
    expect(panel).to_contain_text(re.compile("mixed-01.*new firmware.*accel host resume mixed-01"))
    page.locator(".host").get_by_text("silent", exact=True).click()
    expect(panel).to_contain_text(re.compile("gpu-03.*accel host forget gpu-03"))


def test_a_problem_leads_to_its_card_or_its_host(page, shown):
    panel = page.get_by_label("Details")
    enter(page, shown)

    page.get_by_role("button", name="SIM-4Q, foreign").click()
    expect(panel).to_contain_text("Other software made it")
    problem(page, "missing").click()
    panel.get_by_role("button", name="Card").click()
    expect(panel).to_contain_text("mdev_driver")
    expect(panel.locator("tr", has_text="SIM-8Q")).to_contain_text("0 of 2")
    page.go_back()
    panel.get_by_role("button", name="Show on the map").click()
    expect(names(page)).to_have_text(["gpu-02"])
    expect(page.get_by_role("button", name="gpu-02", exact=True)).to_be_focused()


def test_every_time_is_in_the_viewers_zone_and_names_it(page, shown):
    enter(page, shown)

    # The API's sentence quotes it in UTC.
    heard = re.compile(r"last heard at Jan 1, 2030, 5:30:00.AM GMT\+5:30$")
    expect(problem(page, "silent")).to_have_text(heard)
    unit(page, shown.made.ours).click()
    expect(page.locator(".history")).to_be_visible()
    text = page.locator("body").inner_text()
    zones = re.findall(r"\b\d\d?:\d\d:\d\d(?:.[AP]M)?(.{0,9})", text)
    assert set(zones) == {" GMT+5:30"}


def test_a_move_under_way_and_a_disabled_cards_reason_are_on_the_map(page, rig, proxy):
    for host in ("old", "new"):
        rig.start_agent(host, machine("simgpu", "simgpu"))
    first = rig.bind(vgpu("simgpu-small"), hostname="old")
    rig.api.expect(202, "POST", "/v2/moves", {"instance_uuid": first["instance_uuid"]})
    rig.settle()
    card = rig.api.deployable(f"old_{SECOND}")["device_uuid"]
    rig.api.expect(204, "POST", f"/v2/devices/{card}/disable", {"reason": "its fan rattles"})
    panel = page.get_by_label("Details")
    enter(page, proxy)

    expect(page.locator(".card", has_text="disabled")).to_contain_text("its fan rattles")
    expect(page.locator("#totals")).to_contain_text("1 move under way")
    page.get_by_label("Show", exact=True).select_option("working")
    sides = [re.compile("moving from old"), re.compile("moving to new")]
    expect(page.locator(".card")).to_have_text(sides)
    unit(page, first).click()
    expect(panel).to_contain_text("moving from old since Jan 1, 2030")

    with proxy.turn:
        rig.seconds += 3600
        rig.advance(1)
    refresh(page)
    problem(page, "stale move").click()
    expect(panel).to_contain_text(f"accel move {first['instance_uuid']} --confirm")

    with proxy.turn:
        rig.api.expect(204, "POST", f"/v2/moves/{first['instance_uuid']}/confirm")
        rig.settle()
    refresh(page)
    expect(page.locator("body")).not_to_contain_text(re.compile("moving|under way"))
    expect(panel).to_contain_text("It is no longer reported.")
