"""Pins a domain's threads to the CPUs of its VANs.

Each VAN leaves a mark in the domain's metadata, and the pinning follows from all the marks.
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
    """`kind` is what its element in <cputune> is named after."""

    kind: str
    number: int = 0


Pins = Mapping[Thread, frozenset[int]]
EMULATOR = Thread("emulator")


@dataclass(frozen=True)
class CpuMark:
    van_uuid: str
    slot: int
    cpus: frozenset[int]
    shared: bool

    @classmethod
    def of(cls, van: Van) -> Self:
        return cls(van.uuid, van.slot or 0, cpuset.parse(van.info["cpus"]), is_shared(van.details))

    @property
    def address(self) -> str:
        return f"{ADDRESS_PREFIX}{self.slot}"

    def attributes(self) -> dict[str, str]:
        shared = "yes" if self.shared else "no"
        return {"slot": str(self.slot), "cpuset": cpuset.to_text(self.cpus), "shared": shared}


def read_marks(domain: Element) -> dict[str, CpuMark]:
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
    return {
        Thread(kind, int(each.get(kind, 0))): cpuset.parse(each.get("cpuset", ""))
        for kind in ("vcpu", "emulator", "iothread")
        for each in domain.iterfind(f"cputune/{kind}pin")
    }


def wanted_pins(domain: Element, without: str = "") -> Pins:
    """What its marks call for."""
    held = [mark for uuid, mark in read_marks(domain).items() if uuid != without]
    numbers = [int(each.attrib["id"]) for each in domain.iterfind("iothreadids/iothread")]
    numbers = numbers or list(range(1, int(domain.findtext("iothreads", "0")) + 1))
    return plan_pins(held, int(domain.findtext("vcpu", "1")), numbers)


def plan_pins(held: Iterable[CpuMark], vcpus: int, iothreads: Iterable[int] = ()) -> Pins:
    """With enough exclusive CPUs each vCPU has its own, and QEMU's other threads the rest."""
    ordered = sorted(held, key=lambda mark: (mark.slot, mark.van_uuid))
    every = frozenset(cpu for mark in ordered for cpu in mark.cpus)
    if not every:
        return {}
    # Siblings are neighbours, as a guest's are.
    own = [cpu for mark in ordered if not mark.shared for cpu in sorted(mark.cpus)][:vcpus]
    sets = [frozenset([cpu]) for cpu in own] if len(own) == vcpus else [every] * vcpus
    rest = every.difference(*sets) or every
    others = dict.fromkeys([EMULATOR, *(Thread("iothread", n) for n in iothreads)], rest)
    return {**{Thread("vcpu", n): each for n, each in enumerate(sets)}, **others}


def applied_marks(domain: Element) -> dict[str, CpuMark]:
    """Its marks, unless someone has changed the pinning since."""
    found = read_marks(domain)
    return found if found and wanted_pins(domain).items() <= read_pins(domain).items() else {}


def render(vans: Iterable[Van], vcpus: int) -> list[Element]:
    """With 0 for `vcpus`, there is one for each exclusive CPU."""
    held = [CpuMark.of(van) for van in vans]
    if not held:
        return []
    if not (vcpus := vcpus or sum(len(mark.cpus) for mark in held if not mark.shared)):
        raise HypervisorError("Shared CPUs do not say how many vCPUs to pin; set vcpus=N.")
    metadata, cputune = Element("metadata"), Element("cputune")
    for mark in held:
        namespace = {f"xmlns:{PREFIX}": NAMESPACE + mark.van_uuid}
        SubElement(metadata, f"{PREFIX}:cpus", {**namespace, **mark.attributes()})
    for thread, listed in plan_pins(held, vcpus).items():
        number = {} if thread == EMULATOR else {thread.kind: str(thread.number)}
        SubElement(cputune, f"{thread.kind}pin", {**number, "cpuset": cpuset.to_text(listed)})
    return [metadata, cputune]


def remove_pins(xml: str) -> str:
    """A definition, as libvirt writes it, with no pins and otherwise the very same text."""

    def rest(found: re.Match[str]) -> str:
        cputune = ElementTree.fromstring(found[0])
        cputune[:] = [each for each in cputune if not each.tag.endswith("pin")]
        return device_xml.to_xml(cputune)

    # Only within <metadata> is there markup that libvirt did not write.
    head, end, tail = xml.rpartition("</metadata>")
    return head + end + re.sub(r"<cputune>.*?</cputune>", rest, tail, count=1, flags=re.DOTALL)
