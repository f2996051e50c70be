"""The shipped units under real systemd, with their sandboxes, and across a real reboot."""

import re
import time

import pytest

from tests.support.api import Api, eventually, vgpu
from tests.support.manual import Shell, commands

pytestmark = pytest.mark.timeout(3000)

EDU, DRIVE = "0000:01:00.0", "0000:04:00.0"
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
LIBVIRT = """
echo 'u libvirt-qemu -' | systemd-sysusers -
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
systemctl enable --no-reload libvirtd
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


def devices(guest):
    """The mdevs that the kernel has, and the driver of the edu card."""
    script = f"ls /sys/bus/mdev/devices; readlink /sys/bus/pci/devices/{EDU}/driver || true"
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


def reboot(guest, unit, mdev):
    """A libvirt guest that starts with the host finds its devices, while the network is down."""
    before = guest.run(LIBVIRT.format(mdev=mdev) + "cat /proc/sys/kernel/random/boot_id")

    guest.reboot()

    found = guest.run(f"""
        systemctl is-system-running --wait
        virsh -q 'domstate vm; destroy vm'
        rm /etc/libvirt/qemu/autostart/vm.xml
        systemctl show -P ActiveEnterTimestampMonotonic {unit}
        systemctl show -P InactiveExitTimestampMonotonic libvirtd
        cat /proc/sys/kernel/random/boot_id""")
    system, domain, *_, restored, libvirt_starts, boot_id = found.split()
    assert (system, domain, devices(guest)) == ("running", "running", [mdev, "vfio-pci"])
    assert 0 < int(restored) <= int(libvirt_starts)
    assert boot_id not in before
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
    reboot(guest, "accel-serve", mdev)
    assert api.binding(binding)["state"] == "Bound"
    release(guest, api, binding, mdev)
    stop(guest, "accel-serve")


def test_several_hosts(guest, backends, tmp_path):
    script = backends.clients + commands("docs/install.md", "The database and the broker")
    made = Shell(tmp_path).run(script + "declare -p DATABASE_PASSWORD BROKER_PASSWORD >&2")
    passwords = made.stderr + "CONTROLLER=127.0.0.1\n"
    guest.forward(backends.ports)
    guest.run(f"""rm -rf /var/lib/accel; FILE=etc/examples/cluster-agent.conf\n{OPTIONS}
        echo '{PATIENT}' >>etc/examples/cluster.conf""")

    guest.run(passwords + commands("docs/install.md", "The controller", "Each host with cards"))

    guest.run("export ACCEL_TOKEN=$(cat /etc/accel/token)")
    api = connect(guest)
    patiently(lambda: len(api.all("deployables")) == 2)
    assert "localhost" in guest.run(commands("docs/install.md", "Check the hosts"))
    for unit in ("accel-api", "accel-conductor"):
        (status,) = processes(guest, unit)
        assert (status["NoNewPrivs"], status["Seccomp"], int(status["CapBnd"], 16)) == ("1", "2", 0)
    binding, mdev = bind_through_sudo(guest, api, "accel-agent")
    reload(guest, api, "/etc/accel/agent.conf", "systemctl reload accel-agent")
    stop(guest, "accel-agent", "accel-api", "accel-conductor")
    assert devices(guest) == [mdev, "vfio-pci"]

    # The agent restores the units with no broker, conductor or API.
    guest.run("systemctl enable --no-reload accel-agent")
    reboot(guest, "accel-agent", mdev)

    patiently(lambda: "Cannot listen" in show(guest, "accel-agent", "StatusText"))
    guest.forward(backends.ports)
    guest.run("systemctl start accel-api accel-conductor")
    patiently(lambda: "Cannot listen" not in show(guest, "accel-agent", "StatusText"))
    assert api.binding(binding)["state"] == "Bound"
    release(guest, api, binding, mdev)
    stop(guest, "accel-agent", "accel-api", "accel-conductor")


def test_a_drive_is_erased_in_the_sandbox_but_not_while_it_is_mounted_out_of_sight(guest):
    """The sandbox hides /home, and has its own copy of the host's mounts."""
    guest.run(f"""rm -rf /var/lib/accel; export PATH=$PATH:/opt/accel/bin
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

    assert "in use" in refusal
    assert refusal.endswith("secret\n")
    guest.run(f"umount /home/data; grep -q secret $DISK; {clean}")
    guest.run("grep -q secret $DISK", status=1)
    stop(guest, "accel-serve")
