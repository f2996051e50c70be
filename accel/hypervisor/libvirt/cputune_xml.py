"""Reads and writes a domain's <cputune>, and works out the pins for its VANs' CPUs.

Each VAN leaves a mark in the domain's metadata, and the pins follow from all the marks.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from accel.client import Van
from accel.hypervisor.base import HypervisorError
from accel.hypervisor.libvirt import device_xml
from accel.model.devices import cpuset
from accel.model.handles import is_shared

# libvirt edits metadata by namespace, so each VAN has its own, and no edit can lose another's.
NAMESPACE, PREFIX = "urn:accel:van:", "accel"
ADDRESS_PREFIX = "cpus"


class Thread(NamedTuple):
    """A thread that can be pinned. `kind` is vcpu, emulator or iothread, as in <cputune>."""

    kind: str
    number: int = 0


Pins = Mapping[Thread, frozenset[int]]
EMULATOR = Thread("emulator")


@dataclass(frozen=True)
class CpuMark:
    """The entry in a domain's <metadata> that says which CPUs a VAN gives it."""

    van_uuid: str
    slot: int
    cpus: frozenset[int]
    shared: bool

    @classmethod
    def of(cls, van: Van) -> Self:
        """Return the mark for a VAN of type CPUSET."""
        return cls(van.uuid, van.slot or 0, cpuset.parse(van.info["cpus"]), is_shared(van.details))

    @property
    def address(self) -> str:
        """The VAN's guest address, as the ledger stores it."""
        return f"{ADDRESS_PREFIX}{self.slot}"

    def attributes(self) -> dict[str, str]:
        """Return the attributes of the mark's XML element."""
        shared = "yes" if self.shared else "no"
        return {"slot": str(self.slot), "cpuset": cpuset.to_text(self.cpus), "shared": shared}


def read_marks(domain: Element) -> dict[str, CpuMark]:
    """Return the domain's CPU marks, by VAN UUID."""
    found = {}
    for each in domain.iterfind("metadata/*"):
        if named := re.fullmatch(rf"\{{{NAMESPACE}(.+)\}}cpus", each.tag):
            try:
                slot, listed = int(each.attrib["slot"]), cpuset.parse(each.attrib["cpuset"])
            except (KeyError, ValueError):
                raise HypervisorError(
                    f"Domain {domain.findtext('name')!r} has a damaged mark of VAN {named[1]}; "
                    "remove that from its <metadata>, and attach again."
                ) from None
            found[named[1]] = CpuMark(named[1], slot, listed, each.get("shared") == "yes")
    return found


def read_pins(domain: Element) -> Pins:
    """Return the CPUs that the domain's <cputune> gives each pinned thread."""
    return {
        Thread(kind, int(each.get(kind, 0))): cpuset.parse(each.get("cpuset", ""))
        for kind in ("vcpu", "emulator", "iothread")
        for each in domain.iterfind(f"cputune/{kind}pin")
    }


def wanted_pins(domain: Element, without: str = "") -> Pins:
    """Return the pins that the domain's marks call for, leaving out the VAN `without`."""
    marks = [mark for uuid, mark in read_marks(domain).items() if uuid != without]
    numbers = [int(each.attrib["id"]) for each in domain.iterfind("iothreadids/iothread")]
    numbers = numbers or list(range(1, int(domain.findtext("iothreads", "0")) + 1))
    return plan_pins(marks, int(domain.findtext("vcpu", "1")), numbers)


def plan_pins(marks: Iterable[CpuMark], vcpus: int, iothreads: Iterable[int] = ()) -> Pins:
    """Return the CPUs for each of a domain's threads, out of the marks' CPUs.

    With enough exclusive CPUs, each vCPU gets its own and QEMU's other threads get the rest.
    Otherwise all threads share all the CPUs.
    """
    ordered = sorted(marks, key=lambda mark: (mark.slot, mark.van_uuid))
    every = frozenset(cpu for mark in ordered for cpu in mark.cpus)
    if not every:
        return {}
    # VAN by VAN, so that a core's threads go to neighbouring vCPUs, as a guest expects.
    exclusive = [cpu for mark in ordered if not mark.shared for cpu in sorted(mark.cpus)]
    if len(exclusive) >= vcpus:
        vcpu_sets = [frozenset([cpu]) for cpu in exclusive[:vcpus]]
    else:
        vcpu_sets = [every] * vcpus
    rest = every.difference(*vcpu_sets) or every
    pins = {Thread("vcpu", number): cpus for number, cpus in enumerate(vcpu_sets)}
    pins[EMULATOR] = rest
    return pins | {Thread("iothread", number): rest for number in iothreads}


def applied_marks(domain: Element) -> dict[str, CpuMark]:
    """Return the domain's marks if its pins agree with them, and otherwise none."""
    found = read_marks(domain)
    return found if found and wanted_pins(domain).items() <= read_pins(domain).items() else {}


def render(vans: Iterable[Van], vcpus: int) -> list[Element]:
    """Return the <metadata> and <cputune> that pin a domain to the VANs' CPUs.

    If `vcpus` is 0, the domain is taken to have one vCPU for each exclusive CPU.
    """
    marks = [CpuMark.of(van) for van in vans]
    if not marks:
        return []
    vcpus = vcpus or sum(len(mark.cpus) for mark in marks if not mark.shared)
    if not vcpus:
        raise HypervisorError("Shared CPUs do not say how many vCPUs to pin; set vcpus=N.")
    metadata, cputune = Element("metadata"), Element("cputune")
    for mark in marks:
        namespace = {f"xmlns:{PREFIX}": NAMESPACE + mark.van_uuid}
        SubElement(metadata, f"{PREFIX}:cpus", {**namespace, **mark.attributes()})
    for thread, listed in plan_pins(marks, vcpus).items():
        number = {} if thread == EMULATOR else {thread.kind: str(thread.number)}
        SubElement(cputune, f"{thread.kind}pin", {**number, "cpuset": cpuset.to_text(listed)})
    return [metadata, cputune]


def remove_pins(xml: str) -> str:
    """Return a definition that libvirt wrote with its pins removed, and nothing else changed."""

    def without_pins(found: re.Match[str]) -> str:
        cputune = ElementTree.fromstring(found[0])
        cputune[:] = [each for each in cputune if not each.tag.endswith("pin")]
        return device_xml.to_xml(cputune)

    # Only within <metadata> is there markup that libvirt did not write.
    head, end, tail = xml.rpartition("</metadata>")
    tail = re.sub(r"<cputune>.*?</cputune>", without_pins, tail, count=1, flags=re.DOTALL)
    return head + end + tail
