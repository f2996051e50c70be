"""A bind takes only handles that its consumer can use: a VM, a container, Nova or a plugin."""

from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module

import pytest

from accel import hypervisor
from accel.cli.exit_status import ExitStatus
from accel.client import BindError
from accel.drivers import Handle
from accel.ledger.reporting import metrics
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.machine import Machine, Process
from tests.support.api import ARQS, bind_patch, new_uuid
from tests.support.commands import invoke
from tests.support.guests import Served
from tests.support.metrics import scrape
from tests.support.supply import Nova, Placement

CARD = "0000:41:00.0"
PLAIN = {"resources:PGPU": "1"}
CUDA = {**PLAIN, "accel:attach_target": "Container"}
SLICE = {"resources:CUSTOM_MIG": "1"}
DRIVER = "enabled_drivers = nvidia_gpu_driver\n"
PLACEMENT = "[placement]\nauth_type = none\nendpoint_override = http://placement.invalid\n"
PLACEMENT += "[nova]\noldest_compute_release = 34\n"
SERVICE = {"X-Roles": "service", "X-Project-Id": "compute"}


def machine(model="t4", *holders):
    processes = [Process(812, "dcgm-exporter", [node]) for node in holders]
    return Machine(nvidia=[NvidiaGpu(model=model, address=CARD)], processes=processes)


def monitored():
    """A daemon has the card open, so it is offered only to containers."""
    return machine("t4", "/dev/nvidia0")


@pytest.fixture
def start(open_rig):
    def started(machine, config=""):
        rig = stack.enter_context(open_rig(DRIVER + config, ()))
        rig.start_agent("one", machine)
        return Served(rig, stack)

    with ExitStack() as stack:
        yield started


def accel(served, line, status=0):
    return invoke(line, status, env={"ACCEL_URL": served.url})


def test_one_card_is_one_pgpu_in_the_form_that_the_group_asks_for(start):
    rig = start(machine()).rig
    for group, other, offer, handle in (
        (PLAIN, CUDA, "whole", "PCI"),
        (CUDA, PLAIN, "container", "DEVICE_NODE"),
        ({**PLAIN, "accel:attach_target": "vm"}, CUDA, "whole", "PCI"),
    ):
        assert rig.api.try_bind(group, other).status == 409
        binding = rig.bind(group)
        assert (rig.van(binding)["offer"], rig.van(binding)["type"]) == (offer, handle)
        assert rig.api.try_bind(other).status == rig.api.try_bind(group).status == 409
        assert rig.api.deployable(CARD)["num_accelerators"] == 1
        assert not any(scrape(rig.api)["accel_free_units"].values())
        rig.release(binding)


def test_a_plain_pgpu_is_told_to_add_the_key_and_only_an_admin_who_holds_the_card(start):
    rig = start(monitored()).rig
    profile, service = rig.api.profile(PLAIN), rig.api.with_headers(SERVICE)
    for api, is_admin in ((rig.api, True), (service, False)):
        refused = api.try_bind(device_profile_name=profile)
        explained = api.get(f"/v2/candidates?device_profile_name={profile}")
        assert (refused.status, explained["candidates"]) == (409, [])
        assert [each["cause"] for each in explained["groups"][0]["reasons"]] == ["form"]
        for text in (refused.fault, explained["summary"]):
            assert "add accel:attach_target=container" in text
            assert ("dcgm-exporter" in text) == is_admin
    metrics.flush_counters(rig.ledger)
    seen = scrape(rig.api)
    assert seen["accel_bind_refusals_total"]["form"] == 2
    assert seen["accel_capacity_units"] == {"PGPU container": 1}
    assert rig.van(rig.bind(CUDA))["type"] == "DEVICE_NODE"


def test_a_refusal_finds_the_card_that_has_no_offer_of_the_class(start):
    card = NvidiaGpu(model="l40s", address=CARD, interface="vfio")
    config = "[gpu_devices]\nenabled_vgpu_types = L40S-12Q\n"
    refused = start(Machine(nvidia=[card]), config).api.try_bind(PLAIN)
    assert "whole is unavailable ([gpu_devices] reserves it for" in refused.fault


@pytest.mark.parametrize(("model", "size", "other"), [("h100", 10, "h200"), ("h200", 18, "h100")])
def test_a_refusal_finds_the_right_model_among_many_hosts_of_another(start, model, size, other):
    rig = start(machine(model)).rig
    for number in range(5):
        rig.start_agent(f"other{number}", machine(other))
    wanted = {**SLICE, f"trait:CUSTOM_MIG_1G_{size}GB": "required", "accel:attach_target": "VM"}
    assert rig.api.try_bind(wanted).json["reasons"] == [
        f"one_{CARD}: it offers CUSTOM_MIG only as a DEVICE_NODE handle, "
        "which accel:attach_target=VM rules out"
    ]


def test_a_refusal_finds_the_card_that_does_not_show_its_mig_profiles_yet(start):
    rig = start(machine("a30")).rig
    for number in range(5):
        rig.start_agent(f"other{number}", machine("h100"))
    refused = rig.api.try_bind({**SLICE, "trait:CUSTOM_MIG_1G_6GB": "required"})
    (reason,) = refused.json["reasons"]
    assert "until MIG mode has been on" in reason


def test_a_binding_that_names_the_container_offer_gets_it_and_keeps_it_in_a_move(start):
    served = start(machine())
    instance, card = new_uuid(), served.api.deployable(CARD)["uuid"]
    served.client.bind(instance, deployable_uuid=card, offer="container")
    served.rig.start_agent("two", machine())
    owner = hypervisor.Instance(served.client, instance, hypervisor.load("cdi"), hostname="one")
    owner.move("two")
    places = [(van.hostname, van.offer) for van in served.client.vans(instance)]
    assert sorted(places) == [("one", "container"), ("two", "container")]


def test_nova_sees_one_pgpu_which_a_container_reserves(start, monkeypatch):
    placement = Placement(monkeypatch, ["one"])
    nova = Nova(start(machine(), PLACEMENT).rig, placement)
    nova.conduct()
    provider = nova.api.deployable(CARD)["rp_uuid"]
    assert placement.free(provider, "PGPU") == 1

    assert "a PATCH binds for a VM" in nova.patch(CUDA, new_uuid(), 409, provider).fault
    binding = nova.rig.bind(CUDA)
    nova.conduct()
    assert placement.free(provider, "PGPU") == 0
    nova.rig.release(binding)
    nova.conduct()
    assert nova.boot(PLAIN)
    assert [arq["attach_handle_type"] for arq in nova.api.all("accelerator_requests")][-1] == "PCI"


def test_nova_is_shown_and_given_nothing_of_a_card_for_containers_only(start, monkeypatch):
    placement = Placement(monkeypatch, ["one"])
    nova = Nova(start(machine("h100", "/dev/nvidia0"), PLACEMENT).rig, placement)
    nova.conduct()
    assert not any(each["inventories"] for each in placement.providers.values())
    for group in (PLAIN, SLICE):
        fault = nova.patch(group, new_uuid(), 409, nova.api.deployable(CARD)["rp_uuid"]).fault
        assert "only as a DEVICE_NODE handle" in fault
        assert "dcgm-exporter" not in fault


def test_without_placement_a_patch_still_binds_a_device_node(start):
    rig = start(machine("h100")).rig
    (arq,) = rig.api.arqs(SLICE)
    rig.api.expect(202, "PATCH", ARQS, {arq: bind_patch(rig.api.deployable(CARD), new_uuid())})
    rig.settle()
    assert rig.api.get(f"{ARQS}/{arq}")["attach_handle_type"] == "DEVICE_NODE"


@pytest.mark.parametrize("plugin", ["libvirt", "qemu"])
def test_a_vms_plugin_is_refused_a_device_node_before_anything_is_made(start, plugin):
    served = start(machine("h100"))
    owner = hypervisor.Instance(served.client, new_uuid(), hypervisor.load(plugin), hostname="one")
    for group in (SLICE, CUDA):
        with pytest.raises(BindError, match="the consumer takes only PCI, MDEV"):
            owner.bind(served.api.profile(group))
    assert served.api.all("vans", "state=Preparing,Ready,Releasing,Released") == []
    assert owner.bind(served.api.profile(PLAIN)).vans[0].type == "PCI"


def test_a_plugin_that_declares_its_handles_gets_them_though_the_driver_prefers_others(
    site, monkeypatch
):
    slotted = import_module("slotted")
    inspect, prepare = slotted.AdapterDriver.inspect, slotted.AdapterDriver.prepare

    def with_node_first(*arguments):
        device = inspect(*arguments)
        (drawer,) = device.deployables
        offers = replace(drawer.offers[0], name="node", handle_type="DEVICE_NODE"), *drawer.offers
        return replace(device, deployables=(replace(drawer, offers=offers),))

    def prepare_either(self, address, unit):
        node = Handle("DEVICE_NODE", {"path": "/dev/adapter"})
        return node if unit.place.offer == "node" else prepare(self, address, unit)

    monkeypatch.setattr(slotted.AdapterDriver, "inspect", with_node_first)
    monkeypatch.setattr(slotted.AdapterDriver, "prepare", prepare_either)
    for host in ("one", "two"):
        site.rig.stop_agent(host)
        site.rig.start_agent(host)
    assert site.define("undeclared").bind("one").vans[0].type == "DEVICE_NODE"

    monkeypatch.setattr(slotted.Slotted, "handle_types", ("CONNECTOR",))
    instance = site.define("declared")
    instance.attach("declared", profile="one")
    instance.move("two")
    assert [van.type for van in site.client.vans(instance.uuid)] == ["CONNECTOR"] * 2


def test_bind_and_explain_take_handle_types(start):
    served = start(machine("h100"))
    profile = served.api.profile(SLICE)
    assert "takes only PCI, MDEV" in accel(
        served, f"explain {profile} --handle-type PCI --handle-type MDEV"
    )
    bind = f"bind {profile} --instance {new_uuid()} --handle-type"
    assert "takes only PCI" in accel(served, f"{bind} PCI", ExitStatus.REFUSED)
    assert "is Bound" in accel(served, f"{bind} DEVICE_NODE")
    for bad in ([], "PCI", [""], ["PCI"] * 17):
        refused = served.api.try_bind(device_profile_name=profile, handle_types=bad)
        assert (refused.status, refused.fault.startswith("handle_types")) == (400, True)


def test_for_container_sets_the_target_of_every_group(start):
    served = start(machine())
    made = accel(served, "profile create a --resource PGPU --for-container --format json")
    assert made["groups"] == [{**PLAIN, "accel:attach_target": "container"}]
    groups = "resources:PGPU=1 resources:PGPU=1,accel:attach_target="
    both = accel(served, f"profile create b {groups}CONTAINER --for-container --format json")
    assert both["groups"] == made["groups"] * 2
    refusal = accel(served, f"profile create c {groups}vm --for-container", 1)
    assert "--for-container contradicts accel:attach_target=VM" in refusal
    assert len(served.client.profiles()) == 2


def test_attach_says_that_a_card_on_vfio_is_no_use_to_cuda(start, tmp_path):
    served = start(machine())
    function = tmp_path / "sys/bus/pci/devices" / CARD
    function.mkdir(parents=True)
    (function / "iommu_group").symlink_to("../7")
    plugin = f"--hypervisor cdi --connect {tmp_path} --set sysfs={tmp_path}/sys --this-host one"
    profile = served.api.profile(PLAIN)
    said = accel(served, f"attach web --instance {new_uuid()} --profile {profile} {plugin}")
    assert "CUDA needs a profile made with --for-container" in said
    assert "/dev/vfio/7" in (tmp_path / "accel.local-web.json").read_text()
