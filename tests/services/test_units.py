"""etc/, read by systemd's and sudo's own tools, and each unit's command run on its example.

The tests play systemd's part, and so do not apply the sandboxes. tests/systemd has the real one.
"""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import struct
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from accel.cmd.agent import STOP_MARGIN
from accel.conf import loading
from tests.support.api import Api, eventually, vgpu
from tests.support.processes import BIN, ROOT, Process, free_port, run
from tests.support.servers import TRANSPORT_URL, scratch_database
from tests.support.services import delete_queues

ETC = ROOT / "etc"
UNITS = sorted(each.stem for each in ETC.glob("systemd/*.service"))
SUDOERS = ("accel-agent", "accel-serve")
# systemd.exec(5), under NoNewPrivileges: each of these implies it.
BREAK_SUDO = """
    NoNewPrivileges DynamicUser LockPersonality MemoryDenyWriteExecute PrivateDevices ProtectClock
    ProtectHostname ProtectKernelLogs ProtectKernelModules ProtectKernelTunables
    RestrictAddressFamilies RestrictNamespaces RestrictRealtime RestrictSUIDSGID
    SystemCallArchitectures SystemCallFilter SystemCallLog
"""


def tool(name, *arguments):
    program = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or name
    return subprocess.run([program, *arguments], capture_output=True, text=True, timeout=120)


def text_of(unit):
    return (ETC / f"systemd/{unit}.service").read_text()


def directives(unit):
    return dict(re.findall(r"(?m)^(\w+)=(.*)", text_of(unit)))


def test_systemd_finds_no_fault_in_the_units(tmp_path):
    for unit in UNITS:
        (tmp_path / f"{unit}.service").write_text(text_of(unit).replace("/opt/accel/bin", str(BIN)))

    done = tool("systemd-analyze", "verify", "--recursive-errors=no", *tmp_path.iterdir())

    assert (done.returncode, done.stderr, len(UNITS)) == (0, "", 4)


@pytest.mark.parametrize("unit", UNITS)
def test_each_unit_is_as_confined_as_its_work_allows(unit):
    limit = f"--threshold={85 if unit in SUDOERS else 25}"

    done = tool(
        "systemd-analyze", "security", "--offline=yes", limit, f"{ETC}/systemd/{unit}.service"
    )

    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("unit", SUDOERS)
def test_a_unit_with_the_helper_leaves_it_what_it_needs(unit):
    found, conf = directives(unit), loading.new()
    loading.parse(conf, [], search=False)
    denied = set(re.findall(r"CAP_(\w+)", text_of(unit)))

    assert not found.keys() & {*BREAK_SUDO.split(), "PrivateUsers", "DevicePolicy"}
    assert not denied & {"SETUID", "SETGID", "DAC_OVERRIDE", "SYS_ADMIN", "SYS_MODULE"}
    assert found["KillMode"] == "mixed"
    assert int(found["TimeoutStopSec"]) > conf.agent.operation_timeout + STOP_MARGIN
    assert "libvirt-guests.service" in found["Before"].split()


def test_sudo_reads_the_rule_as_one_command_for_the_agents_user():
    assert tool("visudo", "-csf", ETC / "sudoers.d/accel").returncode == 0

    (rule,) = json.loads(tool("cvtsudoers", "-fjson", ETC / "sudoers.d/accel").stdout)["User_Specs"]

    users = {each["username"] for each in rule["User_List"]}
    assert {unit for unit in UNITS if directives(unit)["User"] in users} == set(SUDOERS)
    (allowed,) = rule["Cmnd_Specs"]
    assert allowed["Commands"] == [{"command": "/opt/accel/bin/accel-privsep"}]


def test_sysusers_would_make_each_units_user(tmp_path):
    (tmp_path / "etc").mkdir()

    done = tool(
        "systemd-sysusers", "--dry-run", f"--root={tmp_path}", ETC / "sysusers.d/accel.conf"
    )

    made = re.findall(r"Creating user '(.*?)'", done.stderr)
    assert set(made) == {directives(unit)["User"] for unit in UNITS}


class Machine:
    """A directory that stands for /, and a service manager that runs one command of each unit."""

    def __init__(self, stack, root, changes):
        self.stack, self.root = stack, root
        self.changes = {
            "/opt/accel/bin": str(BIN),
            "/etc/accel": str(root),
            "/var/lib/accel": str(root / "state"),
            **changes,
        }

    def moved(self, text):
        for old, new in self.changes.items():
            text = re.sub(old, lambda _, new=new: new, text)
        return text

    def configure(self, name, example, more=""):
        text = (ETC / "examples" / example).read_text() + more
        (self.root / name).write_text(self.moved(text))

    def start(self, unit):
        """Returns when the service says that it is ready, as `systemctl start` does."""
        found, address = directives(unit), f"accel-test-{os.getpid()}-{unit}"
        manager = self.stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        manager.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        manager.bind(f"\0{address}")
        manager.settimeout(int(found["TimeoutStartSec"]))
        command = shlex.split(self.moved(found["ExecStart"]))
        environment = {"NOTIFY_SOCKET": f"@{address}", "PATH": os.defpath}
        service = Process(self.root / f"{unit}.log", *command, env=environment)
        self.stack.callback(service.kill)

        message, ((_, _, credentials),), _, _ = manager.recvmsg(64, 64)

        sender, _, _ = struct.unpack("iII", credentials)
        assert (found["Type"], message) == ("notify", b"READY=1")
        assert sender == service.child.pid or found.get("NotifyAccess") == "all"
        return service

    def reload(self, unit, service):
        command = directives(unit)["ExecReload"].replace("$MAINPID", str(service.child.pid))
        subprocess.run(shlex.split(command), check=True)
        service.wait_for("The drivers have their new options")


def stop_without_complaint(*services):
    for service in services:
        # Linux gives a signal to another thread if the main one has one pending, as after a reload.
        thread = max(each.id for each in psutil.Process(service.child.pid).threads())
        os.kill(thread, signal.SIGTERM)
        assert service.child.wait(60) == 0
        assert re.findall(r".*(?:is ignored|deprecated|ERROR).*", service.log.read_text()) == []


def bind_a_vgpu(api):
    eventually(lambda: len(api.all("deployables")) == 3)
    assert api.try_bind(vgpu("simgpu-small"), wait=60).status == 201


SIMULATED = "[DEFAULT]\nhost = unit\nstate_path = /var/lib/accel\n[agent]\nsimulate = true\n"


def test_one_host_serves_reloads_and_stops(tmp_path):
    port = free_port()
    with ExitStack() as stack:
        machine = Machine(stack, tmp_path, {})
        machine.configure("serve.conf", "single-host.conf", f"{SIMULATED}[api]\nport = {port}\n")

        serve = machine.start("accel-serve")

        token = (tmp_path / "state/token").read_text().strip()
        bind_a_vgpu(Api(f"http://127.0.0.1:{port}", {"X-Auth-Token": token}))
        machine.reload("accel-serve", serve)
        stop_without_complaint(serve)
    assert token not in serve.log.read_text()


@pytest.fixture
def cluster(tmp_path):
    delete_queues(TRANSPORT_URL, ["unit"])
    port = free_port()
    with scratch_database("mariadb") as database, ExitStack() as stack:
        changes = {
            r"rabbit://\S+": TRANSPORT_URL,
            r"mysql\+pymysql://\S+": database,
            r"(?<=port = )\d+": str(port),
            "https://controller:5000": f"https://127.0.0.1:{free_port()}",
        }
        yield Machine(stack, tmp_path, changes), f"http://127.0.0.1:{port}"


def create_tables(machine):
    done = run("accel-manage", "--config-file", machine.root / "accel.conf", "db", "upgrade")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_cluster_answers_as_soon_as_it_is_ready_and_binds(cluster, workers):
    machine, url = cluster
    machine.configure("accel.conf", "cluster.conf", f"[api]\napi_workers = {workers}\n")
    machine.configure("agent.conf", "cluster-agent.conf", SIMULATED)
    (machine.root / "token").write_text("secret\n")
    create_tables(machine)
    api = Api(url, {"X-Auth-Token": "secret"})

    server = machine.start("accel-api")

    assert api.all("hosts") == []
    conductor, agent = machine.start("accel-conductor"), machine.start("accel-agent")
    bind_a_vgpu(api)
    machine.reload("accel-agent", agent)
    stop_without_complaint(agent, conductor, server)


def test_a_clouds_services_start_while_keystone_is_away(cluster):
    machine, url = cluster
    machine.configure("accel.conf", "openstack.conf")
    machine.configure("agent.conf", "openstack-agent.conf", SIMULATED)
    create_tables(machine)

    services = [machine.start(f"accel-{name}") for name in ("api", "conductor", "agent")]

    Api(url).expect(401, "GET", "/v2/devices")
    for service in services:
        assert service.stop() == 0
        assert "is ignored" not in service.log.read_text()
