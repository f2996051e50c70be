"""`accel discover --capture` and `--replay`."""

import errno
import json
import os
import re

import pytest
from click.testing import CliRunner
from oslo_config import cfg

from accel.agent import discovery, driver_loader
from accel.agent.capture import file, ports, recording, redaction, replaying
from accel.cli.main import main
from accel.conf import loading
from accel.drivers import InUse, Output, linux
from accel.drivers.contract.host import Holder
from accel.drivers.generic.mdev import MdevDriver
from accel.sim import named_machines
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.host import SimulatedHost
from accel.sim.machine import Machine
from tests.functional.cli.test_discover import write_sysfs
from tests.support import libnvml
from tests.support.hardware import GPU, cards

HOST = "gpu17.example.org"
MDEVS = ["c3f1a9d2-5b7e-4c08-9a61-0d2e8f4b7a35", "1e7d40b6-92ac-4f53-b8d1-6a5c3e9f0274"]
H100, DRIVE = "0000:61:00.0", "0000:62:00.0"
BUSY = {
    "gpus": [{"address": GPU, "mdevs": dict.fromkeys(MDEVS, "simgpu-small")}],
    "nvidia": [
        {"model": "h100", "address": H100},
        {"model": "l40s", "address": "0000:63:00.0", "interface": "vfio"},
    ],
    "drives": [{"address": DRIVE, "serial": "S6CKNT0W412345"}],
    "plain": [{"address": "0000:64:00.0", "name": "Example NIC", "kind": "020000"}],
    "processes": [{"pid": 812, "command": "dcgm-exporter", "opened": ["/dev/nvidia0"]}],
    "faults": {"nvml/0000:63:00.0/status": "fail"},
}


def discover(*options, status=0):
    done = CliRunner().invoke(main, ["discover", *map(str, options)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "agent.conf"
    path.write_text(f"[DEFAULT]\nhost = {HOST}\n")
    return path


@pytest.fixture
def busy(tmp_path):
    path = tmp_path / "busy.json"
    path.write_text(json.dumps(BUSY))
    return path


@pytest.fixture
def capture(tmp_path):
    path = tmp_path / "capture.json"
    discover("--machine=default", "--capture", path)
    return path


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def with_gpu_uuids_of(replayed, live):
    """The live output with each GPU's UUID replaced by the stand-in that it has in the replay."""
    real, stand_ins = (re.findall(r"GPU-[0-9a-f-]{36}", text) for text in (live, replayed))
    assert len(set(stand_ins) - set(real)) == len(set(real))
    for each, stand_in in zip(real, stand_ins, strict=True):
        live = live.replace(each, stand_in)
    return live


@pytest.mark.parametrize("machine", named_machines.NAMED)
def test_a_replay_gives_what_discovery_gave(machine, config, tmp_path):
    path, options = tmp_path / "capture.json", ["--machine", machine, "--config-file", config]
    plain = discover(*options, "--format=json").stdout

    assert discover(*options, "--capture", path, "--format=json").stdout == plain
    replayed = discover("--replay", path, "--format=json")

    assert json.loads(plain)["devices"]
    expected = with_gpu_uuids_of(replayed.stdout, plain)
    assert replayed.stdout == expected.replace(HOST, "captured-host")
    assert replayed.stderr == ""


def test_holders_errors_and_tools_are_replayed_without_what_identifies_the_host(
    busy, config, tmp_path
):
    path = tmp_path / "capture.json"
    live = discover("--machine", busy, "--config-file", config, "--capture", path, "--format=json")
    expected = live.stdout
    for shown in ("'dcgm-exporter' (pid 812)", "Input/output error", "Example NIC", *MDEVS):
        assert shown in expected

    replayed = discover("--replay", path, "--format=json")

    text = path.read_text()
    assert '"run"' in text
    for private in ("gpu17", "S6CKNT0W412345", *MDEVS):
        assert private not in text
    names = [
        each["name"]
        for device in json.loads(replayed.stdout)["devices"]
        for each in device["deployables"][0]["foreign"]
        if device["address"] == GPU
    ]
    expected = with_gpu_uuids_of(replayed.stdout, expected)
    stand_ins = {HOST: "captured-host", "S6CKNT0W412345": "SERIAL0001"}
    for real, stand_in in (stand_ins | dict(zip(sorted(MDEVS), names, strict=True))).items():
        expected = expected.replace(real, stand_in)
    assert (replayed.stdout, replayed.stderr) == (expected, "")


def test_a_copy_of_sysfs_is_replayed_with_its_options_and_nothing_local(
    tmp_path, config, monkeypatch
):
    path, sysfs = tmp_path / "capture.json", write_sysfs(tmp_path, cards())
    config.write_text(
        "[DEFAULT]\nhost = one\ntransport_url = rabbit://accel:hunter2@controller/\n"
        "[database]\nconnection = mysql://accel:hunter2@controller/accel\n"
        "[mdev]\ntypes = simgpu-large, $$odd\n"
        "[gpu_devices]\nenabled_vgpu_types = A2-4Q\n[vgpu_A2-4Q]\ndevice_addresses = 3B:0.0\n"
    )
    live = discover("--sysfs-root", sysfs, "--config-file", config, "--capture", path).stdout
    monkeypatch.setenv("OS_MDEV__TYPES", "simgpu-small")
    monkeypatch.delattr(linux, "LinuxHost")

    assert discover("--replay", path).stdout == live

    assert "simgpu-large" in live
    assert "simgpu-small" not in live
    assert "hunter2" not in path.read_text()
    assert json.loads(path.read_text())["options"] == {
        "gpu_devices": {"enabled_vgpu_types": ["A2-4Q"]},
        "mdev": {"types": ["simgpu-large", "$odd"]},
        "vgpu_A2-4Q": {"device_addresses": ["0000:3b:00.0"]},
    }


def test_a_drivers_secret_options_are_left_out(config, tmp_path, monkeypatch):
    more = [cfg.StrOpt("licence", secret=True), cfg.StrOpt("bmc_password"), cfg.StrOpt("tier")]
    monkeypatch.setattr(MdevDriver, "options", {**MdevDriver.options, "vendor": more})
    config.write_text("[vendor]\nlicence = hunter2\nbmc_password = hunter2\ntier = gold\n")
    path = tmp_path / "capture.json"

    discover("--machine=default", "--config-file", config, "--capture", path)

    assert json.loads(path.read_text())["options"] == {"vendor": {"tier": "gold"}}


def redacted(*calls, host="gpu17"):
    return redaction.redact(file.Capture([], list(calls)), [host]).calls


def reading(path, text):
    return file.RecordedCall("read", [path], text)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("address", "b8:3f:d2:4a:1c:90", "00:00:00:00:00:01"),
        ("address", "00:00:00:00:00:00", "00:00:00:00:00:00"),
        ("address", ":".join(["fe"] * 20), "00:" * 19 + "01"),
        ("node_guid", "b83f:d203:004a:1c90", "0000:0000:0000:0001"),
        ("serial", "7", "SERIAL0001"),
        ("serial_num", "21320733400F", "SERIAL0001"),
        ("wwid", "eui.0025388b91b1e7a2", "SERIAL0001"),
        ("xclbinuuid", "00000000-0000-0000-0000-000000000000", None),
        ("interface_id", "9346116da52d5ca8b06aa9a389ef7c8d", None),
        ("uevent", "PCI_SLOT_NAME=0000:3b:00.0", None),
        (
            "information",
            f"GPU UUID: \t GPU-{MDEVS[0]}\nSerial Number : 1650723017032\nDevice Minor: 3",
            "GPU UUID: \t GPU-00000000-0000-0000-0000-000000000001\n"
            "Serial Number : SERIAL0001\nDevice Minor: 3",
        ),
    ],
)
def test_identifiers_are_replaced_in_their_own_shape(name, text, expected):
    (call,) = redacted(reading(f"/sys/x/{name}", text))
    assert call.result == (expected or text)


def test_a_value_has_one_stand_in_wherever_it_appears():
    identity = json.dumps({"sn": "S6CKNT0W412345   ", "subnqn": "nqn:S6CKNT0W412345", "oacs": 10})
    serial, tool, names, address, flags = redacted(
        reading("/sys/x/serial", "S6CKNT0W412345"),
        file.RecordedCall(
            "run", ["nvme", []], ports.to_data(Output(0, identity, "S6CKNT0W412345 is slow"))
        ),
        file.RecordedCall("names", ["/sys/class/net"], ["enxb83fd24a1c90"]),
        reading("/sys/class/net/enxb83fd24a1c90/address", "B8:3F:D2:4A:1C:90"),
        reading("/sys/class/net/enxb83fd24a1c90/flags", "0x1003"),
    )
    assert serial.result == json.loads(tool.result["stdout"])["sn"].strip() == "SERIAL0001"
    assert json.loads(tool.result["stdout"])["oacs"] == 10
    assert tool.result["stderr"] == "SERIAL0001 is slow"
    assert "S6CK" not in tool.result["stdout"]
    assert (names.result, address.result) == (["enx000000000001"], "00:00:00:00:00:01")
    assert flags.arguments == ["/sys/class/net/enx000000000001/flags"]


def test_a_host_that_is_named_like_its_hardware_leaves_the_hardware_as_it_is():
    error = file.RecordedError(["OSError"], "sudo: unable to resolve host nvidia")
    link, failed = redacted(
        file.RecordedCall("link", ["/sys/bus/pci/drivers/nvidia/module"], "nvidia"),
        file.RecordedCall("kubelet_cpus", ["/srv/nvidia/kubelet"], error=error),
        host="nvidia.example.org",
    )
    assert (link.arguments, link.result) == (["/sys/bus/pci/drivers/nvidia/module"], "nvidia")
    assert failed.arguments == ["/srv/captured-host/kubelet"]
    assert failed.error.message == "sudo: unable to resolve host captured-host"


def new_conf():
    conf = loading.new()
    loading.parse(conf, [], search=False)
    return conf


@pytest.mark.parametrize(
    "error",
    [
        PermissionError(errno.EACCES, "Permission denied", "/proc/812/fd"),
        FileNotFoundError(errno.ENOENT, "No such file or directory"),
        OSError("the helper has gone"),
        InUse("a guest has it"),
        KeyError("minor"),
    ],
)
def test_an_error_is_replayed_with_its_class_and_its_reason(error, tmp_path):
    class Failing(SimulatedHost):
        def holders(self, nodes):
            raise error

    recorder = recording.Recorder(Failing(tmp_path / "machine.json"), new_conf())
    with pytest.raises(type(error)):
        recorder.host.holders(["/dev/nvidia0"])
    file.write(tmp_path / "capture.json", recorder.capture({}))

    with pytest.raises(Exception, match=r".") as raised:
        replaying.Replay(file.read(tmp_path / "capture.json")).host.holders(("/dev/nvidia0",))

    assert discovery.describe_error(raised.value) == discovery.describe_error(error)
    assert type(raised.value).__name__ == type(error).__name__


def test_what_nvmls_own_module_answers_is_replayed(tmp_path, monkeypatch):
    card = NvidiaGpu(address=H100, model="h100", mig=True)
    real = libnvml.install(monkeypatch, tmp_path, Machine(nvidia=[card])).host
    real.nvml(H100).create(9, 4)
    conf, path = new_conf(), tmp_path / "capture.json"
    recorder = recording.Recorder(real, conf)
    drivers = driver_loader.load(["nvidia_gpu_driver"], recorder.host, conf)
    discovery.discover_devices(drivers)
    file.write(path, redaction.redact(recorder.capture(drivers), []))

    done = discover("--replay", path)

    assert re.search(r"NVIDIA H100 80GB HBM3 +81559 MiB", done.stdout)
    assert re.search(r"mig-3g.40gb .* 1 of 2", done.stdout)
    assert done.stderr == ""
    for private in (real.nvml(H100).status().uuid, real.nvml(H100).layout().instances[0].uuid):
        assert private[4:] not in path.read_text()


def test_only_methods_that_change_nothing_are_recorded():
    """A new method that returns a value belongs either here, or in `ports.CHANGING`."""
    assert {name for name, method in ports.list_methods().items() if not method.changes} == {
        *("boot_id", "can_probe", "character_device", "exists", "has_tool", "holders", "is_open"),
        *("kubelet_cpus", "link", "names", "pci_name", "read", "resolve", "run", "vfio_aliases"),
        *("nvml", "nvml.is_installed", "nvml.kernel_log", "nvml.layout", "nvml.status"),
        *("nvml.nvlinks", "pinned_processes"),
    }


def test_neither_a_capture_nor_a_replay_can_change_anything(tmp_path):
    state, machine = tmp_path / "machine.json", named_machines.hgx_h100()
    address = machine.nvidia[0].address
    recorder = recording.Recorder(SimulatedHost(state, machine), new_conf())
    recorder.host.nvml(address)
    before = state.read_bytes()

    for host in (recorder.host, replaying.Replay(recorder.capture({})).host):
        for change, *arguments in (
            (host.write, f"/sys/bus/pci/devices/{address}/reset", "1"),
            (host.ioctl, "/dev/dfl-port.0", 1),
            (host.run, "modprobe", ["vfio-pci"]),
            (host.run, "nvidia-smi", ["-i", address, "-pm", "0"]),
            (host.run, "nvme", ["sanitize", "/dev/nvme0", "--sanact=2"]),
            (host.nvml(address).set_mig, True),
            (host.nvml(address).lock_for_unbind,),
        ):
            with pytest.raises(PermissionError, match="a capture does not allow"):
                change(*arguments)
    assert state.read_bytes() == before


def test_a_machine_that_changes_during_a_capture_is_seen_in_one_state(tmp_path):
    real, conf = SimulatedHost(tmp_path / "machine.json", cards()), new_conf()
    recorder = recording.Recorder(real, conf)
    drivers = driver_loader.load(["mdev_driver"], recorder.host, conf)
    first = discovery.discover_devices(drivers)
    with real.machine() as machine:
        machine.gpus[0].mdevs = {MDEVS[0]: "simgpu-small"}
    assert discovery.discover_devices(drivers) == first


def test_what_a_capture_lacks_is_taken_as_absent_and_named(capture):
    def forget(data):
        data["calls"] = [
            each
            for each in data["calls"]
            if each["method"] != "pci_name" and "numa_node" not in str(each["arguments"])
        ]

    edit(capture, forget)
    done = discover("--replay", capture, "--format=json")

    devices = json.loads(done.stdout)["devices"]
    assert [each["numa_node"] for each in devices] == [None, None, None]
    assert "has no answer to these calls" in done.stderr
    assert '0000:3b:00.0/numa_node")' in done.stderr
    assert 'pci_name("1234", "acce")' in done.stderr


def test_links_are_replayed_and_a_capture_from_before_them_has_none(tmp_path):
    machine, path = tmp_path / "machine.json", tmp_path / "capture.json"
    gpus = [{"address": H100, "nvlinks": {"63:00.0": 4}, "module_id": 2}, {"address": "63:00.0"}]
    machine.write_text(json.dumps({"nvidia": gpus}))
    discover("--machine", machine, "--capture", path)

    def replayed():
        device = json.loads(discover("--replay", path, "--format=json").stdout)["devices"][0]
        return device["links"], device["board_info"].get("module_id")

    def forget(data):
        data["calls"] = [each for each in data["calls"] if each["method"] != "nvml.nvlinks"]
        for each in data["calls"]:
            if each["method"] == "nvml.status":
                del each["result"]["module_id"]

    assert replayed() == ([{"kind": "nvlink", "peer": "0000:63:00.0", "count": 4}], "2")
    edit(path, forget)
    assert replayed() == ([], None)


def test_records_may_have_gained_or_lost_fields():
    holder = {"pid": 7, "command": "Xorg", "node": "/dev/nvidia0", "user": "gdm"}
    kind = {"id": 1, "name": "L40S-12Q", "framebuffer_mb": 12288, "limit": 4, "licence": "vWS"}
    calls = [
        file.RecordedCall("holders", [["/dev/nvidia0"]], [holder]),
        file.RecordedCall("nvml", [H100], True),
        file.RecordedCall("nvml.status", [H100], {"mig": True, "temperature": 40, "types": [kind]}),
    ]
    replay = replaying.Replay(file.Capture([], calls))

    assert replay.host.holders(["/dev/nvidia0"]) == [Holder(7, "Xorg", "/dev/nvidia0")]
    assert replay.host.nvml(H100).status().mig is True
    assert replay.missing == {}
    assert replay.host.nvml(H100).layout().instances == ()
    assert replay.host.nvml(GPU) is None
    assert list(replay.missing) == [f'nvml.layout("{H100}")', f'nvml("{GPU}")']


def test_new_keys_and_methods_and_other_ways_of_saving_make_no_difference(capture):
    expected = discover("--replay", capture).output
    call = {"method": "temperature", "arguments": [], "result": 40, "took": 1}
    edit(capture, lambda data: data.update(kernel="6.8", calls=[*data["calls"], call]))
    text = json.dumps(json.loads(capture.read_text()), indent="\t").replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        capture.write_bytes(text.encode(encoding))
        assert discover("--replay", capture).output == expected


def changed(**values):
    return lambda text: json.dumps({**json.loads(text), **values})


NAMES = {"method": "names", "arguments": ["/sys"], "result": []}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "it is empty"),
        (lambda text: text[: text.index("simgpu")], "it is cut short"),
        (lambda text: text[:-3], "it is cut short"),
        (lambda text: f"Dear all,\n{text}", "it is not JSON"),
        (lambda text: text + " " * (16 << 20), "it is larger than 16 MiB"),
        (lambda text: "[" * 100_000, "it is nested too deeply"),
        (lambda text: '{"devices": []}', "it was not made by `accel discover --capture`"),
        (changed(accel_capture=2), "its format is 2, and this accel reads format 1"),
        (changed(calls=[{"method": "read"}]), "calls[0].arguments: Field required"),
        (changed(calls=[{**NAMES, "result": 3}]), 'calls[0], the result of names("/sys")'),
        (changed(calls=[NAMES, NAMES]), 'calls[1] repeats names("/sys")'),
        (changed(drivers=["edu_driver"]), "there is no driver named 'edu_driver'"),
        (changed(options={"intel_fpga": {"preprogrammed": ["x"]}}), "'x' is not a PCI address"),
    ],
)
def test_a_bad_capture_is_refused_with_its_name_and_the_cause(capture, damage, cause):
    capture.write_text(damage(capture.read_text()))
    done = discover("--replay", capture, status=1)
    assert done.stderr.startswith(f"Error: The capture {capture} is refused: ")
    assert cause in done.stderr
    assert done.stdout == ""


def test_a_capture_sets_no_option_but_its_drivers(capture):
    options = {"DEFAULT": {"host": "other"}, "agent": {"operation_timeout": "never"}}
    edit(capture, lambda data: data.update(options=options))
    assert '"captured-host_0000:3b:00.0"' in discover("--replay", capture, "--format=json").stdout


def test_a_replay_may_be_narrowed_to_a_driver(capture):
    shown = discover("--replay", capture, "--driver=intel_fpga_driver", "--format=json").stdout
    assert [each["address"] for each in json.loads(shown)["devices"]] == ["0000:5e:00.0"]


def test_a_failed_capture_leaves_the_file_as_it_was(capture, monkeypatch, tmp_path_factory):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = capture.read_bytes()
    sysfs = write_sysfs(tmp_path_factory.mktemp("copy"), cards())
    discover("--sysfs-root", sysfs, "--driver=nonesuch", "--capture", capture, status=2)
    monkeypatch.setattr(os, "fsync", full)
    done = discover("--sysfs-root", sysfs, "--capture", capture, status=1)

    assert done.stderr == f"Error: {capture} was not written: No space left on device.\n"
    assert capture.read_bytes() == before
    assert os.listdir(capture.parent) == [capture.name]


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    done = discover("--machine=default", "--capture", pipe, status=1)
    assert "it is not a regular file" in done.stderr
    assert pipe.is_fifo()


def test_a_replay_takes_no_other_source(capture, config):
    for other in (["--machine=default"], ["--config-file", config], ["--capture", capture]):
        assert "--replay" in discover("--replay", capture, *other, status=2).stderr
    assert "No such file" in discover("--replay", capture.with_name("gone"), status=1).stderr
