"""The `accel` command and `accel.client`, against `accel serve --simulate`."""

import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from accel.cli.main import main
from accel.client import BindError, Client, Unreachable
from accel.sim import bitstreams
from tests.support.api import eventually, new_uuid, vgpu
from tests.support.hardware import SimulatedHardware
from tests.support.processes import Serve, free_port


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli")
    hardware = SimulatedHardware(directory / "state", "one")
    serve = Serve(directory, "--simulate", config="[DEFAULT]\nhost = one\n")
    serve.hardware = hardware
    yield serve
    serve.kill()


@pytest.fixture
def accel(serve):
    def run(line, status=0, env=serve.env):
        done = CliRunner().invoke(main, line.split(), env=env, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return json.loads(done.stdout) if "--format json" in line else done.output

    return run


@pytest.fixture
def client(serve):
    with Client(serve.api.target + "/v2/", serve.env["ACCEL_TOKEN"]) as client:
        yield client


def test_from_a_profile_to_libvirt_xml_and_back(accel):
    instance = new_uuid()
    accel("profile create both resources:VGPU=1 resources:FPGA=1,accel:function_name=gzip")
    assert "accel:function_name=gzip" in accel("profile list")

    binding = accel(f"bind both --instance {instance} --format json")

    mdev, pci = ElementTree.fromstring(f"<all>{accel(f'render --instance {instance}')}</all>")
    assert mdev.attrib == {"mode": "subsystem", "type": "mdev", "model": "vfio-pci"}
    assert mdev.find("source/address").attrib == {"uuid": binding["vans"][0]["uuid"]}
    address = {"domain": "0x0000", "bus": "0x05", "slot": "0x00", "function": "0x1"}
    assert (pci.get("managed"), pci.find("source/address").attrib) == ("no", address)
    listed = accel(f"van list --instance {instance} --format json")
    assert sorted(listed, key=lambda van: van["slot"]) == binding["vans"]
    assert "simulated-gzip" in accel(f"van show {binding['vans'][1]['uuid']}")
    assert "3 of 4" in accel("host show one")
    assert "is used by" in accel("profile delete both", 1)

    accel(f"release {binding['uuid']}")
    assert "has no accelerators" in accel(f"render --instance {instance}", 1)
    accel("profile delete both")


def test_a_bind_that_is_left_to_run_is_not_rendered_until_it_is_ready(accel, serve, client):
    instance, profile = new_uuid(), serve.api.profile(vgpu("simgpu-small"))
    with serve.hardware.fault("*/create", "hang"):
        started = accel(f"bind {profile} --instance {instance} --wait 0 --format json")
        assert "BindStarted" in accel(f"bind {profile} --instance {instance} --wait 1", 3)
        assert "is Preparing" in accel(f"render --instance {instance}", 1)

    assert client.binding(started["uuid"], wait=60).state == "Bound"
    accel(f"release --instance {instance}")
    eventually(lambda: not client.vans())


def test_refusals_and_failures_raise_with_their_reasons(client, serve):
    client.create_profile("too-many", [vgpu("simgpu-large", 3)])
    client.create_profile("doomed", [vgpu("simgpu-large")])

    with pytest.raises(BindError) as refused:
        client.bind(new_uuid(), "too-many")
    with serve.hardware.fault("*/create", "fail"), pytest.raises(BindError) as failed:
        client.bind(new_uuid(), "doomed")

    assert (refused.value.code, failed.value.code) == ("refused", "bind_failed")
    assert "room for 2 of the group's 3" in refused.value.reasons[0]
    assert "Input/output error" in failed.value.reasons[0]


def test_text_from_users_cannot_act_on_the_terminal(accel, client):
    client.create_profile("odd", [vgpu("x")], "\x1b[2J[bold]plain[/bold]")
    assert r"\x1b[2J[bold]plain[/bold]" in accel("profile show odd")


def test_a_local_service_is_found_by_itself(accel, serve, tmp_path):
    (tmp_path / "accel").symlink_to(serve.state)
    assert "alive" in accel("host list", env={"XDG_STATE_HOME": str(tmp_path)})


def test_mistakes_get_a_message_and_no_traceback(accel, serve):
    nowhere = f"http://127.0.0.1:{free_port()}"
    assert "No service found" in accel("van list", 5, {})
    assert f"No answer from {nowhere}" in accel("van list", 5, {"ACCEL_URL": nowhere})
    assert "http://" in accel("van list", 1, {"ACCEL_URL": "localhost:1"})
    assert "X-Auth-Token" in accel("van list", 8, {**serve.env, "ACCEL_TOKEN": "wrong"})
    assert "instance_uuid: 'x' is not a UUID" in accel("bind p --instance x", 1)
    assert "not KEY=VALUE" in accel("profile create p VGPU", 2)
    assert "there is cdi, libvirt, qemu" in accel(
        f"render --hypervisor xen --instance {new_uuid()}", 1
    )
    with pytest.raises(Unreachable):
        Client(nowhere).hosts()


def test_a_bitstream_that_is_added_is_listed(accel, serve, client, tmp_path):
    (tmp_path / "listed.gbs").write_bytes(bitstreams.build("listed"))
    (serve.state / "bitstreams/empty.gbs").touch()
    accel(f"bitstream add {tmp_path}/listed.gbs --directory {serve.state}/bitstreams")

    assert "empty: Bitstream 'empty' does not start as" in accel("bitstream list")
    found = {each.id: each.function_id for each in client.bitstreams()}
    assert found["listed"] == bitstreams.function_id("listed")


def test_explain_shows_where_a_profile_fits_or_why_it_does_not(accel, client):
    client.create_profile("explained", [vgpu("simgpu-small", 2)])
    client.create_profile("unmet", [vgpu("huge")])

    (best,) = accel("explain explained --format json")["candidates"]
    assert [unit["offer"] for unit in best["units"]] == ["simgpu-small"] * 2
    assert best["units"][0]["deployable_name"] in accel("explain explained --host one")
    assert "unmet fits nowhere now: 1 card lacks CUSTOM_MDEV_HUGE." in accel("explain unmet")
    assert client.explain("explained", numa_node=3).summary == (
        "no device on NUMA node 3 offers VGPU"
    )
    assert "not found" in accel("explain absent", status=7)
    for name in ("explained", "unmet"):
        client.delete_profile(name)
