"""The shipped units under real systemd, with their sandboxes, and across a real reboot."""

import re
import time

import pytest

from tests.support.api import Api, eventually, vgpu
from tests.support.manual import Shell, commands

pytestmark = pytest.mark.timeout(3000)

EDU, DRIVE = "0000:01:00.0", "0000:04:00.0"
DEVICES = f"ls /sys/bus/mdev/devices; readlink /sys/bus/pci/devices/{EDU}/driver || true"
CARD = {"resources:CUSTOM_PCI": "1"}
# The reader's own changes to the examples: a second driver, and time for an emulated CPU.
OPTIONS = f"""
sed -i 's/^enabled_drivers.*/&, pci_driver/' $FILE
cat >>$FILE <<'END'
[pci]
device_spec = {{"address": "{EDU}"}}
allow_without_reset = {EDU}
END
"""
PATIENT = "[DEFAULT]\nhost_timeout = 3000\nbind_timeout = 3000\n"
# libvirt's unit notes the devices as they are when it starts.
LIBVIRT = f"""
echo 'u libvirt-qemu -' | systemd-sysusers -
mkdir -p /etc/systemd/system/libvirtd.service.d
cat >/etc/systemd/system/libvirtd.service.d/note.conf <<END
[Service]
ExecStartPre=/bin/sh -c '({DEVICES}) >/run/devices-for-libvirt'
END
systemctl enable --no-reload libvirtd
"""
AUTOSTART = """
cat >/etc/libvirt/qemu.conf <<END
user = "root"
group = "root"
security_driver = "none"
stdio_handler = "file"
cgroup_controllers = []
namespaces = []
END
mkdir -p /etc/libvirt/qemu/autostart
ln -sf ../vm.xml /etc/libvirt/qemu/autostart
cat >/etc/libvirt/qemu/vm.xml <<END
<domain type='qemu'>
  <name>vm</name><uuid>11111111-1111-4111-8111-111111111111</uuid><memory unit='MiB'>32</memory>
  <os><type arch='x86_64' machine='pc'>hvm</type></os>
  <devices><controller type='usb' model='none'/><memballoon model='none'/>
    <hostdev mode='subsystem' type='mdev' model='vfio-pci'>
      <source><address uuid='{mdev}'/></source></hostdev>
    <hostdev mode='subsystem' type='pci' managed='no'>
      <source><address bus='1' slot='0' function='0'/></source></hostdev>
  </devices></domain>
END
"""


def patiently(look):
    """Like `eventually`, but rarely, since each look takes the guest's only CPU from its work."""
    return eventually(lambda: look() or time.sleep(2), 1200)


def show(guest, unit, name):
    return guest.run(f"systemctl show -P {name} {unit}").strip()


def processes(guest, unit):
    """The /proc/PID/status of each of the unit's processes, the main one first."""
    pids = f"$(sort -n /sys/fs/cgroup/system.slice/{unit}.service/cgroup.procs)"
    text = guest.run(f"for pid in {pids}; do cat /proc/$pid/status; echo; done")
    return [dict(re.findall(r"(\w+):\t(\S*)", each)) for each in text.strip().split("\n\n")]


def devices(guest, script=DEVICES):
    """The mdevs that the kernel has, and the driver of the edu card."""
    return [each.rpartition("/")[2] for each in guest.run(script).split()]


def connect(guest):
    token = guest.run("echo -n $ACCEL_TOKEN")
    return Api(f"http://127.0.0.1:{guest.api_port}", {"X-Auth-Token": token})


def bind_through_sudo(guest, api, unit):
    """Bind an mdev and a PCI function, and return the binding and the mdev's UUID."""
    started = api.try_bind(vgpu("mtty-1"), CARD)
    assert started.status == 202, started.body
    path = f"/v2/bindings/{started.json['uuid']}?wait=60"
    patiently(lambda: api.get(path)["state"] != "BindStarted")
    binding = api.binding(started.json)
    assert binding["state"] == "Bound", binding
    mdev = binding["vans"][0]["uuid"]
    assert devices(guest) == [mdev, "vfio-pci"]
    agent, helper = processes(guest, unit)
    assert (agent["Uid"], int(agent["CapPrm"], 16)) == (guest.run("id -u accel-agent").strip(), 0)
    assert (helper["Name"], helper["Uid"]) == ("accel-privsep", "0")
    # The helper is in the unit's sandbox too.
    refusal = guest.run(f"nsenter -m -t {helper['Pid']} touch /etc/changed", status=1)
    assert "Read-only file system" in refusal
    return binding, mdev


def release(guest, api, binding, mdev):
    """The helper also removes the definition that Nova would have made, which is in /etc."""
    guest.run(f"mdevctl define --uuid {mdev}")
    api.release(binding)
    patiently(lambda: not api.all("vans"))
    assert (devices(guest), guest.run("mdevctl list --defined").strip()) == ([], "")


def reload(guest, api, file, command):
    assert api.free("mtty").keys() == {"mtty-1", "mtty-2"}
    guest.run(f"printf '[mdev]\\ntypes = mtty-1\\n' >>{file}\n{command}")
    patiently(lambda: api.free("mtty").keys() == {"mtty-1"})


def stop(guest, *units):
    """Each ends by itself with status 0, and has logged no complaint since it was installed."""
    guest.run(f"systemctl disable --no-reload {' '.join(units)}; systemctl stop {' '.join(units)}")
    for unit in units:
        log = guest.run(f"journalctl -o cat -u {unit}")
        assert log.count("Deactivated successfully") == log.count("Starting accel"), log
        assert re.findall(r".*(?:is ignored|Traceback|Killing|Failed).*", log) == []


def reboot(guest, mdev):
    """The kernel forgets the devices, and they are back when libvirt starts, with no network."""
    guest.run(LIBVIRT)

    guest.reboot()

    script = "export PATH=$PATH:/opt/accel/bin; systemctl is-system-running --wait"
    assert guest.run(script) == "running\n"
    assert devices(guest, "cat /run/devices-for-libvirt") == [mdev, "vfio-pci"]
    guest.connect()


@pytest.mark.short
def test_one_host(guest):
    found = guest.run("rm -rf /var/lib/accel\n" + commands("docs/install.md", "One host"))
    assert "mdev_driver" in found
    guest.run(f"FILE=/etc/accel/serve.conf\n{OPTIONS}\necho '{PATIENT}' >>$FILE")

    assert "localhost" in guest.run(commands("docs/install.md", "Start the service"))

    api = connect(guest)
    binding, mdev = bind_through_sudo(guest, api, "accel-serve")
    command = commands("docs/install.md", "Change a driver's options")
    reload(guest, api, "/etc/accel/serve.conf", command)
    reboot(guest, mdev)
    assert api.binding(binding)["state"] == "Bound"
    release(guest, api, binding, mdev)
    stop(guest, "accel-serve")


@pytest.fixture(scope="module")
def cluster(guest, backends, tmp_path_factory):
    """The API of a controller that also has an agent, once its cards are known."""
    script = backends.clients + commands("docs/install.md", "The database and the broker")
    shell = Shell(tmp_path_factory.mktemp("controller"))
    made = shell.run(script + "declare -p DATABASE_PASSWORD BROKER_PASSWORD >&2")
    passwords = made.stderr + "CONTROLLER=127.0.0.1\n"
    guest.forward(backends.ports)
    guest.run(f"""rm -rf /var/lib/accel; FILE=etc/examples/cluster-agent.conf\n{OPTIONS}
        echo '{PATIENT}' >>etc/examples/cluster.conf""")
    guest.run(passwords + commands("docs/install.md", "The controller", "Each host with cards"))
    guest.run("export ACCEL_TOKEN=$(cat /etc/accel/token)")
    api = connect(guest)
    patiently(lambda: len(api.all("deployables")) == 2)
    return api


@pytest.mark.short
@pytest.mark.usefixtures("cluster")
def test_separate_services_start_in_their_sandboxes(guest):
    assert "localhost" in guest.run(commands("docs/install.md", "Check the hosts"))
    for unit in ("accel-api", "accel-conductor"):
        (status,) = processes(guest, unit)
        assert (status["NoNewPrivs"], status["Seccomp"], int(status["CapBnd"], 16)) == ("1", "2", 0)


def test_separate_services_bind_reload_and_outlive_a_kill_and_a_reboot(guest, backends, cluster):
    api = cluster
    binding, mdev = bind_through_sudo(guest, api, "accel-agent")
    reload(guest, api, "/etc/accel/agent.conf", "systemctl reload accel-agent")
    stop(guest, "accel-api", "accel-conductor")

    # systemd starts a killed agent again. Neither that nor a stop touches the devices.
    guest.run("systemctl kill --kill-whom=main --signal=KILL accel-agent")
    patiently(lambda: show(guest, "accel-agent", "NRestarts") == "1")
    patiently(lambda: show(guest, "accel-agent", "ActiveState") == "active")
    guest.run("systemctl reload accel-agent; systemctl stop accel-agent")
    assert show(guest, "accel-agent", "Result") == "success"
    assert devices(guest) == [mdev, "vfio-pci"]

    # With no broker, conductor or API, a domain that starts with the host finds its devices.
    guest.run(AUTOSTART.format(mdev=mdev))
    reboot(guest, mdev)
    state = guest.run("virsh -q 'domstate vm; destroy vm; undefine vm'")
    assert state.startswith("running")

    patiently(lambda: "Cannot listen" in show(guest, "accel-agent", "StatusText"))
    guest.forward(backends.ports)
    guest.run("systemctl start accel-api accel-conductor")
    patiently(lambda: "Cannot listen" not in show(guest, "accel-agent", "StatusText"))
    assert api.binding(binding)["state"] == "Bound"
    release(guest, api, binding, mdev)
    stop(guest, "accel-agent", "accel-api", "accel-conductor")


def test_a_drive_is_erased_in_the_sandbox_but_not_while_it_is_mounted_out_of_sight(guest):
    """The sandbox hides /home, and has its own copy of the host's mounts."""
    guest.run(f"""rm -rf /var/lib/accel
        printf '[agent]\\nenabled_drivers = nvme_driver\\n{PATIENT}' >/etc/accel/serve.conf
        printf '[nvme]\\ndevice_spec = {{"address": "{DRIVE}"}}\\n' >>/etc/accel/serve.conf
        modprobe -a lab-fpga nvme
        until DISK=$(ls -d /sys/bus/pci/devices/{DRIVE}/nvme/*/nvme*n1); do sleep 1; done
        export DISK=/dev/$(basename $DISK)
        mkfs.ext4 -q $DISK; mkdir -p /home/data; mount $DISK /home/data
        echo secret >/home/data/file; sync""")
    guest.run(commands("docs/install.md", "Start the service"))
    clean = f"accel device clean localhost {DRIVE}"

    refusal = guest.run(f"if {clean}; then false; fi; cat /home/data/file")

    assert refusal.endswith("is mounted\nsecret\n")
    # The reload has the agent inspect its devices at once.
    guest.run("umount /home/data; grep -q secret $DISK; systemctl reload accel-serve")
    patiently(lambda: "is mounted" not in guest.run(f"{clean} || true"))
    guest.run("grep -q secret $DISK", status=1)
    stop(guest, "accel-serve")
