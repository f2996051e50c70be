"""Inner machines with no OS, seen through a monitor that is not the plugin's."""

import importlib
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from xml.sax.saxutils import escape

import pytest

from tests.support.api import eventually, new_uuid
from tests.support.processes import ROOT

EDU, FAR = "0000:01:00.0", "0000:81:00.0"
# An edu, and a card with a BAR of 256 MiB, behind one switch of node 1.
SWITCHED, BIG = "0000:84:00.0", "0000:85:00.0"
# ACPI's registers for PCI hot-plug begin at these ports.
HOTPLUG = {"q35": 0xCC0, "pc": 0xAE00}


@contextmanager
def running_libvirtd(folder):
    """`folder` gets Debian's build of libvirt-python, without Debian's other packages."""
    subprocess.run([ROOT / "tools/kernel-lab/start-libvirt"], check=True)
    for path in Path("/usr/lib/python3/dist-packages").glob("libvirt*"):
        (folder / path.name).symlink_to(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder))
        patch.setenv("LIBVIRT_DEFAULT_URI", "qemu:///system")
        yield


def domain_xml(name, machine="q35", top="", devices="", uuid=None, boot=""):
    return f"""<domain type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
      <name>{escape(name)}</name><uuid>{uuid or new_uuid()}</uuid><memory unit='MiB'>64</memory>
      <os><type arch='x86_64' machine='{machine}'>hvm</type>{boot}</os>
      <features><acpi/></features>{top}
      <devices><controller type='usb' model='none'/><memballoon model='none'/>{devices}</devices>
    </domain>"""


def addresses(instance):
    """What the ledger says that the guest sees, by VAN."""
    return {
        van.uuid: van.attachment.address.split(",")[0] for van in instance.vans() if van.attachment
    }


class Inner:
    machine = "q35"

    def pci(self):
        def walk(devices):
            for device in devices:
                yield device
                yield from walk(device.get("pci_bridge", {}).get("devices", []))

        return [device for bus in self.qmp("query-pci") for device in walk(bus["devices"])]

    def _vans(self):
        ours = (d for d in self.pci() if "accel-" in d["qdev_id"] and "pci_bridge" not in d)
        return {device["qdev_id"][-36:]: device for device in ours}

    def sees(self):
        return {
            uuid: "0000:{bus:02x}:{slot:02x}.{function}".format(**device)
            for uuid, device in self._vans().items()
        }

    def ids(self):
        return sorted("{vendor:04x}:{device:04x}".format(**d["id"]) for d in self._vans().values())

    def booted(self):
        """Until the firmware has numbered the buses, QEMU shows nothing behind a port."""

        def numbered():
            bridges = [device["pci_bridge"] for device in self.pci() if "pci_bridge" in device]
            return all(0 < b["bus"]["secondary"] <= b["bus"]["subordinate"] < 255 for b in bridges)

        eventually(numbered, 300)
        return self

    def agree(self):
        """Do what an OS would: eject each slot that ACPI marks as leaving."""

        def port(line):
            return self.qmp("human-monitor-command", **{"command-line": line})

        base = HOTPLUG[self.machine]
        for bus in range(1 + sum("pci_bridge" in device for device in self.pci())):
            port(f"o /w {base + 0x10} {bus}")
            if leaving := int(port(f"i /w {base + 4}").split()[-1], 16):
                port(f"o /w {base + 8} {leaving}")

    def agreeing(self, call, *arguments, **options):
        with ThreadPoolExecutor(1) as pool:
            done = pool.submit(call, *arguments, **options)
            while wait([done], 1).not_done:
                self.agree()
        return done.result()


class Domain(Inner):
    def __init__(self, handle):
        self.handle, self.name, self.uuid = handle, handle.name(), handle.UUIDString()
        self.machine = "q35" if "q35" in handle.XMLDesc() else "pc"

    def qmp(self, command, **arguments):
        request = json.dumps({"execute": command, "arguments": arguments})
        ask = importlib.import_module("libvirt_qemu").qemuMonitorCommand
        return json.loads(ask(self.handle, request, 0))["return"]

    def start(self):
        self.handle.create()
        return self.booted()

    def definition(self):
        libvirt = importlib.import_module("libvirt")
        return self.handle.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE)


class Domains:
    def __init__(self):
        self.libvirt = importlib.import_module("libvirt")
        self.host = self.libvirt.open("qemu:///system")

    def define(self, xml):
        return Domain(self.host.defineXML(xml))

    def validated(self, xml):
        """libvirt holds it against its RELAX NG schema first."""
        return Domain(self.host.defineXMLFlags(xml, self.libvirt.VIR_DOMAIN_DEFINE_VALIDATE))

    def transient(self, xml):
        return Domain(self.host.createXML(xml)).booted()

    def remove_all(self):
        for handle in self.host.listAllDomains():
            defined = handle.isPersistent()
            if handle.isActive():
                handle.destroy()
            if defined:
                handle.undefineFlags(self.libvirt.VIR_DOMAIN_UNDEFINE_MANAGED_SAVE)
        self.host.close()


class Qemu(Inner):
    """Started by a shell, as an operator would with what `accel render` prints."""

    def __init__(self, path, uuid, rendered, machine="q35"):
        self.machine = machine
        ours, theirs = socket.socketpair()
        script = (
            f"exec qemu-system-x86_64 -nodefaults -display none -m 64 -machine {machine} "
            f'-uuid {uuid} -qmp "unix:$0,server=on,wait=off" '
            f"-chardev socket,id=test,fd={theirs.fileno()} -mon test,mode=control {rendered}"
        )
        with ours, theirs:
            self.process = subprocess.Popen(
                ["sh", "-c", script, str(path).replace(",", ",,")], pass_fds=[theirs.fileno()]
            )
            self._stream = ours.makefile("rw")
        self._stream.readline()
        self.qmp("qmp_capabilities")

    def qmp(self, command, **arguments):
        print(json.dumps({"execute": command, "arguments": arguments}), file=self._stream)
        self._stream.flush()
        while "event" in (reply := json.loads(self._stream.readline())):
            pass
        return reply["return"]

    def stop(self):
        self.process.kill()
        self.process.wait()
        self._stream.close()
