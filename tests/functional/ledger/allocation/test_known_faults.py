"""Faults that are known to harm other products.

Others are tested beside their subjects. `git grep -A1 "Known fault:" tests` lists them all.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from accel.ledger.transaction import Transaction
from accel.model.messages import Wake
from accel.sim import bitstreams
from accel.sim.cards.intel_fpga import Fpga, Region
from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.machine import Machine
from tests.support.api import ARQS, bind_patch, eventually, function, new_uuid, vgpu
from tests.support.hardware import GPU, OFS, PAC

SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")
SECOND_GPU = "0000:08:00.0"


def patch_for(api, group, on, instance=None):
    """The arguments of a PATCH that binds new requests, as Nova's does."""
    operations = bind_patch(api.deployable(on), instance or new_uuid())
    return "PATCH", ARQS, dict.fromkeys(api.arqs(group), operations)


def at_once(api, requests):
    together = threading.Barrier(len(requests))

    def send(request):
        together.wait()
        return api.send(*request).status

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(send, requests))


def inspect(rig):
    rig.advance(60, step=30)


@pytest.mark.short
def test_a_slow_delete_that_is_repeated_frees_its_unit_once(rig, api, hardware):
    """Known fault: a slow delete is repeated, with binds in between. The unit is freed once, and
    its next owner waits for the cleaning.
    """
    instance = new_uuid()
    api.expect(202, *patch_for(api, LARGE, GPU, instance))
    rig.bind(LARGE)

    with hardware.fault("*/remove", "hang"):
        api.expect(204, "DELETE", f"{ARQS}?instance={instance}")
        rig.deliver()
        slow = threading.Thread(target=rig.jobs.popleft())
        slow.start()
        api.expect(202, *patch_for(api, LARGE, GPU))
        api.expect(204, "DELETE", f"{ARQS}?instance={instance}")
        api.expect(404, *patch_for(api, LARGE, GPU))
        rig.settle()
        assert [van["state"] for van in api.all("vans")] == ["Releasing", "Ready", "Preparing"]
    slow.join()
    rig.settle()

    bound = api.all("accelerator_requests", "bind_state=resolved")
    assert sorted(arq["attach_handle_uuid"] for arq in bound) == sorted(hardware.mdevs())
    assert len(bound) == 2


@pytest.mark.parametrize("card", [PAC, OFS])
def test_of_two_bitstreams_for_one_region_the_loser_never_reaches_it(rig, api, hardware, card):
    """Known fault: two bitstreams for one region, at once or in turn. The loser is refused before
    anything is programmed.
    """
    names = ["gzip", "crypto"]
    requests = [patch_for(api, function(name), card) for name in names]

    statuses = at_once(api, requests)
    rig.settle()

    assert sorted(statuses) == [202, 404]
    api.expect(404, *requests[statuses.index(404)])
    rig.settle()
    winner, region = names[statuses.index(202)], hardware.fpga(card)
    assert (region.function, region.loads) == (bitstreams.function_id(winner), 1)
    assert [van["state"] for van in api.all("vans")] == ["Ready"]


@pytest.mark.short
def test_a_patch_that_is_sent_twice_at_once_takes_one_unit(rig, api):
    """Known fault: one `PATCH` arrives twice at once. One unit is taken; the twin gets 400."""
    for _ in range(12):
        request = patch_for(api, {"resources:FPGA": "1"}, "FakeDevice")
        assert sorted(at_once(api, [request] * 2)) == [202, 400]
    rig.settle()

    handles = [arq["attach_handle_uuid"] for arq in api.all("accelerator_requests")]
    assert handles == [van["uuid"] for van in api.all("vans")]
    assert api.free("FakeDevice") == {"fake": 4}


@pytest.mark.parametrize(
    ("group", "card", "call"),
    [(SMALL, GPU, "*/create"), (function("gzip"), PAC, "*/drivers_probe")],
)
def test_a_delete_while_the_driver_is_at_work_leaves_nothing(rig, api, hardware, group, card, call):
    """Known fault: a delete arrives in mid-bind. What was made is removed."""
    rig.release(rig.bind(group, on=card))  # The bitstream is cached from now on.
    instance, free = new_uuid(), api.free(card)
    journal = rig.directory / f"agents/one/journal/{card}.json"

    with hardware.fault(call, "hang"):
        api.expect(202, *patch_for(api, group, card, instance))
        rig.deliver()
        slow = threading.Thread(target=rig.jobs.popleft())
        slow.start()
        eventually(lambda: '"preparing"' in journal.read_text())
        api.expect(204, "DELETE", f"{ARQS}?instance={instance}")
        rig.deliver()
    slow.join()
    rig.settle()

    assert (api.all("vans"), api.free(card), hardware.mdevs()) == ([], free, {})
    assert [vf.driver for vf in hardware.fpga().vfs] == ["dfl-pci"] * (card == PAC)


class Killed(BaseException):
    pass


def test_an_api_that_dies_in_a_bind_or_a_delete_has_done_all_or_nothing(
    rig, api, hardware, monkeypatch
):
    """Known fault: the API dies in a bind or a delete. Nothing happens, or all of it does without a
    retry.
    """
    instance, flush = new_uuid(), Transaction.flush
    bind, delete = patch_for(api, SMALL, GPU, instance), ("DELETE", f"{ARQS}?instance={instance}")

    def die(tx):
        flush(tx)
        raise Killed

    for request, held in ((bind, 1), (delete, 0)):
        before = rig.dump(), hardware.mdevs()
        with monkeypatch.context() as patch:  # Before the commit.
            patch.setattr(Transaction, "flush", die)
            with pytest.raises(Killed):
                api.send(*request)
        rig.settle()
        assert (rig.dump(), hardware.mdevs()) == before

        with rig.losing(Wake):  # After it.
            api.send(*request)
        rig.advance(3)
        bound = api.all("accelerator_requests", "bind_state=resolved")
        assert [len(each) for each in (bound, api.all("vans"), hardware.mdevs())] == [held] * 3


def test_a_card_that_vanishes_while_bound_hides_no_new_card(rig, api, hardware):
    """Known fault: a card vanishes while bound. It takes no binds, new cards are seen, and its
    units return with it.
    """
    rig.bind(SMALL)
    with hardware.machine() as machine:
        machine.gpus[0].present = False
        machine.gpus.append(Gpu(address=SECOND_GPU))

    inspect(rig)

    assert "unusable" in api.expect(409, *patch_for(api, SMALL, GPU)).fault
    rig.bind(SMALL, on=SECOND_GPU)


def test_a_discovery_that_finds_nothing_once_forgets_nothing(rig, api, hardware):
    """Known fault: discovery finds nothing, once. UUIDs, traits and the disabled mark stay."""
    gpu = api.deployable(GPU)
    trait = {"deployable_id": gpu["uuid"], "key": "trait_tier", "value": "CUSTOM_GOLD"}
    api.expect(201, "POST", "/v2/attributes", trait)
    api.expect(204, "POST", f"/v2/devices/{gpu['device_uuid']}/disable")

    def known():
        return [{**each, "updated_at": None} for each in api.all("deployables")]

    before = known()
    for present in (False, True):
        with hardware.machine() as machine:
            for card in machine.cards():
                card.present = present
        inspect(rig)
        assert sum(device["missing"] for device in api.all("devices")) == (0 if present else 3)

    assert known() == before
    assert "disabled" in api.deployable(GPU)["unavailable"]
    assert "CUSTOM_GOLD" in api.deployable(GPU)["attributes_list"]


def test_disabling_closes_that_device_alone_whatever_it_reports_later(rig, api):
    """Known fault: a disabled device reports a new size, beside a device of two deployables. It
    stays closed and reserved, and no other is.
    """
    twin = Fpga(address=PAC, total_vfs=2, more_regions=[Region()])
    rig.start_agent("two", Machine(fpgas=[twin]))
    with rig.hardware["two"].machine() as machine:
        machine.gpus = [Gpu(address=GPU), Gpu(address=SECOND_GPU)]
    inspect(rig)
    gpu = api.deployable(f"two_{GPU}")
    assert gpu["device_id"] != gpu["deployable_id"]

    api.expect(204, "POST", f"/v2/devices/{gpu['device_uuid']}/disable")
    with rig.hardware["two"].machine() as machine:
        machine.gpus[0].types["simgpu-small"].limit = 8
    inspect(rig)

    (closed,) = (each for each in api.all("deployables") if each["unavailable"])
    assert (closed["uuid"], closed["offers"][0]["total"]) == (gpu["uuid"], 8)
    assert "disabled" in api.expect(409, *patch_for(api, SMALL, f"two_{GPU}")).fault


@pytest.mark.parametrize("field", ["instance_uuid", "device_rp_uuid"])
def test_what_is_no_uuid_is_refused_and_spoils_no_list(api, field):
    """Known fault: an instance or provider that is no UUID. The answer is 400, and lists still
    work.
    """
    method, path, body = patch_for(api, SMALL, GPU)
    (operations,) = body.values()
    next(each for each in operations if each["path"] == f"/{field}")["value"] = "nonsense"

    assert field in api.expect(400, method, path, body).fault
    assert [arq["state"] for arq in api.all("accelerator_requests")] == ["Initial"]


def test_two_instances_of_four_units_fill_two_cards_of_four(rig, api, hardware):
    """Known fault: two bindings of four units race for two cards of four. Both fit."""
    with hardware.machine() as machine:
        machine.gpus.append(Gpu(address=SECOND_GPU))
    inspect(rig)
    profile = api.profile(vgpu("simgpu-small", 4))
    bodies = [{"instance_uuid": new_uuid(), "device_profile_name": profile} for _ in range(2)]

    assert at_once(api, [("POST", "/v2/bindings", body) for body in bodies]) == [202, 202]
    rig.settle()

    assert len(hardware.mdevs()) == 8


def test_a_late_copy_of_a_bind_does_not_undo_its_release(rig, api, hardware):
    """The first copy lay in a frozen API, and the client has since got its answers elsewhere.

    Known fault: a delayed copy of a bind arrives after its release. The answer is 409; the release
    stands.
    """
    same = {
        "uuid": new_uuid(),
        "instance_uuid": new_uuid(),
        "device_profile_name": api.profile(SMALL),
    }
    api.release(rig.bind(**same))

    for _ in ("while it is being cleaned", "afterwards"):
        late = api.try_bind(**same)
        rig.settle()
        assert (late.status, api.all("bindings"), hardware.mdevs()) == (409, [], {})
        assert "has been released; use a new uuid" in late.fault
    rig.bind(**same | {"uuid": new_uuid()})
