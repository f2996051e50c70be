"""An operator has a cleaning tried again, or says that it has been done by hand."""

from dataclasses import replace

import pytest

from accel.model.messages import Apply, Report
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from tests.support.api import function, vgpu
from tests.support.hardware import GPU, OFS

SMALL = vgpu("simgpu-small")
CARD = "0000:08:00.0"
PASSTHROUGH = f"""enabled_drivers = pci_driver
[pci]
device_spec = {{"address": "{CARD}"}}
"""
WHOLE = {"resources:CUSTOM_PCI": "1"}


@pytest.fixture
def broken(open_rig):
    """A host whose one card cannot be reset, and the binding that has left it quarantined."""
    with open_rig(PASSTHROUGH, hosts=()) as rig:
        rig.start_agent("one", Machine(plain=[PlainCard(address=CARD)]))
        binding = rig.bind(WHOLE)
        with rig.hardware["one"].fault("*/reset", "fail"):
            rig.release(binding)
            assert rig.van(binding)["state"] == "Quarantined"
            yield rig, binding


def ask(rig, binding, verb, status=202):
    body = {"reason": "power-cycled"} if verb == "mark_clean" else None
    reply = rig.api.expect(status, "POST", f"/v2/vans/{binding['vans'][0]['uuid']}/{verb}", body)
    rig.settle()
    return reply if status >= 400 else rig.van(binding)


def events(rig, binding):
    return rig.api.all("history", f"van={binding['vans'][0]['uuid']}")


def test_a_retry_happens_at_once_and_its_outcome_is_recorded(rig, api, hardware):
    binding = rig.bind(SMALL)
    assert "once it has been released" in ask(rig, binding, "clean", 409).fault
    with hardware.fault("*/remove", "fail"):
        rig.release(binding)
        van = ask(rig, binding, "clean")
        assert (van["state"], van["retrying"]) == ("Quarantined", False)

    assert ask(rig, binding, "clean")["state"] == "Released"

    assert ask(rig, binding, "clean", 200)["state"] == "Released"
    assert (hardware.mdevs(), api.free(GPU)["simgpu-small"]) == ({}, 4)
    *_, first, failed, second, cleaned = events(rig, binding)
    assert [each["event"] for each in (first, failed, second, cleaned)] == [
        *("van.retried", "van.quarantined", "van.retried", "van.cleaned")
    ]
    assert first["request_id"] == failed["request_id"] != cleaned["request_id"]


def test_a_report_from_before_the_call_is_not_taken_for_its_outcome(rig, api, hardware):
    binding = rig.bind(SMALL)
    with hardware.fault("*/remove", "fail"):
        rig.release(binding)
    old = next(each for each in reversed(rig.sent) if isinstance(each, Report))
    with rig.losing(Apply):
        ask(rig, binding, "clean")
        rig.to_conductor(replace(old, serial=old.serial + 1))
        rig.settle()

    assert rig.van(binding)["retrying"]
    assert api.free(GPU)["simgpu-small"] == 3


def test_a_place_that_cannot_be_cleaned_is_freed_on_an_admins_word(broken):
    rig, binding = broken
    assert "quarantined" in rig.api.try_bind(WHOLE).fault

    van = ask(rig, binding, "mark_clean")

    assert van["state"] == "Released"
    assert "an admin marked it clean" in van["fault"]
    assert (events(rig, binding)[-2]["event"], events(rig, binding)[-2]["detail"]) == (
        "van.marked_clean",
        "power-cycled",
    )
    rig.stop_agent()
    rig.start_agent()
    again = rig.bind(WHOLE)
    rig.release(again)
    assert rig.van(again)["state"] == "Quarantined"


def test_a_place_that_a_guest_has_open_is_not_freed_nor_later_by_the_same_word(broken):
    """Known fault: a unit is marked clean while a guest has it open. It is withheld, and the word
    does not hold later.
    """
    rig, binding = broken
    with rig.hardware["one"].held(CARD):
        assert ask(rig, binding, "mark_clean")["state"] == "Withheld"
        order = next(each for each in reversed(rig.sent) if isinstance(each, Apply))
        assert "only one that is Quarantined" in ask(rig, binding, "mark_clean", 409).fault
    rig.advance(60, step=30)

    rig.to_agent("one", order)
    rig.settle()

    assert rig.van(binding)["state"] == "Quarantined"


def test_a_word_that_is_still_on_its_way_lapses_when_a_guest_opens_the_unit(broken):
    rig, binding = broken
    with rig.losing(Apply):
        ask(rig, binding, "mark_clean")
        with rig.hardware["one"].held(CARD):
            rig.advance(60, step=30)
            assert rig.van(binding)["state"] == "Withheld"
        rig.advance(60, step=30)

    rig.advance(60, step=30)

    van = rig.van(binding)
    assert (van["state"], van["retrying"]) == ("Quarantined", False)


def test_nor_is_one_freed_while_nothing_shows_whether_it_is_open(broken):
    rig, binding = broken
    with rig.hardware["one"].held(CARD), rig.hardware["one"].fault("/dev/vfio/*", "fail"):
        van = ask(rig, binding, "mark_clean")

    assert van["state"] == "Quarantined"
    assert "nothing shows whether a guest has it open" in van["fault"]


@pytest.mark.parametrize(
    ("group", "on", "path"), [(SMALL, GPU, "*/remove"), (function("gzip"), OFS, "*/reset")]
)
def test_a_unit_that_is_still_there_is_not_marked_clean(rig, hardware, group, on, path):
    binding = rig.bind(group, on=on)
    with hardware.fault(path, "fail"):
        rig.release(binding)
        van = ask(rig, binding, "mark_clean")

    assert van["state"] == "Quarantined"
    assert "is still there" in van["fault"]


def test_a_card_that_was_replaced_by_another_kind_can_be_marked_clean(broken):
    rig, binding = broken
    with rig.hardware["one"].machine() as machine:
        machine.plain = [PlainCard(address=CARD, product="ffff")]
    assert "is now a" in ask(rig, binding, "clean")["fault"]

    assert ask(rig, binding, "mark_clean")["state"] == "Released"


def test_a_silent_host_is_named_as_the_obstacle(broken):
    rig, binding = broken
    rig.stop_agent()
    rig.advance(300, step=100)

    for verb in ("clean", "mark_clean"):
        assert "Host one is silent" in ask(rig, binding, verb, 409).fault
