"""The search, the filters and the free counts of /ui."""

import re

from playwright.sync_api import expect

from tests.browser.viewing import enter, names
from tests.support.sample_fleet import THIRD


def test_it_finds_types_profiles_deployables_wildcards_and_failed_binds(page, shown):
    enter(page, shown)

    for text, hosts, cards in [
        ("3g.20gb", ["mig-01"], 3),
        ("render", ["gpu-01"], 1),
        ("custom_mig", ["mig-01"], 3),
        (f"gpu-02_{THIRD}", ["gpu-02"], 1),
        ("GPU-*", ["gpu-01", "gpu-02", "gpu-03"], 15),
        ("m*-0?", ["mig-01", "mixed-01"], 6),
        ("(.+[", [], 0),
        (shown.made.failed["instance_uuid"], ["gpu-01"], 1),
        ("*?" * 20 + "!", [], 0),
    ]:
        page.get_by_role("searchbox").fill(text)
        expect(names(page), text).to_have_text(hosts)
        expect(page.locator(".card"), text).to_have_count(cards)


def test_free_counts_follow_the_filters(page, shown):
    enter(page, shown)
    types = page.locator(".type")

    page.get_by_role("searchbox").fill("gpu-01")
    counts = [re.compile("SIM-4Q.*10 free · 6 taken"), re.compile("SIM-8Q.*5 free · 3 taken")]
    expect(types).to_have_text(counts)
    page.get_by_label("Show", exact=True).select_option("problems")
    page.get_by_label("Type", exact=True).select_option(label="VGPU SIM-8Q")
    expect(types).to_have_text([re.compile("SIM-8Q.*2 free · 0 taken")])
    expect(page.locator("#counted")).to_contain_text("On the 1 card")
    page.get_by_role("button", name="Clear filters").click()
    expect(types).to_have_count(8)


def test_free_functions_say_which_function_they_serve(page, shown):
    enter(page, shown)

    expect(page.locator(".card").first).to_contain_text(re.compile(r"1 function\s*\(crypto only\)"))
    serving = page.locator(".type").get_by_text("1 for crypto, 3 for gzip")
    assert serving.evaluate("e => e.scrollWidth <= e.clientWidth")


def test_the_type_menu_is_as_wide_as_its_value(page, shown):
    enter(page, shown)
    menu = page.get_by_label("Type", exact=True)
    menu.select_option(label="PGPU NVIDIA A100-SXM4-40GB (container)")
    spare = """(menu) => {
      const pen = new OffscreenCanvas(1, 1).getContext("2d");
      pen.font = getComputedStyle(menu).font;
      return menu.clientWidth - pen.measureText(menu.selectedOptions[0].text).width;
    }"""

    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert menu.evaluate(spare) >= 28  # For the padding and the arrow.
