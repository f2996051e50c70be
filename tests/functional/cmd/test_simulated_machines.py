"""Simulated machines: those with a name, machine files, and the state directory that holds one."""

import json
import re
import signal
from contextlib import contextmanager

import pytest
from oslo_config import cfg

from accel import codec
from accel.client import Client
from accel.cmd import all_in_one
from accel.errors import BadConfiguration
from accel.sim import named_machines
from tests.functional.agent.test_captures import discover
from tests.support.api import eventually, new_uuid
from tests.support.commands import invoke
from tests.support.processes import ROOT, Serve, run

PAGE = (ROOT / "docs/reference/simulation.md").read_text()
EXAMPLE = re.search(r"```json\n(.*?)```", PAGE, re.S)[1]
CARD = {"address": "0000:61:00.0"}


def found(machine, *options):
    shown = json.loads(discover("--machine", machine, "--format=json", *options).stdout)
    assert shown["skipped"] == []
    return {device["address"]: device for device in shown["devices"]}


def offers(device):
    return {offer["name"]: offer for offer in device["deployables"][0]["offers"]}


def written(tmp_path, content):
    path = tmp_path / "mine.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


@contextmanager
def serving(state, machine=None, hosts=None):
    conf = cfg.ConfigOpts()
    all_in_one.configure(conf, state, port=0, simulate=True, machine=machine and str(machine))
    with all_in_one.serve(conf, hosts) as service, Client(service.url, service.token) as client:
        yield service, client


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_each_h100_shares_a_switch_with_one_nic():
    devices = found("hgx-h100").values()
    gpus = [each for each in devices if each["product_name"] == "NVIDIA H100 80GB HBM3"]
    nics = [each for each in devices if "ConnectX-7" in each["product_name"]]

    assert [gpu["numa_node"] for gpu in gpus] == [0, 0, 0, 0, 1, 1, 1, 1]
    assert (len(nics), len(devices)) == (8, 16)
    for gpu, nic in zip(gpus, nics, strict=True):
        assert {"whole", "container", "mig-3g.40gb"} <= set(offers(gpu))
        assert [each["resource_class"] for each in offers(nic).values()] == ["CUSTOM_PCI"]
        assert [each for each in nics if each["pci_path"][:3] == gpu["pci_path"][:3]] == [nic]
        assert nic["numa_node"] == gpu["numa_node"]
    machine = named_machines.hgx_h100()
    assert all(card.persistent for card in machine.nvidia)
    assert sum(card.kind == "068000" for card in machine.plain) == 4


def test_the_table_names_cards_and_says_what_is_not_offered(tmp_path):
    table = discover("--machine", written(tmp_path, EXAMPLE)).stdout

    assert re.search(r"^0000:17:00.0 +NVIDIA A100-SXM4-40GB +40 GiB +0 +nvidia", table, re.M)
    assert re.search(r"^0000:17:00.0 +\S*3g.20gb .* 19968 MiB +CUSTOM_MIG +2 of 2", table, re.M)
    assert re.search(r"^0000:18:00.0 +ConnectX-7 ", table, re.M)
    assert re.search(r"^0000:5e:00.0 .* nvme_driver", table, re.M)
    assert re.search(
        r"^0000:b1:00.0 is not offered whole: .*'dcgm-exporter' \(pid 812\)", table, re.M
    )


def test_a_faulty_card_takes_no_binds_until_it_is_mended(tmp_path):
    path = written(tmp_path, {"nvidia": [{**CARD, "model": "t4", "xids": [79]}]})
    table = discover("--machine", path).stdout
    assert re.search(r"^0000:61:00.0 takes no binds: .*Xid 79", table, re.M)
    assert "1 of 1" not in table
    with serving(state := tmp_path / "state", path) as (_, client):
        (host,) = client.hosts()

    invoke(["simulate", "mend", host.name, "61:00.0", "--state-dir", state], env={})

    table = discover("--machine", state / "agents" / host.name / "machine.json").stdout
    assert "takes no binds" not in table
    assert "1 of 1" in table


@pytest.mark.parametrize(
    ("machine", "cards", "offer"),
    [
        ("l40s", 4, "L40S-12Q"),
        ("alveo", 2, "vadd"),
        ("default", 3, "gzip"),
        ("hgx-h100", 16, "DEVICE_NODE"),
        ("hgx-h100-shared", 16, "PCI"),
    ],
)
def test_the_manuals_profiles_work_on_their_machine(machine, cards, offer, tmp_path):
    row = re.search(rf"^\| `{machine}` .*", PAGE, re.M)[0]
    commands = []
    for n, flags in enumerate(re.findall("`(--.*?)`", row)):
        commands += [f"profile create p{n} {flags}", f"bind p{n} --instance {new_uuid()}"]
    with serving(tmp_path, machine) as (service, client):
        env = {"ACCEL_URL": service.url, "ACCEL_TOKEN": service.token}
        shown = "".join(invoke(line.split(), env=env) for line in commands)

        assert len(client.devices()) == cards
        assert {van.state for van in client.vans()} == {"Ready"}
    assert re.search(rf"Ready .*{offer}", shown)


def test_options_in_a_file_win_over_the_machines_also_after_a_reload(tmp_path):
    first_nic = '[pci]\ndevice_spec = {"address": "52:00.0"}\n'
    machine = "[agent]\nsimulated_machine = hgx-h100\n"
    serve = Serve(tmp_path, config=machine + first_nic)

    def nics():
        return sum(each["vendor"] == "15b3" for each in serve.api.all("devices"))

    try:
        serve.wait_for("with simulated cards (hgx-h100)")
        assert (len(serve.api.all("devices")), nics()) == (9, 1)
        (tmp_path / "accel.conf").write_text(machine)
        serve.child.send_signal(signal.SIGHUP)
        eventually(lambda: nics() == 8)
    finally:
        serve.kill()


def test_drivers_in_a_file_win_over_the_machines(tmp_path):
    (config := tmp_path / "agent.conf").write_text("[agent]\nenabled_drivers = pci_driver\n")
    assert {each["vendor"] for each in found("HGX-H100", "--config-file", config).values()} == {
        "15b3"
    }


def test_a_state_directory_keeps_its_machine(tmp_path):
    with serving(tmp_path, "alveo") as (_, client):
        client.create_profile("vadd", [{"resources:FPGA": "1", "accel:function_name": "vadd"}])
        client.bind(new_uuid(), "vadd")
    before = contents(tmp_path)

    for other in ("default", "l40s"):
        with (
            pytest.raises(
                BadConfiguration, match=f"holds the simulated machine alveo, not {other}"
            ),
            serving(tmp_path, other),
        ):
            pass

    assert contents(tmp_path) == before
    for same in ("alveo", None):
        with serving(tmp_path, same) as (service, client):
            assert (service.machine, len(client.devices())) == ("alveo", 2)
            assert [van.state for van in client.vans()] == ["Ready"]


def test_a_directory_from_before_machines_had_names_holds_the_default_one(tmp_path):
    with serving(tmp_path):
        pass
    next(tmp_path.glob("agents/*/machine-origin.json")).unlink()

    with pytest.raises(BadConfiguration, match="default, not alveo"), serving(tmp_path, "alveo"):
        pass
    with serving(tmp_path, "default") as (_, client):
        assert len(client.devices()) == 3


def test_a_machine_file_may_move_but_not_change(tmp_path):
    state, path = tmp_path / "state", written(tmp_path, {"gpus": [CARD]})
    with serving(state, path):
        pass
    (moved := tmp_path / "moved.json").write_text(json.dumps({"gpus": [CARD]}, indent=4))
    with serving(state, moved) as (_, client):
        assert len(client.devices()) == 1

    written(tmp_path, {"fpgas": [CARD]})
    with pytest.raises(BadConfiguration, match="before it changed"), serving(state, path):
        pass


@pytest.mark.parametrize("name", named_machines.NAMED)
def test_an_agents_own_state_is_a_machine_file(name, tmp_path):
    assert found(written(tmp_path, codec.dump(named_machines.NAMED[name]()))) == found(name)


def test_a_file_is_read_as_people_save_and_type_it(tmp_path):
    path = written(tmp_path, EXAMPLE)
    expected = discover("--machine", path).stdout
    typed = EXAMPLE.replace("0000:b1", "00000000:B1").replace("0000:14:01", "14:01")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(typed.replace("15b3", "0x15B3").replace("\n", "\r\n").encode(encoding))
        assert discover("--machine", path).stdout == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        (EXAMPLE[:200], "it is cut short"),
        ('{"gpus": [],}', "it is not JSON"),
        ('{"gpus": [], "gpus": []}', "the key 'gpus' is given twice"),
        ("{}" + " " * (1 << 20), "it is larger than 1 MiB"),
        ('{"a":' * 50 + "1" + "}" * 50, "it is nested too deeply"),
        ([CARD], "it must be a JSON object"),
        ({"nvida": [CARD]}, "nvida: there is no such key"),
        ({"nvidia": [{**CARD, "modle": "h100"}]}, "nvidia[0].modle: there is no such key"),
        ({"nvidia": [{**CARD, "model": "h1000"}]}, "h1000"),
        ({"nvidia": [{**CARD, "model": ["h100"]}]}, "model"),
        ({"nvidia": [{"model": "h100"}]}, "nvidia[0].address: Field required"),
        ({"nvidia": [{**CARD, "mig": "maybe"}]}, "nvidia[0].mig: Input should be a valid boolean"),
        ({"gpus": [{**CARD, "numa_node": True}]}, "numa_node: Input should be a valid integer"),
        ({"nvidia": [{**CARD, "model": "h100", "interface": "vfio"}]}, "h100 has no vGPU types"),
        ({"nvidia": [{**CARD, "model": "t4", "mig": True}]}, "it has no MIG profiles"),
        ({"nvidia": [{**CARD, "mig": True}]}, "it has no MIG profiles"),
        ({"nvidia": [{**CARD, "nvlinks": {"62:00.0": 1}}]}, "'0000:62:00.0', which is no other"),
        ({"nvidia": [{**CARD, "nvswitch_links": 10**9}]}, "0 to 36 links"),
        ({"nvidia": [{**CARD, "module_id": 0}]}, "module_id must be 1 or more"),
        (
            {
                "nvidia": [
                    {**CARD, "nvlinks": {"62:00.0": 1}},
                    {"address": "62:00.0", "nvlinks": {"61:00.0": 2}},
                ]
            },
            "disagree on the number of nvlinks",
        ),
        ({"gpus": CARD}, "gpus: Input should be a valid array"),
        ({"gpus": [{"address": "../61"}]}, "'../61' is not a PCI address"),
        ({"gpus": [CARD], "plain": [{"address": "61:0.0"}]}, "2 functions have the address"),
        ({"alveos": [CARD], "plain": [{"address": "61:00.1"}]}, "the address 0000:61:00.1"),
        ({"gpus": [{**CARD, "numa_node": 2}]}, "numa_node is 2, but system.numa_nodes is 2"),
        ({"gpus": [{**CARD, "pci_path": ["0000:60:01.0"]}]}, "pci_path must be a root complex"),
        ({"plain": [{**CARD, "kind": "0207"}]}, "kind must be 6 hexadecimal digits"),
        ({"plain": [{**CARD, "total_vfs": 10**9}]}, "it may have 0 to 248 VFs"),
        ({"system": {"cores_per_node": 10**9}}, "it must have 1 to 4096 CPUs"),
        ({"gpus": [{"address": f"{n:02x}:00.0"} for n in range(65)]}, "the limit is 64"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(content, cause, tmp_path):
    path = written(tmp_path, content)
    error = discover("--machine", path, status=1).stderr
    assert error.startswith(f"Error: The machine file {path} is refused: ")
    assert cause in error


def test_any_model_may_be_given_vgpu_types(tmp_path):
    kind = [900, "NVIDIA H100-20C", 20480, 4, 1]
    card = {**CARD, "model": "h100", "interface": "vfio", "types": [kind]}
    assert "H100-20C" in discover("--machine", written(tmp_path, {"nvidia": [card]})).stdout


def test_a_refused_machine_leaves_no_state(tmp_path):
    state = tmp_path / "state"
    done = run("accel", "serve", "--simulate", "--machine=hgx", "--state-dir", state, "--port", 0)
    assert done.returncode == 1
    assert "no simulated machine 'hgx'; is hgx-h100 meant?" in done.stderr

    config, path = tmp_path / "agent.conf", written(tmp_path, {"nvida": []})
    config.write_text(f"[agent]\nsimulated_machine = {path}\n")
    done = run("accel", "serve", "--config-file", config, "--state-dir", state, "--port", 0)
    assert f"simulated_machine ({config}:2): The machine file {path} is refused" in done.stderr
    assert not state.exists()


def test_several_hosts_have_their_own_cards_and_go_on_as_they_were_left(tmp_path):
    machine, state = written(tmp_path, {"nvidia": [{**CARD, "model": "t4"}]}), tmp_path / "st$ate"

    def bind(client):
        return client.bind(new_uuid(), "whole").hostname

    with serving(state, machine, hosts=2) as (_, client):
        client.create_profile("whole", [{"resources:PGPU": "1"}])
        assert {bind(client), bind(client)} == {"sim-1", "sim-2"}
    with serving(state) as (service, client):
        assert service.hosts == ["sim-1", "sim-2"]
        assert [van.state for van in client.vans()] == ["Ready", "Ready"]
    with serving(state, hosts=3) as (_, client):
        assert bind(client) == "sim-3"
    with pytest.raises(BadConfiguration, match="not l40s"), serving(state, "l40s", hosts=4):
        pass
    assert not (state / "agents/sim-4").exists()


def test_a_single_host_is_not_replaced_by_several(tmp_path):
    with serving(tmp_path):
        pass
    with pytest.raises(BadConfiguration, match="holds the single host"), serving(tmp_path, hosts=2):
        pass
    assert len(list((tmp_path / "agents").iterdir())) == 1
