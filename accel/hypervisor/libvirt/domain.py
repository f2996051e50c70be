"""Reads and edits one libvirt domain: its running state, its definition and its managed save.

libvirt makes each edit itself, one element at a time, so nothing else in the domain is lost, and
of two callers who choose one address the second is refused.
"""

import json
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from accel.hypervisor.base import HypervisorError, UnknownGuest
from accel.hypervisor.libvirt import cputune_xml, device_xml, windows
from accel.hypervisor.libvirt.connection import import_libvirt, translate_errors
from accel.hypervisor.libvirt.topology import Topology
from accel.model.devices import cpuset

_POLL_SECONDS = 0.2


class Domain:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._libvirt = import_libvirt()
        self.name: str = handle.name()
        self.uuid: str = handle.UUIDString()

    def live_topology(self) -> Topology | None:
        """Return the running domain's topology, or None if it is not running."""
        topology = Topology(self._handle.XMLDesc(0))
        # Only a running domain has an id. Asking apart from the XML would race with a stop.
        return topology if topology.domain.get("id", "-1") != "-1" else None

    def defined_topology(self) -> Topology | None:
        """Return the topology of the stored definition, or None for a transient domain."""
        if not self._handle.isPersistent():
            return None
        return Topology(self._handle.XMLDesc(self._libvirt.VIR_DOMAIN_XML_INACTIVE))

    def saved_topology(self) -> Topology | None:
        """Return the topology of the managed save, if any, which the next start restores."""
        if not self._handle.hasManagedSaveImage(0):
            return None
        return Topology(self._handle.managedSaveGetXMLDesc(0))

    def is_paused(self) -> bool:
        """Return whether the guest is paused or suspended."""
        asleep = (self._libvirt.VIR_DOMAIN_PAUSED, self._libvirt.VIR_DOMAIN_PMSUSPENDED)
        return self._handle.state()[0] in asleep

    def add_to_definition(self, device: Element) -> None:
        self._handle.attachDeviceFlags(
            device_xml.to_xml(device), self._libvirt.VIR_DOMAIN_AFFECT_CONFIG
        )

    def remove_from_definition(self, device: Element) -> None:
        self._handle.detachDeviceFlags(
            device_xml.to_xml(device), self._libvirt.VIR_DOMAIN_AFFECT_CONFIG
        )

    def plug(self, device: Element) -> None:
        """Hot-plug the device into the running domain."""
        self._handle.attachDeviceFlags(
            device_xml.to_xml(device), self._libvirt.VIR_DOMAIN_AFFECT_LIVE
        )

    def unplug(self, source: str, device: Element, seconds: int) -> bool:
        """Hot-unplug the device, and return whether the guest gave it up within `seconds`.

        libvirt only passes the request on. The XML changes once the guest has agreed.
        """
        try:
            self._handle.detachDeviceAlias(
                device_xml.alias(device), self._libvirt.VIR_DOMAIN_AFFECT_LIVE
            )
        except self._libvirt.libvirtError as error:
            # QEMU has no error class for a request that repeats an earlier one.
            if "in the process of unplug" not in str(error) and self._is_plugged(source):
                raise
        deadline = time.monotonic() + seconds
        while self._is_plugged(source):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def ask_qemu(self, command: str, **arguments: str) -> Any:
        """Run a QMP query. Return None if QEMU or libvirt refuses, or the domain has stopped."""
        request = json.dumps({"execute": command, "arguments": arguments})
        try:
            reply = import_libvirt("libvirt_qemu").qemuMonitorCommand(self._handle, request, 0)
        except self._libvirt.libvirtError:
            return None
        return json.loads(reply).get("return")

    def set_reserves(self, reserves: Mapping[int, Mapping[str, int]]) -> None:
        """Have these ports reserve windows, by defining the domain again, if libvirt can."""
        host = self._handle.connect()
        if host.getLibVersion() >= windows.OVERRIDES_SINCE:
            host.defineXML(windows.with_reserves(self._definition_xml(), reserves))

    def set_mark(self, van_uuid: str, mark: cputune_xml.CpuMark | None, *, live: bool) -> None:
        """Write the VAN's CPU mark to the domain's metadata, or remove it if `mark` is None."""
        xml = device_xml.to_xml(Element("cpus", mark.attributes())) if mark else None
        prefix = cputune_xml.PREFIX if mark else None
        kind = self._libvirt.VIR_DOMAIN_METADATA_ELEMENT
        namespace = cputune_xml.NAMESPACE + van_uuid
        self._handle.setMetadata(kind, xml, prefix, namespace, self._affect_flag(live))

    def pin(self, thread: cputune_xml.Thread, allowed: Collection[int], *, live: bool) -> None:
        """Pin one thread to these CPUs, in the running domain or in the definition."""
        mask = tuple(cpu in allowed for cpu in range(max(allowed) + 1))
        if thread == cputune_xml.EMULATOR:
            self._handle.pinEmulator(mask, self._affect_flag(live))
        elif thread.kind == "vcpu":
            self._handle.pinVcpuFlags(thread.number, mask, self._affect_flag(live))
        else:
            self._handle.pinIOThread(thread.number, mask, self._affect_flag(live))

    def unpin_definition(self) -> None:
        """Remove all pins by defining the domain again: libvirt has no call that removes one."""
        self._handle.connect().defineXML(cputune_xml.remove_pins(self._definition_xml()))

    def default_cpus(self, xml: Element) -> frozenset[int]:
        """Return the CPUs on which an unpinned thread of the domain runs."""
        if (vcpu := xml.find("vcpu[@cpuset]")) is not None:
            return cpuset.parse(vcpu.attrib["cpuset"])
        online = self._handle.connect().getCPUMap()[1]
        return frozenset(cpu for cpu, on in enumerate(online) if on)

    def _affect_flag(self, live: bool) -> Any:
        """Return libvirt's flag for changing the running domain, or the definition."""
        libvirt = self._libvirt
        return libvirt.VIR_DOMAIN_AFFECT_LIVE if live else libvirt.VIR_DOMAIN_AFFECT_CONFIG

    def _is_plugged(self, source: str) -> bool:
        """Return whether the running domain has this host device."""
        # A transient domain that stops is gone.
        with suppress(UnknownGuest), translate_errors(f"read domain {self.name!r}"):
            return source in self._plugged_sources()
        return False

    @contextmanager
    def restore_on_error(self, sources: Collection[str]) -> Iterator[None]:
        """Put the definition back if the block raises. `sources` are the devices it changes."""
        with translate_errors(f"read domain {self.name!r}", "connect with permission to change it"):
            before, plugged = self._definition_xml(), self._plugged_sources()
        try:
            yield
        except BaseException:
            # The first error is the one to report.
            with suppress(HypervisorError), translate_errors("restore the definition"):
                now = self._definition_xml()
                # Unless someone else has edited it, or the running domain has changed too.
                if (
                    before
                    and now not in (None, before)
                    and _without_devices(now, sources) == _without_devices(before, sources)
                    and self._plugged_sources() == plugged
                ):
                    self._handle.connect().defineXML(before)
            raise

    def _plugged_sources(self) -> set[str]:
        """Return the host's names for the devices that the running domain has."""
        live = self.live_topology()
        return set(live.devices) if live else set()

    def _definition_xml(self) -> Any:
        """Return the definition's full XML, or None for a transient domain."""
        # Without SECURE, passwords are left out.
        flags = self._libvirt.VIR_DOMAIN_XML_INACTIVE | self._libvirt.VIR_DOMAIN_XML_SECURE
        return self._handle.XMLDesc(flags) if self._handle.isPersistent() else None


def _without_devices(xml: str, sources: Collection[str]) -> str:
    """Return a definition in canonical form, without those devices and its PCI controllers."""
    domain = ElementTree.fromstring(windows.with_reserves(xml, {}))
    edited = [device for source, device in device_xml.host_devices(domain) if source in sources]
    for devices in domain.iterfind("devices"):
        for device in (*edited, *devices.findall("controller[@type='pci']")):
            devices.remove(device)
    # Removing the last mark or reserve leaves these empty.
    optional = ("metadata", f"{{{windows.QEMU_NAMESPACE}}}override")
    domain[:] = [each for each in domain if each.tag not in optional or len(each)]
    return ElementTree.canonicalize(ElementTree.tostring(domain, "unicode"), strip_text=True)
