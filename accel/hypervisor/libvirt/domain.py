"""One domain: what runs, what is defined, and what is saved.

libvirt makes each edit itself, one element at a time, so nothing else in the domain is lost, and
of two callers who choose one address the second is refused.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from accel.hypervisor.base import HypervisorError, UnknownGuest
from accel.hypervisor.libvirt import cputune_xml, device_xml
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

    def live(self) -> Topology | None:
        topology = Topology(self._handle.XMLDesc(0))
        # Only a running domain has an id. Asking apart from the XML would race with a stop.
        return topology if topology.domain.get("id", "-1") != "-1" else None

    def defined(self) -> Topology | None:
        if not self._handle.isPersistent():
            return None
        return Topology(self._handle.XMLDesc(self._libvirt.VIR_DOMAIN_XML_INACTIVE))

    def saved(self) -> Topology | None:
        """A managed save, which the next start restores in place of the definition."""
        if not self._handle.hasManagedSaveImage(0):
            return None
        return Topology(self._handle.managedSaveGetXMLDesc(0))

    def paused(self) -> bool:
        asleep = (self._libvirt.VIR_DOMAIN_PAUSED, self._libvirt.VIR_DOMAIN_PMSUSPENDED)
        return self._handle.state()[0] in asleep

    def define(self, device: Element) -> None:
        self._handle.attachDeviceFlags(
            device_xml.to_xml(device), self._libvirt.VIR_DOMAIN_AFFECT_CONFIG
        )

    def undefine(self, device: Element) -> None:
        self._handle.detachDeviceFlags(
            device_xml.to_xml(device), self._libvirt.VIR_DOMAIN_AFFECT_CONFIG
        )

    def plug(self, device: Element) -> None:
        self._handle.attachDeviceFlags(
            device_xml.to_xml(device), self._libvirt.VIR_DOMAIN_AFFECT_LIVE
        )

    def unplug(self, source: str, device: Element, seconds: int) -> bool:
        """libvirt only passes the request on. The XML changes once the guest has agreed."""
        try:
            self._handle.detachDeviceAlias(
                device_xml.alias(device), self._libvirt.VIR_DOMAIN_AFFECT_LIVE
            )
        except self._libvirt.libvirtError as error:
            # QEMU has no error class for a request that repeats an earlier one.
            if "in the process of unplug" not in str(error) and self._holds(source):
                raise
        deadline = time.monotonic() + seconds
        while self._holds(source):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def mark(self, van_uuid: str, mark: cputune_xml.CpuMark | None, *, live: bool) -> None:
        """With no mark, remove the VAN's."""
        xml = mark and device_xml.to_xml(Element("cpus", mark.attributes()))
        kind, prefix = self._libvirt.VIR_DOMAIN_METADATA_ELEMENT, mark and cputune_xml.PREFIX
        self._handle.setMetadata(
            kind, xml, prefix, cputune_xml.NAMESPACE + van_uuid, self._side(live)
        )

    def pin(self, thread: cputune_xml.Thread, allowed: Collection[int], *, live: bool) -> None:
        mask = tuple(cpu in allowed for cpu in range(max(allowed) + 1))
        if thread == cputune_xml.EMULATOR:
            self._handle.pinEmulator(mask, self._side(live))
        else:
            call = self._handle.pinVcpuFlags if thread.kind == "vcpu" else self._handle.pinIOThread
            call(thread.number, mask, self._side(live))

    def unpin_definition(self) -> None:
        """libvirt has no call that removes a pin."""
        self._handle.connect().defineXML(cputune_xml.remove_pins(self._definition()))

    def default_cpus(self, xml: Element) -> frozenset[int]:
        """Where a thread runs that is not pinned."""
        if (vcpu := xml.find("vcpu[@cpuset]")) is not None:
            return cpuset.parse(vcpu.attrib["cpuset"])
        online = self._handle.connect().getCPUMap()[1]
        return frozenset(cpu for cpu, on in enumerate(online) if on)

    def _side(self, live: bool) -> Any:
        libvirt = self._libvirt
        return libvirt.VIR_DOMAIN_AFFECT_LIVE if live else libvirt.VIR_DOMAIN_AFFECT_CONFIG

    def _holds(self, source: str) -> bool:
        # A transient domain that stops is gone.
        with suppress(UnknownGuest), translate_errors(f"read domain {self.name!r}"):
            return source in self._plugged()
        return False

    @contextmanager
    def restoring(self, sources: Collection[str]) -> Iterator[None]:
        """After a failure, put back the definition. `sources` are the devices being changed."""
        with translate_errors(f"read domain {self.name!r}", "connect with leave to change it"):
            before, plugged = self._definition(), self._plugged()
        try:
            yield
        except BaseException:
            # The first error is the one to report.
            with suppress(HypervisorError), translate_errors("restore the definition"):
                now = self._definition()
                # Not over another's edit, and not out of step with what runs.
                if (
                    before
                    and now not in (None, before)
                    and _rest(now, sources) == _rest(before, sources)
                    and self._plugged() == plugged
                ):
                    self._handle.connect().defineXML(before)
            raise

    def _plugged(self) -> set[str]:
        live = self.live()
        return set(live.devices) if live else set()

    def _definition(self) -> Any:
        # Without SECURE, passwords are left out.
        flags = self._libvirt.VIR_DOMAIN_XML_INACTIVE | self._libvirt.VIR_DOMAIN_XML_SECURE
        return self._handle.XMLDesc(flags) if self._handle.isPersistent() else None


def _rest(xml: str, sources: Collection[str]) -> str:
    """All of a definition but those devices and its PCI controllers."""
    domain = ElementTree.fromstring(xml)
    edited = [device for source, device in device_xml.host_devices(domain) if source in sources]
    for devices in domain.iterfind("devices"):
        for device in (*edited, *devices.findall("controller[@type='pci']")):
            devices.remove(device)
    # Removing the last mark leaves it empty.
    domain[:] = [each for each in domain if each.tag != "metadata" or len(each)]
    return ElementTree.canonicalize(ElementTree.tostring(domain, "unicode"), strip_text=True)
