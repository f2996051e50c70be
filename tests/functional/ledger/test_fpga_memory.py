"""An FPGA's memory survives a release, so until it is wiped a region stays with its project."""

import json
import shutil
from contextlib import ExitStack, closing

import pytest

from accel.cmd.service.ledger_setup import open_ledger
from accel.db import tables
from accel.ledger import capacity_index, deployable_store
from accel.sim import bitstreams
from accel.sim.cards.alveo import Alveo
from accel.sim.cards.intel_fpga import Fpga
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from tests.functional.ledger.scheduling.test_host_search import counting
from tests.functional.ledger.supply.test_nova_supply import CONFIG as WITH_PLACEMENT
from tests.functional.ledger.test_upgrades import upgraded  # noqa: F401
from tests.support import fleet
from tests.support.api import ADMIN, ARQS, bind_patch, function, new_uuid
from tests.support.commands import invoke
from tests.support.hardware import OFS, PAC
from tests.support.processes import run
from tests.support.rig import Rig
from tests.support.supply import Node, Nova, Placement

# What a real host has by default. A simulated one waives the wiping.
NOT_WAIVED = "[agent]\nallow_unwiped_fpgas = false\n"
WAIVED = "[agent]\nallow_unwiped_fpgas = true\n"
ANY = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "forbidden"}
GZIP = function("gzip")
WIPE = bitstreams.function_id("wipe")


def project(rig, name):
    return rig.api.with_headers({**ADMIN, "X-Project-Id": name})


def bind(rig, name, *groups, expect="Bound", **fields):
    reply = project(rig, name).try_bind(*groups, **fields)
    assert reply.status == 202, reply.body
    rig.settle()
    binding = rig.api.binding(reply.json)
    assert binding["state"] == expect, binding["fault"]
    return binding


def refusal(rig, name, *groups, **fields):
    reply = project(rig, name).try_bind(*groups, **fields)
    assert reply.status == 409, reply.body
    return reply.fault


def restart(rig, config=""):
    rig.stop_agent()
    rig.config.write_text(rig.config.read_text() + config)
    rig.start_agent()


def name_wiping_image(rig, option="wiping_bitstreams"):
    (rig.directory / "wipe.gbs").write_bytes(bitstreams.build("wipe"))
    restart(rig, f"[agent]\n{option} = {rig.directory}/wipe.gbs\n")


def lose_journal(rig):
    rig.stop_agent()
    shutil.rmtree(rig.directory / "agents/one/journal")
    rig.start_agent()
    rig.advance(60, step=30)


def behave_as_released_agent(rig):
    """It neither reads nor sends the fields that wiping added."""
    send = rig.to_agent

    def without(fields):
        return {k: v for k, v in fields.items() if k not in ("wiping", "wiped", "last_project")}

    def to_agent(host, message):
        send(host, message)
        host, text = rig.messages.pop()
        rig.messages.append((host, json.dumps(json.loads(text, object_hook=without))))

    rig.to_agent = to_agent


def upgrade_regions(rig, pruned=()):
    rig.stop_agent()
    engine = rig.ledger.database.engine
    with engine.begin() as connection:
        for name in pruned:
            connection.execute(getattr(tables, name).delete())
        # As the migration leaves it.
        for row in connection.execute(tables.deployables.select()).all():
            old = {"shape": {**row.shape, "wiping": "none"}, "last_project": "(unexamined)"}
            connection.execute(tables.deployables.update().filter_by(id=row.id).values(old))
    with ExitStack() as stack:
        conf = rig.conf("controller")
        conf.set_override("connection", engine.url.render_as_string(False), "database")
        open_ledger(conf, stack, None, upgrade=True)


@pytest.fixture
def rig(open_rig):
    """One region of four functions."""
    with open_rig(NOT_WAIVED, hosts=()) as rig:
        rig.start_agent(machine=Machine(fpgas=[Fpga(address=OFS)]))
        yield rig


@pytest.mark.short
@pytest.mark.parametrize(
    ("driver", "machine"),
    [
        ("intel_fpga_driver", Machine(fpgas=[Fpga(address=PAC, total_vfs=1)])),
        ("xilinx_fpga_driver", Machine(alveos=[Alveo(address=PAC)])),
    ],
)
def test_a_released_region_goes_only_to_the_project_that_used_it(open_rig, driver, machine):
    with open_rig(f"{NOT_WAIVED}enabled_drivers = {driver}\n", hosts=()) as rig:
        rig.start_agent(machine=machine)
        rig.release(bind(rig, "alice", ANY))

        fault = refusal(rig, "bob", ANY)

        assert "another project's data" in fault
        assert "wiping_bitstreams" in fault
        assert "alice" not in fault
        bind(rig, "alice", ANY)


def test_a_passed_through_fpga_does_too_and_its_only_remedy_is_the_waiver(open_rig):
    card = PlainCard(address=PAC, vendor="1bd4", product="a115", kind="120000")
    with open_rig(f"{NOT_WAIVED}enabled_drivers = inspur_fpga_driver\n", hosts=()) as rig:
        rig.start_agent(machine=Machine(plain=[card]))
        rig.release(bind(rig, "alice", ANY))

        fault = refusal(rig, "bob", ANY)

        assert "allow_unwiped_fpgas" in fault
        assert "wiping_bitstreams" not in fault
        restart(rig, WAIVED)
        bind(rig, "bob", ANY)


@pytest.mark.parametrize(
    ("vendor", "product", "is_fpga"),
    [("10ee", "5005", True), ("8086", "09c4", True), ("8086", "1572", False)],
)
@pytest.mark.parametrize("used", ["since the upgrade", "before it"])
def test_an_fpga_that_pci_driver_lists_is_known_by_its_ids(
    open_rig, vendor, product, is_fpga, used
):
    card = PlainCard(address=PAC, vendor=vendor, product=product)
    spec = json.dumps({"address": PAC, "physical_network": "fabric"})
    config = f"{NOT_WAIVED}enabled_drivers = pci_driver\n[pci]\ndevice_spec = {spec}\n"
    listed = {"resources:CUSTOM_PCI": "1"}
    with open_rig(config, hosts=()) as rig:
        rig.start_agent(machine=Machine(plain=[card]))
        rig.release(bind(rig, "alice", listed))
        if used == "before it":
            upgrade_regions(rig)

        if is_fpga:
            assert "allow_unwiped_fpgas" in refusal(rig, "bob", listed)
        assert project(rig, "alice" if is_fpga else "bob").try_bind(listed).status == 202


@pytest.mark.parametrize("wiped", [False, True])
def test_the_functions_of_a_region_go_to_one_project(rig, wiped):
    if wiped:
        name_wiping_image(rig)
    bind(rig, "alice", GZIP)

    assert "another project's data" in refusal(rig, "bob", GZIP)
    bind(rig, "alice", GZIP)


def test_a_patch_is_refused_too(rig):
    rig.release(bind(rig, "alice", GZIP))
    bob = project(rig, "bob")
    patch = dict.fromkeys(bob.arqs(GZIP), bind_patch(bob.deployable(OFS), new_uuid()))

    assert "another project's data" in bob.expect(409, "PATCH", ARQS, patch).fault


def test_what_no_guest_was_given_reserves_nothing_and_the_fake_device_is_exempt(rig, hardware):
    fake = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}
    hardware.fail_next_load()
    bind(rig, "alice", GZIP, expect="BindFailed")
    bind(rig, "alice", fake)

    bind(rig, "bob", GZIP)
    bind(rig, "bob", fake)
    assert Node(rig, "one").part("FakeDevice")["unavailable"] is None


@pytest.mark.parametrize("event", ["lost journal", "reboot", "blank", "released agent", "restore"])
def test_the_last_project_is_not_forgotten(rig, hardware, event):
    """Known fault: another project asks for a region that was used and not wiped. It is refused,
    also after a lost journal, a reboot or a restore.
    """
    backup = rig.dump()
    if event == "blank":
        name_wiping_image(rig, "blank_bitstreams")
    elif event == "released agent":
        behave_as_released_agent(rig)
    rig.release(bind(rig, "alice", GZIP))
    if event == "lost journal":
        lose_journal(rig)
    elif event == "reboot":
        with hardware.machine() as machine:
            machine.reboot()
        restart(rig)
    elif event == "restore":
        rig.restore(backup)
        rig.advance(60, step=10)

    assert "another project's data" in refusal(rig, "bob", GZIP)
    bind(rig, "alice", GZIP)


def test_the_agent_refuses_what_a_restored_ledger_allows(rig):
    rig.release(bind(rig, "alice", GZIP))
    with rig.ledger.database.engine.begin() as connection:
        connection.execute(tables.deployables.update().values(last_project=None))
    rebuild_capacity_index(rig)

    assert "another project's data" in bind(rig, "bob", GZIP, expect="BindFailed")["fault"]
    refusal(rig, "bob", GZIP)


def rebuild_capacity_index(rig):
    def rewrite(tx):
        for deployable in deployable_store.load(tx, tables.deployables.c.id > 0):
            capacity_index.rebuild_deployable(tx, deployable.row, deployable.state())

    rig.ledger.write(rewrite)


def test_a_host_that_is_forgotten_and_reinstalled_keeps_its_last_project(rig):
    rig.release(bind(rig, "alice", GZIP))
    rig.stop_agent()
    shutil.rmtree(rig.directory / "agents/one/journal")
    rig.advance(200, step=100)
    rig.api.expect(204, "DELETE", "/v2/hosts/one")
    rig.start_agent()

    assert "another project's data" in refusal(rig, "bob", GZIP)
    bind(rig, "alice", GZIP)


def test_a_wiping_image_runs_after_the_last_unit_and_frees_the_region(rig, hardware):
    name_wiping_image(rig)
    first, second = (bind(rig, "alice", GZIP) for _ in range(2))
    rig.release(first)
    assert hardware.fpga(OFS).function != WIPE

    rig.api.release(second)  # The next claim does not wait for the cleaning.
    assert bind(rig, "bob", ANY)["vans"][0]["details"] == {"function_id": WIPE}


@pytest.mark.parametrize("journal", ["kept", "lost"])
def test_an_image_that_is_named_later_runs_before_the_next_owner(rig, hardware, journal):
    # Her own copy of it ran before she wrote, and so has wiped nothing.
    (rig.bitstreams / "wipe.gbs").write_bytes(bitstreams.build("wipe"))
    rig.release(bind(rig, "alice", function("wipe")))
    if journal == "lost":
        lose_journal(rig)
    name_wiping_image(rig)
    loads = hardware.fpga(OFS).loads

    bind(rig, "bob", ANY)

    assert hardware.fpga(OFS).loads == loads + 1


def test_a_wipe_that_fails_is_not_taken_for_done(rig, hardware):
    name_wiping_image(rig)
    binding = bind(rig, "alice", GZIP)
    with hardware.fault("/dev/dfl-fme.*", "fail"):
        rig.release(binding)
        refusal(rig, "bob", GZIP)
        path = f"/v2/vans/{binding['vans'][0]['uuid']}"
        assert rig.api.get(path)["state"] == "Quarantined"
    rig.advance(20)

    assert hardware.fpga(OFS).function == WIPE
    bind(rig, "bob", GZIP)


def test_units_of_two_projects_stay_when_the_waiver_ends(rig, hardware):
    restart(rig, WAIVED)
    bobs, alices = bind(rig, "bob", GZIP), bind(rig, "alice", GZIP)
    restart(rig, NOT_WAIVED)
    with hardware.machine() as machine:
        machine.reboot()
    lose_journal(rig)

    assert [van["state"] for van in rig.api.all("vans")] == ["Ready", "Ready"]
    refusal(rig, "alice", GZIP)
    rig.release(alices)
    rig.release(bobs)
    refusal(rig, "alice", GZIP)
    bind(rig, "bob", GZIP)


def test_a_unit_from_before_the_upgrade_keeps_its_region(upgraded):  # noqa: F811
    rig, old = upgraded
    rig.config.write_text(rig.config.read_text() + NOT_WAIVED)
    behave_as_released_agent(rig)
    rig.start_agent()
    rig.advance(70, step=5)
    (van,) = (each for each in old["bound"]["vans"] if each["resource_class"] == "FPGA")
    here = {"deployable_uuid": van["deployable_uuid"]}

    assert "another project's data" in refusal(rig, "bob", GZIP, **here)
    assert rig.api.get(f"/v2/vans/{van['uuid']}")["state"] == "Ready"
    bind(rig, "bob", GZIP)  # The other region's only bind failed.


@pytest.mark.short
@pytest.mark.parametrize(
    ("pruned", "whose"),
    [([], "another"), (["vans"], "another"), (["vans", "history"], "an unknown")],
)
def test_the_upgrade_finds_who_last_used_an_idle_region(rig, pruned, whose):
    restart(rig, WAIVED)
    rig.release(bind(rig, "bob", GZIP))
    rig.seconds += 1
    rig.release(bind(rig, "alice", GZIP))
    upgrade_regions(rig, pruned)

    assert f"{whose} project's data" in refusal(rig, "bob", GZIP)
    assert project(rig, "alice").try_bind(GZIP).status == (202 if whose == "another" else 409)


@pytest.mark.short
def test_the_index_finds_a_projects_region_without_reading_those_of_others(open_rig):
    def work(copies):
        with open_rig(NOT_WAIVED, hosts=()) as rig:
            rig.start_agent("one", fleet.machine(4))
            rig.release(bind(rig, "alice", GZIP))
            fleet.copy(rig, copies)
            rig.start_agent("last", fleet.machine(4))
            rig.release(bind(rig, "bob", function("crypto")))
            profile = rig.api.profile(GZIP)
            explained = project(rig, "bob").get(f"/v2/candidates?device_profile_name={profile}")
            assert [each["hostname"] for each in explained["candidates"]] == ["last"]
            (group,) = explained["groups"]
            reserved = [r["count"] for r in group["reasons"] if "another project" in r["message"]]
            assert (group["room"], reserved) == (1, [copies + 1])

            with counting(rig) as counts:
                reply = project(rig, "bob").try_bind(device_profile_name=profile)
            assert reply.json["hostname"] == "last"
            assert "another project's data" in refusal(rig, "carol", GZIP)
            return counts["work"]

    assert work(400) <= 1.2 * work(40)


@pytest.fixture
def nova(open_rig, monkeypatch):
    placement = Placement(monkeypatch, ["one"])
    with open_rig(WITH_PLACEMENT.format(wait=0) + NOT_WAIVED, ()) as rig:
        rig.start_agent("one", Machine(fpgas=[Fpga(address=OFS)]))
        nova = Nova(rig, placement)
        nova.conduct()
        yield nova


def problems(nova):
    return str([each["detail"] for each in nova.api.get("/v2/fleet")["hosts"][0]["problems"]])


def test_nova_is_offered_a_region_once_it_is_wiped_and_its_functions_once_that_is_waived(nova):
    assert (nova.boot(ANY), nova.boot(GZIP)) == (None, None)
    assert "wiping_bitstreams" in problems(nova)

    name_wiping_image(nova.rig)
    nova.conduct()
    assert "wiping_bitstreams" not in problems(nova)
    first = nova.boot(GZIP)
    assert first
    assert nova.boot(GZIP) is None

    restart(nova.rig, WAIVED)
    nova.conduct()
    assert nova.boot(GZIP)


def test_novas_servers_stay_when_their_region_is_withdrawn(nova):
    restart(nova.rig, WAIVED)
    nova.conduct()
    servers = [nova.boot(GZIP) for _ in range(2)]
    restart(nova.rig, NOT_WAIVED)
    nova.conduct()

    assert [van["state"] for van in nova.api.all("vans")] == ["Ready", "Ready"]
    assert nova.api.deployable(OFS)["placement"]["fault"] is None
    nova.delete(*servers)
    assert nova.boot(GZIP) is None


def test_kubernetes_is_offered_a_region_once_it_is_wiped(rig):
    node = Node(rig, "one")
    assert "wiping_bitstreams" in node.part(OFS)["unavailable"]
    assert node.say({"pod": "region"}) == {"pod": "refused"}
    assert "wiping_bitstreams" in node.bind(OFS, "region", 409).fault

    name_wiping_image(rig)

    assert node.say({"pod": "region"}) == {"pod": "offered"}
    claim = {"deployable_uuid": node.part(OFS)["uuid"], "scheduler": "kubernetes"}
    bind(rig, "cluster", GZIP, **claim)
    assert "share its memory" in refusal(rig, "cluster", GZIP, **claim)


def test_a_pods_region_passes_to_its_project_only_while_nothing_shares_it(rig, hardware):
    name_wiping_image(rig)
    node = Node(rig, "one")
    assert node.say({"pod": "region"}) == {"pod": "offered"}
    card = {"deployable_uuid": node.part(OFS)["uuid"]}
    pods = bind(rig, "cluster", GZIP, scheduler="kubernetes", **card)
    beside = bind(rig, "cluster", GZIP, **card)
    transfer = {"bindings": [pods["uuid"]], "project_id": "red"}
    assert "share its memory" in rig.api.expect(409, "POST", "/v2/transfers", transfer).fault

    rig.release(beside)
    rig.api.expect(204, "POST", "/v2/transfers", transfer)
    rig.settle()

    assert "another project's data" in refusal(rig, "cluster", GZIP, **card)
    loads = hardware.fpga(OFS).loads
    with hardware.machine() as machine:
        machine.reboot()
    restart(rig)
    assert [van["state"] for van in rig.api.all("vans")] == ["Ready"]
    assert hardware.fpga(OFS).loads == loads + 1  # Its own bitstream, and no wipe before that.


def test_discover_gives_the_remedy_until_it_is_applied(tmp_path):
    config, image = tmp_path / "agent.conf", tmp_path / "wipe.gbs"
    image.write_bytes(bitstreams.build("wipe"))
    line = f"discover --machine default --config-file {config}"

    config.write_text(NOT_WAIVED)
    assert "name an image that wipes it in [agent] wiping_bitstreams" in invoke(line, env={})
    config.write_text(f"{NOT_WAIVED}wiping_bitstreams = {image}\n")
    assert "wiping_bitstreams" not in invoke(line, env={})


def test_host_show_gives_the_project_and_the_remedy(site):
    restart(site.rig, NOT_WAIVED)
    site.rig.release(bind(site.rig, "alice", GZIP))

    shown = invoke("host show one", env={"ACCEL_URL": site.url})

    assert "it serves only the project alice" in shown
    assert "[agent] wiping_bitstreams" in shown
    manager = site.rig.api.with_headers({"X-Roles": "manager", "X-Project-Id": "bob"})
    assert "alice" not in str(manager.all("deployables"))


def test_the_upgrade_check_names_the_regions_that_nothing_wipes(tmp_path):
    def check():
        file = tmp_path / "status.conf"
        file.write_text(f"[database]\nconnection = sqlite:///{tmp_path}/accel.db\n")
        done = run("accel-status", "--config-file", file, "upgrade", "check", "--json")
        return {each["check"]: each for each in json.loads(done.stdout)["checks"]}["FPGA memory"]

    with closing(Rig(tmp_path, config=NOT_WAIVED)) as rig:
        rig.start_agent()
        found = check()
        assert found["result"] == 1
        assert all(word in found["details"] for word in (PAC, OFS, "wiping_bitstreams"))
        assert "FakeDevice" not in found["details"]

        name_wiping_image(rig)
        assert check()["result"] == 0
