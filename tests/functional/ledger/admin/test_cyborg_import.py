"""accel-manage import-cyborg, and the adoption of what it brings."""

import sys
from contextlib import closing
from dataclasses import dataclass

import pytest
import sqlalchemy as sa

from accel.cmd import manage
from accel.cmd.service import launcher
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from accel.sim.pci_bus import Function
from tests.support.api import ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.cyborg import Cyborg, pci
from tests.support.hardware import GPU, OFS, PAC, SimulatedHardware
from tests.support.processes import free_port, run
from tests.support.servers import scratch_database
from tests.support.usage import usage_of_next_hour

SMALL, LARGE = SimulatedHardware.small, SimulatedHardware.large
PAC_VF, OFS_VF = "0000:05:00.1", "0000:07:00.1"
FAKE = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}
REGION = {"resources:FPGA": "1"}
NO_FREE_HANDLE = 404
LOADED = "d8424dc4-a4a3-c413-f89e-433683f9040b"


@dataclass
class Outcome:
    status: object
    text: str

    @property
    def problems(self):
        return [line for line in self.text.splitlines() if line.startswith("Problem: ")]


@pytest.fixture
def rig(open_rig):
    with open_rig(hosts=()) as rig:
        yield rig


@pytest.fixture
def hardware(rig):
    return SimulatedHardware(rig.directory, "one")


@pytest.fixture
def cyborg(tmp_path):
    return Cyborg(tmp_path / "cyborg.db")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """In this process, which saves a second each time."""
    monkeypatch.setattr(launcher, "start_logging", lambda conf: None)

    def called(target, source, *options):
        config = tmp_path / "manage.conf"
        config.write_text(f"[database]\nconnection = {target}\n")
        words = ["--config-file", str(config), "import-cyborg", "--from", source, *options]
        monkeypatch.setattr(sys, "argv", ["accel-manage", *words])
        status = 0
        try:
            manage.main()
        except SystemExit as end:
            status = end.code
        return Outcome(status, capsys.readouterr().out)

    return called


@pytest.fixture
def take_over(rig, cyborg, command):
    def taken(*options, status=0):
        before = cyborg.path.read_bytes()
        target = rig.ledger.database.engine.url.render_as_string(hide_password=False)
        outcome = command(target, cyborg.url, *options)
        assert outcome.status == status, outcome.text
        assert cyborg.path.read_bytes() == before
        return outcome

    return taken


def start(rig):
    rig.start_agent()
    rig.advance(3)


def live_mdev(cyborg, hardware, gpu=None):
    handle = cyborg.mdev(gpu or cyborg.gpu(GPU), SMALL)
    hardware.create_mdev(SMALL, handle.uuid)
    return handle


def program(hardware, address=PAC):
    with hardware.machine() as machine:
        (card,) = (each for each in machine.fpgas if each.address == address)
        card.function, card.released, machine.vfio_loaded = LOADED, address == PAC, True
        card.vfs = [Function(address=f"{address[:-1]}{n + 1}") for n in range(card.total_vfs)]
        card.vfs[0].driver = card.vfs[0].override = "vfio-pci"


def live_region(cyborg, hardware, **options):
    program(hardware)
    return cyborg.handle(cyborg.fpga(PAC, PAC_VF, **options), "PCI", PAC_VF)


def shown(api, arq):
    return api.get(f"{ARQS}/{arq.uuid}")


def assert_bound(api, arq, handle):
    expected = {
        "state": "Bound",
        "fault": None,
        "hostname": arq.hostname,
        "instance_uuid": arq.instance_uuid,
        "project_id": arq.project_id,
        "device_rp_uuid": arq.device_rp_uuid,
        "attach_handle_type": handle.attach_type,
        "attach_handle_uuid": handle.uuid,
        "attach_handle_info": handle.info,
    }
    (found,) = api.all("accelerator_requests", f"instance={arq.instance_uuid}")
    assert (found["uuid"], {name: found[name] for name in expected}) == (arq.uuid, expected)


def delete(rig, arq):
    rig.api.expect(204, "DELETE", f"{ARQS}?instance={arq.instance_uuid}")
    rig.settle()


def claim(rig, deployable, group):
    """As Nova would."""
    (arq,) = rig.api.arqs(group)
    target = {"hostname": "one", "rp_uuid": deployable.rp_uuid}
    return rig.api.send("PATCH", ARQS, {arq: bind_patch(target, new_uuid())}).status


def test_an_imported_unit_is_used_at_once_and_gets_its_share_when_it_is_located(
    rig, cyborg, hardware, take_over
):
    arq = cyborg.arq(live_mdev(cyborg, hardware), cyborg.profile(vgpu(SMALL)))
    take_over()
    take_over()
    assert usage_of_next_hour(rig) == {arq.project_id: (0, 1)}

    start(rig)
    assert usage_of_next_hour(rig) == {arq.project_id: (0.25, 1)}
    delete(rig, arq)
    assert usage_of_next_hour(rig) == {}


@pytest.mark.parametrize("agent_first", [False, True])
def test_records_keep_their_uuids(rig, api, cyborg, hardware, take_over, agent_first):
    profile = cyborg.profile(vgpu(SMALL), FAKE, name="both", description="Two groups")
    gpu, fake = cyborg.gpu(GPU), cyborg.fake(status="maintaining")
    rack = cyborg.attribute(gpu, "rack", "b7")
    handles = [live_mdev(cyborg, hardware, gpu), cyborg.handle(fake, "TEST_PCI", "0000:0c:1.2")]
    bound = [cyborg.arq(h, profile, device_profile_group_id=n) for n, h in enumerate(handles)]
    waiting = cyborg.arq(None, profile)
    cyborg.mdev(gpu, SMALL, in_use=False)
    if agent_first:
        start(rig)

    assert "accelerator requests: 3 imported" in take_over().text

    def check():
        kept = api.get(f"/v2/device_profiles/{profile.uuid}")["device_profile"]
        assert (kept["name"], kept["description"]) == ("both", "Two groups")
        assert kept["groups"] == [vgpu(SMALL), FAKE]
        newest = {"OpenStack-API-Version": "accelerator 2.3"}
        for old in (gpu, fake):
            device = api.expect(200, "GET", f"/v2/devices/{old.device.uuid}", headers=newest).json
            assert (device["hostname"], device["status"]) == ("one", old.device.status)
            deployable = api.get(f"/v2/deployables/{old.uuid}")
            assert (deployable["name"], deployable["rp_uuid"]) == (old.name, old.rp_uuid)
        assert api.get(f"/v2/attributes/{rack.uuid}")["value"] == "b7"
        assert shown(api, waiting)["state"] == "Initial"
        for arq, handle in zip(bound, handles, strict=True):
            assert_bound(api, arq, handle)

    check()
    if not agent_first:
        rig.start_agent()
    rig.advance(3)
    check()
    assert len(api.all("deployables")) == 4
    assert api.free(GPU) == {SMALL: 3}
    assert api.deployable(GPU)["foreign"] == []
    assert {van["offer"] for van in api.all("vans")} == {SMALL, "fake"}


def test_a_live_mdev_is_adopted_and_freed(rig, api, cyborg, hardware, take_over):
    handle = live_mdev(cyborg, hardware)
    arq = cyborg.arq(handle)
    take_over()

    with hardware.fault("*/create", "fail"), hardware.fault("*/remove", "fail"):
        start(rig)
        rig.advance(130, step=10)

    assert_bound(api, arq, handle)
    assert hardware.mdevs() == {handle.uuid: SMALL}
    delete(rig, arq)
    assert (hardware.mdevs(), api.all("vans"), api.free(GPU)) == ({}, [], {SMALL: 4})


def test_an_mdev_that_a_reboot_took_is_made_again(rig, api, cyborg, hardware, take_over):
    handle = cyborg.mdev(cyborg.gpu(GPU), SMALL)
    arq = cyborg.arq(handle)
    take_over()

    start(rig)

    assert hardware.mdevs() == {handle.uuid: SMALL}
    assert (shown(api, arq)["state"], shown(api, arq)["fault"]) == ("Bound", None)


@pytest.mark.parametrize(("card", "vf"), [(PAC, PAC_VF), (OFS, OFS_VF)])
def test_a_programmed_region_is_adopted_and_freed(rig, api, cyborg, hardware, take_over, card, vf):
    program(hardware, card)
    old = cyborg.fpga(card, vf)
    handle = cyborg.handle(old, "PCI", vf)
    arq = cyborg.arq(handle, cyborg.profile({**REGION, "accel:bitstream_id": new_uuid()}))
    before = hardware.fpga(card)
    assert "Note: Cyborg programmed the region" in take_over().text

    with hardware.held(vf):
        start(rig)
        rig.advance(130, step=10)

    assert hardware.fpga(card) == before
    assert_bound(api, arq, handle)
    # Cyborg named it after the VF, and Placement's allocations hang on that name's UUID.
    deployable = api.deployable(card)
    assert (deployable["uuid"], deployable["rp_uuid"]) == (old.uuid, old.rp_uuid)
    assert (len(api.all("deployables")), deployable["foreign"]) == (4, [])

    delete(rig, arq)
    assert hardware.driver_of(vf) != "vfio-pci"
    assert (api.all("vans"), hardware.fpga(card).port_resets) == ([], 1)
    assert claim(rig, old, REGION) == 202


def test_a_region_that_cyborg_programmed_is_lost_in_a_reboot(rig, api, cyborg, hardware, take_over):
    program(hardware, PAC)
    handle = cyborg.handle(cyborg.fpga(PAC, "0000:05:00.1"), "PCI", "0000:05:00.1")
    cyborg.arq(handle, cyborg.profile({**REGION, "accel:bitstream_id": new_uuid()}))
    take_over()
    start(rig)

    rig.stop_agent()
    with hardware.machine() as machine:
        machine.reboot()
    start(rig)

    (van,) = api.all("vans")
    assert (van["state"], hardware.fpga().vfs) == ("Lost", [])
    assert "bitstream is gone" in van["fault"]

    api.expect(202, "POST", f"/v2/vans/{van['uuid']}/program", {"function_name": "gzip"})
    rig.settle()
    assert [(each["state"], each["info"]) for each in api.all("vans")] == [("Ready", van["info"])]


def test_an_idle_region_that_cyborgs_tenants_may_have_used_waits_for_a_wipe(
    rig, api, cyborg, take_over
):
    rig.config.write_text(rig.config.read_text() + "[agent]\nallow_unwiped_fpgas = false\n")
    old = cyborg.fpga(PAC, PAC_VF)
    take_over()
    start(rig)

    assert "an unknown project's data" in api.try_bind(REGION, deployable_uuid=old.uuid).fault
    assert "wiping_bitstreams" in str(api.get("/v2/fleet"))


def test_an_fpga_of_cyborgs_pci_driver_waits_for_the_waiver(rig, api, cyborg, take_over):
    config = "[agent]\nallow_unwiped_fpgas = false\nenabled_drivers = pci_driver\n"
    config += '[pci]\ndevice_spec = {"vendor_id": "10ee"}\n'
    rig.config.write_text(rig.config.read_text() + config)
    cyborg.deployable(PAC, "GPU", "PCI")
    take_over()
    rig.start_agent(machine=Machine(plain=[PlainCard(address=PAC, vendor="10ee", product="5005")]))

    assert "an unknown project's data" in api.try_bind({"resources:CUSTOM_PCI": "1"}).fault


def test_a_card_that_was_handed_out_whole_is_freed(rig, api, cyborg, take_over):
    arq = cyborg.arq(cyborg.handle(cyborg.fpga(PAC, PAC), "PCI", PAC))
    take_over()
    delete(rig, arq)

    start(rig)

    assert (api.all("vans"), api.free(PAC)) == ([], {"region": 1})


def test_no_imported_unit_gets_a_second_owner(rig, api, cyborg, hardware, take_over):
    fake = cyborg.fake()
    mdev, region = live_mdev(cyborg, hardware), live_region(cyborg, hardware)
    for handle in (mdev, region, cyborg.handle(fake, "TEST_PCI", "0000:0c:0.1")):
        cyborg.arq(handle)
    take_over()
    wishes = [(mdev.deployable, vgpu(SMALL)), (region.deployable, REGION), (fake, FAKE)]

    assert [claim(rig, *wish) for wish in wishes] == [409] * 3
    rig.start_agent()
    assert [claim(rig, *wish) for wish in wishes] == [NO_FREE_HANDLE] * 3
    rig.advance(3)

    assert claim(rig, region.deployable, REGION) == NO_FREE_HANDLE
    on_region = {"deployable_uuid": region.deployable.uuid}
    assert api.try_bind(function("gzip"), **on_region).status == 409
    assert api.try_bind(vgpu(LARGE)).status == 409
    rig.bind(vgpu(SMALL, 3))
    assert api.try_bind(vgpu(SMALL)).status == 409
    others = rig.bind({**FAKE, "resources:FPGA": "15"})["vans"]
    assert "0.1" not in {van["position"] for van in others}
    assert api.try_bind(FAKE).status == 409
    assert hardware.loads() == 0


def test_a_release_before_the_first_report_is_carried_out(rig, api, cyborg, hardware, take_over):
    arqs = [cyborg.arq(make(cyborg, hardware)) for make in (live_mdev, live_region)]
    take_over()
    for arq in arqs:
        delete(rig, arq)
    assert [van["state"] for van in api.all("vans")] == ["Releasing"] * 2

    start(rig)

    assert (api.all("vans"), hardware.mdevs()) == ([], {})
    assert hardware.driver_of(PAC_VF) != "vfio-pci"
    assert (api.free(GPU), api.free(PAC)) == ({SMALL: 4}, {"region": 1})


def test_a_stopped_guest_gets_a_vf_in_place_of_the_whole_card(rig, api, cyborg, take_over):
    arq = cyborg.arq(cyborg.handle(cyborg.fpga(PAC, PAC), "PCI", PAC))
    take_over()

    start(rig)

    found = shown(api, arq)
    assert (found["state"], found["attach_handle_info"]) == ("Bound", pci(PAC_VF))
    assert rig.hardware["one"].loads() == 0


def test_a_unit_that_cannot_be_found_does_not_harm_its_neighbour(rig, api, cyborg, take_over):
    fake = cyborg.fake()
    odd, sound = (cyborg.handle(fake, "TEST_PCI", f"0000:0c:{at}") for at in ("9.9", "0.1"))
    lost, kept = cyborg.arq(odd), cyborg.arq(sound)
    take_over()

    start(rig)

    assert "cannot be taken over" in shown(api, lost)["fault"]
    assert_bound(api, kept, sound)


@pytest.mark.parametrize("name", ["one.example.org", "ONE"])
def test_the_agent_may_have_another_form_of_the_name(rig, api, cyborg, hardware, take_over, name):
    gpu = cyborg.gpu(GPU, host=name)
    handle = live_mdev(cyborg, hardware, gpu)
    arq = cyborg.arq(handle)
    take_over()

    start(rig)

    assert [host["name"] for host in api.all("hosts")] == ["one"]
    assert api.deployable(f"one_{GPU}")["rp_uuid"] == gpu.rp_uuid
    assert_bound(api, arq, handle)
    delete(rig, arq)
    assert hardware.mdevs() == {}


def test_an_earlier_agents_other_provider_is_reported(rig, api, cyborg, hardware, take_over):
    arq = cyborg.arq(live_region(cyborg, hardware))
    start(rig)

    assert "before any agent starts" in take_over(status=3).problems[0]

    assert shown(api, arq)["state"] == "BindFailed"
    assert api.free(PAC) == {"region": 0}


def test_a_function_that_accel_gave_away_first_is_reported(rig, api, cyborg, take_over):
    start(rig)
    ours = rig.bind(FAKE)
    handle = cyborg.handle(cyborg.fake(), "TEST_PCI", "0000:0c:0.1")
    arq = cyborg.arq(handle)

    (problem,) = take_over(status=3).problems
    rig.advance(3)

    assert f"{handle.uuid} has two owners" in problem
    assert shown(api, arq)["state"] == "BindFailed"
    assert rig.van(ours)["state"] == "Ready"
    rig.release(ours)
    rig.advance(70, step=10)
    assert api.get(f"/v2/vans/{handle.uuid}")["position"] == "0.1"


def test_a_second_import_changes_nothing(rig, api, cyborg, hardware, take_over):
    gpu, spare = cyborg.gpu(GPU, status="maintaining"), cyborg.profile(FAKE)
    rack = cyborg.attribute(gpu, "rack", "b7")
    arq = cyborg.arq(live_mdev(cyborg, hardware, gpu))
    take_over()
    before = rig.dump()
    assert "accelerator requests: 0 imported, 1 imported earlier" in take_over().text
    assert rig.dump() == before

    start(rig)
    delete(rig, arq)
    api.expect(204, "DELETE", f"/v2/device_profiles/{spare.uuid}")
    api.expect(204, "DELETE", f"/v2/attributes/{rack.uuid}")
    api.expect(204, "POST", f"/v2/devices/{gpu.device.uuid}/enable")
    before = rig.dump()
    take_over()

    assert rig.dump() == before


def test_a_dry_run_reports_the_same_and_writes_nothing(rig, cyborg, hardware, take_over):
    cyborg.arq(live_mdev(cyborg, hardware))
    live_region(cyborg, hardware)
    before = rig.dump()

    rehearsed = take_over("--dry-run", status=3).text

    assert rig.dump() == before
    assert rehearsed.replace("would be ", "") == take_over(status=3).text


def test_a_dry_run_makes_no_tables(request, cyborg, command, tmp_path):
    cyborg.arq(cyborg.mdev(cyborg.gpu(GPU), SMALL))
    server, file = request.config.getoption("database"), tmp_path / "new.db"

    def rehearse(url):
        outcome = command(url, cyborg.url, "--dry-run")
        assert (outcome.status, "devices: 1 would be imported" in outcome.text) == (0, True)

    if server == "sqlite":
        rehearse(f"sqlite:///{file}")
        assert not file.exists()
    else:
        with scratch_database(server) as url:
            rehearse(url)
            with closing(sa.create_engine(url, poolclass=sa.NullPool).connect()) as connection:
                assert sa.inspect(connection).get_table_names() == []


def two_owners(cyborg, handle):
    return [cyborg.arq(handle), cyborg.arq(handle)], "has 2 owners"


def leaked(cyborg, handle):
    return [], "no request owns it"


def stuck(cyborg, handle):
    return [cyborg.arq(handle, state="BindStarted")], "Cyborg left it BindStarted"


def elsewhere(cyborg, handle):
    return [cyborg.arq(handle, hostname="two")], "is not on the host"


def nameless(cyborg, handle):
    cyborg.arq(handle, instance_uuid="my-server")
    return [], "names no instance"


def unreadable(cyborg, handle):
    cyborg.arq(handle, cyborg.add("device_profiles", name="broken", profile_json="{"))
    return [], "broken is unreadable"


@pytest.mark.parametrize("spoil", [two_owners, leaked, stuck, elsewhere, nameless, unreadable])
def test_a_doubtful_handle_is_reported_and_reserved(rig, api, cyborg, hardware, take_over, spoil):
    gpu = cyborg.gpu(GPU)
    handle, sound = (live_mdev(cyborg, hardware, gpu) for _ in range(2))
    failed, words = spoil(cyborg, handle)
    good = cyborg.arq(sound)

    problems = take_over(status=3).problems
    start(rig)

    assert words in problems[0]
    assert f"accel release --van {handle.uuid}" in problems[-1]
    assert_bound(api, good, sound)
    assert len(api.all("accelerator_requests")) == len(failed) + 1
    for arq in failed:
        found = shown(api, arq)
        assert (found["state"], found["attach_handle_uuid"]) == ("BindFailed", None)
        assert words in found["fault"]
        delete(rig, arq)
    van = api.get(f"/v2/vans/{handle.uuid}")
    assert (van["state"], van["instance_uuid"]) == ("Ready", None)
    assert "in Cyborg's database" in van["fault"]
    assert (api.free(GPU), len(hardware.mdevs())) == ({SMALL: 2}, 2)

    api.expect(204, "DELETE", f"/v2/vans/{handle.uuid}")
    rig.settle()
    assert (api.free(GPU), hardware.mdevs()) == ({SMALL: 3}, {sound.uuid: SMALL})


def test_two_handles_for_one_function_are_reported(rig, api, cyborg, hardware, take_over):
    first = live_region(cyborg, hardware)
    second = cyborg.handle(first.deployable, "PCI", PAC_VF)
    arqs = [cyborg.arq(first), cyborg.arq(second)]

    assert "has 2 owners" in take_over(status=3).problems[0]
    start(rig)

    assert [shown(api, arq)["state"] for arq in arqs] == ["BindFailed"] * 2
    api.expect(204, "DELETE", f"/v2/vans/{second.uuid}")
    rig.settle()
    assert (hardware.driver_of(PAC_VF), api.free(PAC)) == ("vfio-pci", {"region": 0})
    api.expect(204, "DELETE", f"/v2/vans/{first.uuid}")
    rig.advance(130, step=10)
    assert (api.all("vans"), api.free(PAC)) == ([], {"region": 1})


def test_a_profile_that_accel_refuses_keeps_its_servers(rig, api, cyborg, hardware, take_over):
    profile = cyborg.profile({"resources:VGPU": "1", "accel:colour": "red"}, name="odd")
    handle = live_mdev(cyborg, hardware)
    arq = cyborg.arq(handle, profile)

    (problem,) = take_over(status=3).problems
    start(rig)

    assert "odd serves no new requests" in problem
    assert_bound(api, arq, handle)
    assert "accel:colour" in api.expect(400, "POST", ARQS, {"device_profile_name": "odd"}).fault
    delete(rig, arq)
    assert hardware.mdevs() == {}


def test_a_request_waits_with_its_unit_for_its_profiles_name(rig, api, cyborg, hardware, take_over):
    name, handle = api.profile(FAKE), live_region(cyborg, hardware)
    arq = cyborg.arq(handle, cyborg.profile(REGION, name=name))

    outcome = take_over(status=3)
    start(rig)

    assert "device profiles: 0 imported" in outcome.text
    assert "Its unit stays reserved" in outcome.problems[-1]
    assert [van["uuid"] for van in api.all("vans")] == [handle.uuid]

    api.expect(204, "DELETE", f"/v2/device_profiles?value={name}")
    take_over()

    assert_bound(api, arq, handle)
    delete(rig, arq)
    assert api.all("vans") == []


def test_what_does_not_fit_is_named(rig, api, cyborg, take_over):
    fake = cyborg.fake()
    cyborg.profile(FAKE, description="d" * 300)
    long, mode = cyborg.attribute(fake, "k", "v" * 300), cyborg.attribute(fake, "mode", "fast")

    text = take_over(status=3).text
    start(rig)

    assert all(word in text for word in (long.uuid, mode.uuid, "cut to 255"))
    assert api.all("device_profiles")[0]["description"] == "d" * 255
    assert api.free("FakeDevice") == {"fake": 16}


@pytest.mark.parametrize(
    "source",
    [
        "hunter2",
        "mysql+pymysql://cyborg:hunter2/cyborg",
        "mysql+pymysql://cyborg:hunter2@127.0.0.1:{port}/cyborg",
        "mysql+pymysql://cyborg:x@hunter2@127.0.0.1:{port}/cyborg",
        "mysql+pymysql://cyborg:hunter2@127.0.0.1:{port}/cyborg?colour=red",
        "postgresql+psycopg://cyborg:hunter2@127.0.0.1:{port}/cyborg",
        "nosuch://cyborg:hunter2@127.0.0.1:{port}/cyborg",
        "sqlite:///{directory}/absent.db",
        "sqlite:///{directory}/empty.db",
        "sqlite:///{directory}/manage.conf",
    ],
)
def test_a_bad_source_is_one_line_without_the_password(command, tmp_path, source):
    (tmp_path / "empty.db").touch()
    url = source.format(port=free_port(), directory=tmp_path)

    outcome = command(f"sqlite:///{tmp_path}/accel.db", url)

    (line,) = outcome.status.splitlines()
    assert line.startswith("accel-manage: --from: ")
    assert "hunter2" not in line + outcome.text
    assert {path.name for path in tmp_path.iterdir()} == {"empty.db", "manage.conf"}


def test_the_command_makes_its_tables_and_exits_with_3(cyborg, tmp_path):
    cyborg.mdev(cyborg.gpu(GPU), SMALL)
    config = tmp_path / "accel.conf"
    config.write_text(f"[database]\nconnection = sqlite:///{tmp_path}/accel.db\n")

    done = run("accel-manage", "--config-file", config, "import-cyborg", "--from", cyborg.url)

    assert (done.returncode, done.stderr) == (3, "")
    assert "handles without an owner: 1 imported" in done.stdout
