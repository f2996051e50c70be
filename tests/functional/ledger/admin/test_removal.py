"""Hosts and devices that are gone for good, and those that come back after all."""

import itertools
from unittest.mock import Mock

import pytest

from accel.db import tables
from accel.errors import Unavailable
from accel.ledger.admin import removal
from accel.ledger.supply import retired_providers
from accel.model.messages import Apply, Report, Resync
from accel.model.supply.placement_inventory import Publication
from accel.sim.cards.nvme import Drive
from accel.sim.machine import Machine
from tests.functional.drivers.test_passthrough import CONFIG, DRIVE, A, B, address, state
from tests.support import supply
from tests.support.api import ARQS, function, vgpu
from tests.support.drives import clean_drives
from tests.support.hardware import GPU, PAC
from tests.support.interleaving import before_statement

SMALL = vgpu("simgpu-small")


class Placement(supply.Placement):
    def _answer(self, method, path, query, body):
        if method != "DELETE":
            return super()._answer(method, path, query, body)
        assert not self._allocations(path[1])
        del self.providers[path[1]]
        return 200, {}


def silence(rig):
    rig.stop_agent()
    rig.advance(300, step=100)


def plug(rig, present):
    with rig.hardware["one"].machine() as machine:
        machine.gpus[0].reboot()
        machine.gpus[0].present = present
    rig.advance(60, step=30)


def card(api):
    return next(
        (f"/v2/devices/{d['uuid']}" for d in api.all("devices") if d["address"] == GPU), None
    )


def test_a_host_is_forgotten_only_when_silent_and_unowned_and_keeps_its_history(rig, api, hardware):
    hardware.fail_next_load()
    failed = rig.bind(function("gzip"), on=PAC, expect="BindFailed")
    binding = rig.bind(SMALL)
    supply.Node(rig, "one").say({"pod": supply.SMALL})
    assert "is alive" in api.expect(409, "DELETE", "/v2/hosts/one").fault
    silence(rig)
    assert binding["instance_uuid"] in api.expect(409, "DELETE", "/v2/hosts/one").fault
    api.release(binding)

    api.expect(204, "DELETE", "/v2/hosts/one")

    rows = rig.dump()
    for name in (
        "hosts",
        "devices",
        "deployables",
        "vans",
        "capacity_rows",
        "host_rows",
        "attributes",
        "demands",
        "retired",
    ):
        assert rows[getattr(tables, name)] == [], name
    told = [each["event"] for each in api.all("history", f"instance={binding['instance_uuid']}")]
    assert told == ["van.claimed", "van.bound", "van.released", "van.forgotten"]
    assert api.all("history", "hostname=one&sort_dir=desc")[0]["event"] == "host.forgotten"
    api.expect(404, "DELETE", "/v2/hosts/one")
    api.release(failed)
    assert api.try_bind(SMALL).status == 409
    rig.advance(30, step=10)


def test_a_host_that_comes_back_cleans_what_was_released_once_its_guest_closes_it(
    rig, api, hardware
):
    """Known fault: a forgotten host comes back with its journal. What was released meanwhile is
    cleaned.
    """
    binding = rig.bind(SMALL)
    silence(rig)
    api.release(binding)
    api.expect(204, "DELETE", "/v2/hosts/one")

    with hardware.held(binding["vans"][0]["uuid"]):
        rig.start_agent()
        van = rig.van(binding)
        assert (van["state"], van["instance_uuid"]) == ("Withheld", binding["instance_uuid"])
        assert api.free(GPU)["simgpu-small"] == 3
    rig.advance(10)

    assert (api.all("vans"), hardware.mdevs()) == ([], {})
    rig.bind(vgpu("simgpu-large", 2))


def test_a_host_that_comes_back_after_its_history_was_pruned_still_cleans(rig, api, hardware):
    binding = rig.bind(SMALL)
    silence(rig)
    api.release(binding)
    api.expect(204, "DELETE", "/v2/hosts/one")
    rig.ledger.write(lambda tx: tx.execute(tables.history.delete()))

    rig.start_agent()
    rig.advance(10)

    assert (api.all("vans"), hardware.mdevs()) == ([], {})


def test_a_device_stays_forgotten_until_it_is_back(rig, api):
    """Known fault: a late report, or its agent's journal, names a forgotten card. It stays
    forgotten until it is present.
    """
    binding = rig.bind(SMALL)
    late = [each for each in rig.sent if isinstance(each, Report)]
    assert "was present" in api.expect(409, "DELETE", card(api)).fault
    plug(rig, present=False)
    assert binding["instance_uuid"] in api.expect(409, "DELETE", card(api)).fault
    rig.release(binding)
    assert rig.van(binding)["state"] == "Quarantined"

    api.expect(204, "DELETE", card(api))

    for report in late:
        rig.to_conductor(report)
    rig.settle()
    assert card(api) is None
    for _ in range(2):
        rig.bind(function("gzip"))
        rig.advance(30, step=5)
        rig.sent.clear()
        rig.advance(120, step=10)
        assert not any(isinstance(each, Resync | Report) for each in rig.sent)
        assert card(api) is None
        rig.stop_agent()
        rig.start_agent()

    plug(rig, present=True)
    rig.bind(vgpu("simgpu-large", 2))


def test_a_unit_that_a_late_order_makes_after_the_hosts_return_is_cleaned(rig, api, hardware):
    rig.release(rig.bind(SMALL))
    with rig.losing(Apply):
        binding = api.try_bind(SMALL).json
        rig.settle()
    late = next(each for each in reversed(rig.sent) if isinstance(each, Apply))
    silence(rig)
    api.release(binding)
    api.expect(204, "DELETE", "/v2/hosts/one")
    with rig.losing(Apply):
        rig.start_agent()

    rig.to_agent("one", late)
    rig.advance(10)

    assert (hardware.mdevs(), api.free(GPU)["simgpu-small"]) == ({}, 4)


def test_a_drive_that_comes_back_at_another_address_is_erased_and_offered(open_rig):
    """Known fault: a forgotten host comes back with a released drive at another address. The drive
    is erased there, and then offered.
    """
    with open_rig(CONFIG, hosts=()) as rig:
        rig.start_agent(machine=Machine(drives=[Drive(address=A)]))
        clean_drives(rig)
        binding, hardware = rig.bind(DRIVE), rig.hardware["one"]
        silence(rig)
        rig.api.release(binding)
        rig.api.expect(204, "DELETE", "/v2/hosts/one")
        with hardware.machine() as machine:
            machine.reboot()
            machine.drives[0].address, machine.drives[0].data[1] = B, "secret"

        with rig.losing(Apply):
            rig.start_agent()
        rig.advance(180, step=30)

        assert state(hardware).drives[0].data == {1: ""}
        assert [each["address"] for each in rig.api.all("devices")] == [B]
        assert address(rig.van(rig.bind(DRIVE))) == B


def test_a_binding_that_failed_on_a_forgotten_host_can_be_replaced(rig, api, hardware):
    hardware.fail_next_load()
    failed = rig.bind(function("gzip"), on=PAC, expect="BindFailed")
    silence(rig)
    api.expect(204, "DELETE", "/v2/hosts/one")
    rig.start_agent("two")

    rig.bind(SMALL, instance_uuid=failed["instance_uuid"], replaces=failed["uuid"])
    api.expect(204, "POST", f"/v2/moves/{failed['instance_uuid']}/confirm")


def test_no_request_is_a_server_error_if_its_host_goes_between_two_statements(rig, api):
    """Known fault: a host is forgotten between two statements of a request. No 5xx."""
    van = rig.bind(SMALL)
    rig.release(van)
    van, profile, gpu = van["vans"][0]["uuid"], api.profile(SMALL), api.deployable(GPU)
    silence(rig)
    whole = rig.dump()
    scored = {"device_profile_names": [profile], "allocations": [[gpu["rp_uuid"]]]}
    bound = {"device_profile_name": profile, "instance_uuid": van, "hostname": "one"}
    forget = Mock(side_effect=lambda: rig.ledger.write(removal.forget_host, "one"))
    for request in (
        ("GET", f"/v2/candidates?device_profile_name={profile}"),
        ("POST", "/v2/candidates", scored),
        ("POST", "/v2/bindings", bound),
        ("PUT", "/v2/supply/one", {"demands": [{"key": "pod", "offers": [supply.SMALL]}]}),
        ("POST", "/v2/hosts/one/drain", {}),
        ("POST", f"/v2/devices/{gpu['device_uuid']}/disable"),
        ("POST", f"/v2/vans/{van}/clean"),
        ("DELETE", "/v2/hosts/one"),
        *(("GET", path) for path in ("/v2/audit", "/v2/deployables", "/v2/fleet", "/metrics")),
    ):
        for number in itertools.count(1):
            forget.reset_mock()
            with before_statement(rig, number, forget):
                reply = api.send(*request)
            assert reply.status < 500, (request, number)
            rig.restore(whole)
            if not forget.called:
                break


@pytest.fixture
def cloud(open_rig, monkeypatch):
    placement = Placement(monkeypatch, ["one"])
    with open_rig(supply.WITH_PLACEMENT) as rig:
        yield rig, placement, supply.Nova(rig, placement)


def test_providers_go_after_an_outage_but_none_that_has_an_allocation(cloud):
    """Known fault: a host is forgotten while Placement is down. Its providers go later, but none
    that has an allocation.
    """
    rig, placement, nova = cloud
    instance = nova.boot(SMALL)
    provider, amounts = placement.claims[instance]
    rig.api.expect(204, "DELETE", f"{ARQS}?instance={instance}")
    silence(rig)

    def outage(*_call):
        raise Unavailable("Placement is down.")

    usual, placement.before = placement.before, outage
    rig.api.expect(204, "DELETE", "/v2/hosts/one")
    with pytest.raises(Unavailable):
        rig.run("sweep")
    placement.before = usual
    rig.run("sweep")

    assert [each["name"] for each in placement.providers.values()] == ["one", f"one_{GPU}"]
    assert all(placement.free(provider, name) <= 0 for name in amounts)
    del placement.claims[instance]
    rig.advance(60, step=60)
    rig.run("sweep")
    assert (len(placement.providers), rig.dump()[tables.retired]) == (1, [])


def test_the_providers_of_a_host_that_came_back_in_time_stay(cloud):
    rig, placement, nova = cloud
    nova.conduct()
    silence(rig)
    rig.api.expect(204, "DELETE", "/v2/hosts/one")
    rig.start_agent()

    rig.run("sweep")

    assert not any(call.startswith("DELETE") for call in placement.calls)
    assert nova.boot(SMALL)


def test_a_provider_that_is_made_while_its_host_is_forgotten_goes_too(cloud):
    rig, placement, _ = cloud
    silence(rig)

    def forget(method, _path):
        if method == "POST" and rig.api.all("hosts"):
            rig.api.expect(204, "DELETE", "/v2/hosts/one")
            rig.run("sweep")

    placement.before = forget
    rig.run("publish")
    assert len(placement.providers) > 1
    rig.run("sweep")

    assert len(placement.providers) == 1


def test_a_provider_goes_too_if_placement_fails_just_after_making_it(cloud):
    rig, placement, _ = cloud
    silence(rig)

    def forget_then_fail(method, _path):
        if len(placement.providers) > 1:
            raise Unavailable("Placement is down.")
        if method == "POST":
            rig.api.expect(204, "DELETE", "/v2/hosts/one")
            rig.run("sweep")

    usual, placement.before = placement.before, forget_then_fail
    with pytest.raises(Unavailable):
        rig.run("publish")
    placement.before = usual
    rig.run("sweep")

    assert len(placement.providers) == 1


def test_a_provider_that_is_made_just_after_it_was_found_absent_goes_too(cloud):
    """One conductor retires it while another publishes it."""
    rig, placement, nova = cloud
    nova.conduct()
    row = rig.api.deployable(GPU)
    job = Mock(id=0, rp_uuid=row["rp_uuid"], publication=Publication())
    made = placement.providers.pop(job.rp_uuid)
    silence(rig)
    rig.api.expect(204, "DELETE", "/v2/hosts/one")

    def overtake(_method, _path):
        placement.before = usual
        rig.ledger.write(retired_providers.abandon_job, job)

    usual, placement.before = placement.before, overtake
    rig.run("sweep")
    placement.providers[job.rp_uuid] = made
    rig.run("sweep")

    assert len(placement.providers) == 1


def test_a_provider_that_serves_again_loses_the_traits_of_what_was_forgotten(cloud):
    rig, placement, nova = cloud
    gold = {"deployable_id": rig.api.deployable(GPU)["uuid"], "key": "trait", "value": "CUSTOM_AU"}
    rig.api.expect(201, "POST", "/v2/attributes", gold)
    nova.profile(SMALL)
    nova.conduct()
    provider = placement.providers[rig.api.deployable(GPU)["rp_uuid"]]
    assert "CUSTOM_AU" in provider["traits"]
    for _ in range(2):
        silence(rig)
        rig.api.expect(204, "DELETE", "/v2/hosts/one")
        rig.start_agent()

    rig.run("publish", "sweep", "publish")

    assert "CUSTOM_AU" not in provider["traits"]
    assert rig.api.try_bind({**SMALL, "trait:CUSTOM_AU": "required"}).status == 409
