"""/ui in headless Chromium."""

import re
import shlex

import pytest
from playwright.sync_api import expect

from accel.db.tables import profiles
from accel.sim import bitstreams
from tests.browser.viewing import PREFIX, enter, names, refresh, sign_in, unit
from tests.support import fleet, sample_fleet
from tests.support.api import function, vgpu
from tests.support.processes import Serve

HOSTS = ["fpga-01", "gpu-01", "gpu-02", "gpu-03", "mig-01", "mixed-01"]


@pytest.mark.parametrize("tail", ["", "/"])
def test_the_map_is_drawn_behind_a_prefix_with_failures_first(page, shown, tail):
    enter(page, shown, tail=tail)

    expect(names(page)).to_have_text(HOSTS)
    expect(page.locator("main h2:visible")).to_have_text(["Needs attention", "Free units"])
    expect(page.locator("#totals")).to_have_text(
        "6 hosts · 26 cards · 37 units taken · 3 in progress"
    )
    expect(page.locator(".type", has_text="SIM-4Q")).to_contain_text("24 free · 14 taken")
    expect(page.get_by_text("these counts do not add up")).to_be_visible()
    expect(page.locator("#hosts .cell.working")).to_have_count(3)
    kinds = page.locator("#problems .badge")
    expect(kinds).to_have_text(["silent", "missing", "lost", "quarantined", "failed"])
    page.get_by_role("button", name="4 more").click()
    expect(kinds).to_have_count(9)
    page.get_by_role("button", name="1 drained", exact=True).click()
    expect(page.locator("#problems li")).to_have_text([re.compile("mixed-01.*new firmware")])
    tops = [
        page.locator(f"#{each}").bounding_box()["y"] for each in ("attention", "types", "hosts")
    ]
    assert tops == sorted(tops)
    assert all(url.startswith(shown.url + PREFIX) for url in page.asked)
    assert {request.method for request in shown.requests} == {"GET"}


def test_filters_narrow_the_map_and_survive_a_reload(page, shown):
    enter(page, shown)
    cards, find = page.locator(".card"), page.get_by_role("searchbox")

    find.fill(" GPU-0")
    expect(names(page)).to_have_text(HOSTS[1:4])
    find.fill(shown.made.theirs["instance_uuid"])
    expect(cards).to_have_count(1)
    expect(page.locator(".cell.found")).to_have_count(3)
    find.fill("nowhere")
    expect(page.locator("#hosts")).to_have_text("Nothing passes these filters.")
    find.fill("")
    page.get_by_label("Show", exact=True).select_option("working")
    expect(names(page)).to_have_text(["fpga-01", "gpu-01"])
    page.get_by_label("Show", exact=True).select_option("problems")
    expect(cards).to_have_count(11)
    page.get_by_label("Show", exact=True).select_option("free")
    page.locator(".type", has_text="region").click()
    expect(cards).to_have_text([re.compile("18:00.0.*1 region")])

    page.reload()

    expect(cards).to_have_count(1)
    expect(page.get_by_label("Type", exact=True)).to_have_value("FPGA region")


def test_cards_are_shown_and_found_by_their_products_names(page, shown):
    enter(page, shown)
    cards, panel = page.locator(".card"), page.get_by_label("Details")

    page.get_by_role("searchbox").fill("a100")
    expect(cards).to_have_text([re.compile("NVIDIA A100.*1g.5gb")] * 3)
    cards.first.locator(".name").click()
    expect(panel.locator("h2")).to_contain_text("NVIDIA A100")
    expect(panel).to_contain_text("40 GiB")


def test_a_link_may_name_a_type_by_its_id(page, shown):
    enter(page, shown, tail="#type=PGPU+whole")
    expect(names(page)).to_have_text(["mig-01"])


def test_a_unit_opens_by_keyboard_to_its_owner_and_history(page, shown):
    ours, panel = shown.made.ours, page.get_by_label("Details")
    enter(page, shown)

    unit(page, ours).press("Enter")

    expect(panel).to_be_focused()
    for text in (ours["instance_uuid"], ours["vans"][0]["uuid"], "vision", "render"):
        expect(panel.get_by_text(text, exact=True)).to_be_visible()
    expect(panel.locator(".history b")).to_have_text(["bound", "claimed"])
    expect(panel.locator(".history code").first).to_contain_text("req-")
    page.keyboard.press("Escape")
    expect(panel).to_be_hidden()
    expect(unit(page, ours)).to_be_focused()


def test_a_manager_sees_nothing_of_other_projects_nor_the_history(page, shown):
    made, panel = shown.made, page.get_by_label("Details")
    enter(page, shown, "manager")

    page.get_by_role("button", name="function, taken").first.click()
    expect(panel).to_contain_text("Your role may not see whose it is.")
    for secret in (
        "payments",
        "crypto",
        made.theirs["instance_uuid"],
        made.lost["vans"][0]["uuid"],
    ):
        assert secret not in page.content()
    unit(page, made.ours).click()
    expect(panel).to_contain_text(made.ours["instance_uuid"])
    expect(panel).to_contain_text("Your role may not read the history.")
    page.get_by_role("button", name="Run audit").click()
    expect(page.locator("#audited")).to_have_text("Your role may not run the audit.")
    expect(names(page)).to_have_text(HOSTS)


def test_a_refused_token_is_explained_and_signing_out_leaves_nothing(page, shown):
    page.goto(shown.page)
    for token, why in {
        "guess": "wrong, or has expired",
        "token-of-reader": "accel:fleet:get",
    }.items():
        sign_in(page, token)
        expect(page.locator("#refusal")).to_contain_text(why)
        assert page.evaluate("sessionStorage.length") == 0
    sign_in(page, " token-of-admin ")
    unit(page, shown.made.ours).click()
    expect(page.locator(".history")).to_be_visible()
    assert page.context.storage_state() == {"cookies": [], "origins": []}

    page.get_by_role("button", name="Sign out").click()

    expect(page.get_by_label("Token")).to_be_focused()
    assert page.evaluate("sessionStorage.length") == 0
    assert not re.search("gpu-01|simgpu|SIM-|vision", page.content())


def test_markup_and_control_characters_stay_text(page, rig, proxy):
    markup = "\"'><img src=x onerror=alert(1)><b id=planted>&amp;"
    host = f"host{markup}\x1b\u202e"
    rig.start_agent()
    (rig.bitstreams / "own.gbs").write_bytes(bitstreams.build(f"image{markup}", 4))
    binding = rig.bind(function(f"image{markup}"))
    # The API refuses such a name, but one may have come with an import.
    with rig.ledger.database.engine.begin() as connection:
        connection.execute(profiles.update().values(name=f"profile{markup}\x07"))
    sample_fleet.rename_silent(rig, host)

    enter(page, proxy)
    page.locator("#problems button").click()
    command = f"accel host forget {shlex.quote(host)}".replace("\x1b\u202e", r"\x1b\u202e")
    expect(page.locator(".command code").last).to_have_text(command)
    page.get_by_role("button", name="Show on the map").click()
    expect(page.get_by_role("searchbox")).to_have_value(host)
    unit(page, binding).click()

    escaped = rf"host{markup}\x1b\u202e"
    expect(names(page)).to_have_text([escaped])
    expect(page.locator("#problems b")).to_have_text(escaped)
    for text in (escaped, rf"profile{markup}\x07", f"image{markup}"):
        expect(page.get_by_label("Details").get_by_text(text, exact=True)).to_be_visible()
    expect(page.locator("img, #planted")).to_have_count(0)


def test_a_refresh_shows_changes_and_keeps_the_focus(page, rig, proxy):
    enter(page, proxy)
    expect(page.locator("#hosts")).to_contain_text("No agent has reported yet")
    expect(page.locator("#attention-title")).to_have_text("No failures")
    with proxy.turn:
        rig.start_agent()
        first = rig.bind(vgpu("simgpu-small"))
    refresh(page)
    expect(unit(page, first)).to_be_visible()
    unit(page, first).focus()

    with proxy.turn:
        second = rig.bind(vgpu("simgpu-small"))

    expect(unit(page, second)).to_be_visible()
    expect(unit(page, first)).to_be_focused()


def test_it_follows_the_viewers_colour_scheme_and_fits_a_phone(page, shown):
    enter(page, shown)
    for scheme, colour in {"light": "rgb(244, 246, 249)", "dark": "rgb(14, 18, 26)"}.items():
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_link_of_accel_serve_names_its_token_file_and_outlives_an_outage(page, tmp_path):
    serve, outage = Serve(tmp_path, "--simulate"), page.locator("#outage")
    try:
        serve.wait_for("The map is at")
        page.goto(re.search(r"The map is at (\S+)", serve.log.read_text())[1])
        expect(page.locator("#sign-in dd").first).to_have_text(f"cat {serve.state}/token")
        sign_in(page, serve.env["ACCEL_TOKEN"])
        expect(page.locator(".card")).to_have_count(3)

        serve.stop()
        refresh(page)
        expect(outage).to_be_visible()
        expect(outage).to_contain_text(f"No answer from {serve.api.target}. Is accel running?")
        expect(page.locator(".card")).to_have_count(3)

        serve.start()
        refresh(page)
        expect(outage).to_be_hidden()
        assert serve.env["ACCEL_TOKEN"] not in serve.log.read_text()
    finally:
        serve.kill()


def test_a_thousand_hosts_take_ten_requests_and_a_small_document(page, rig, proxy):
    fleet.build(rig, 1000)
    # Or a refresh would add its requests.
    page.clock.install(time="2030-01-01")
    page.clock.pause_at("2030-01-02")
    enter(page, proxy)

    expect(page.locator("#totals")).to_contain_text("1,000 hosts · 8,000 cards")
    expect(page.locator("#range")).to_have_text("1\u201340 of 1,000 hosts")
    assert page.locator("*").count() < 5000
    first = names(page).first.inner_text()
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#range")).to_have_text("41\u201380 of 1,000 hosts")
    expect(names(page).first).not_to_have_text(first)
    page.get_by_label("Type", exact=True).select_option("VGPU rare")
    expect(names(page)).to_have_text([fleet.LAST])
    # The page, the try without a token, and the map.
    assert len(page.asked) == 1 + 1 + 10


def test_paging_by_keyboard_is_near_and_keeps_the_focus(page, rig, proxy):
    fleet.build(rig, 43)
    enter(page, proxy)
    forward, shown = page.get_by_role("button", name="Next"), page.locator("#range")

    page.get_by_role("searchbox").focus()
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.id") == "next":
            break
    expect(forward).to_be_focused()
    names(page).last.scroll_into_view_if_needed()
    expect(forward).to_be_in_viewport()
    for _ in range(2):
        page.keyboard.press("Enter")
        expect(shown).to_have_text("41\u201343 of 43 hosts")
        expect(forward).to_be_focused()
    expect(forward).to_be_disabled()
    page.go_back()
    expect(shown).to_have_text("1\u201340 of 43 hosts")
