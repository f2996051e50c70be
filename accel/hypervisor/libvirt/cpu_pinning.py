"""Pins a domain to a VAN's CPUs, or unpins it, both as it runs and in its definition."""

from collections.abc import Iterator
from contextlib import suppress
from xml.etree.ElementTree import Element

from accel.hypervisor.base import HypervisorError
from accel.hypervisor.libvirt import cputune_xml
from accel.hypervisor.libvirt.connection import translate_errors
from accel.hypervisor.libvirt.cputune_xml import CpuMark
from accel.hypervisor.libvirt.domain import Domain
from accel.model.devices import cpuset


def pin_van(domain: Domain, mark: CpuMark) -> None:
    """Add a VAN's CPUs to those that the domain is pinned to, and check the result.

    The mark is written before the pins and removed after them, so that accel's pins are never taken
    for someone else's.
    """
    versions = list(_definition_and_live(domain))
    for _, xml in versions:
        _require_no_foreign_pins(domain, xml)
    is_new = not any(mark.van_uuid in cputune_xml.read_marks(xml) for _, xml in versions)
    try:
        for live, xml in versions:
            if cputune_xml.read_marks(xml).get(mark.van_uuid) != mark:
                domain.set_mark(mark.van_uuid, mark, live=live)
        for live, xml in _definition_and_live(domain):
            _apply_pins(domain, xml, cputune_xml.wanted_pins(xml), live=live)
        applied = (cputune_xml.applied_marks(xml) for _, xml in _definition_and_live(domain))
        if not all(mark.van_uuid in marks for marks in applied):
            raise HypervisorError(
                f"Domain {domain.name!r} does not show {cpuset.describe(mark.cpus)} as pinned; "
                "if it was being started, stopped or changed just then, attach again."
            )
    except BaseException:
        # The first error is the one to report.
        with suppress(HypervisorError), translate_errors("undo the pinning"):
            if is_new:
                unpin_van(domain, mark.van_uuid)
        raise


def unpin_van(domain: Domain, van_uuid: str) -> None:
    """Take a VAN's CPUs from the domain. It stays pinned to those of its other VANs, if any."""
    for live, xml in _definition_and_live(domain):
        if van_uuid not in cputune_xml.read_marks(xml):
            continue
        if rest := cputune_xml.wanted_pins(xml, without=van_uuid):
            _apply_pins(domain, xml, rest, live=live)
        elif live:
            anywhere = dict.fromkeys(cputune_xml.read_pins(xml), domain.default_cpus(xml))
            _apply_pins(domain, xml, anywhere, live=True)
        else:
            domain.unpin_definition()
        domain.set_mark(van_uuid, None, live=live)


def _definition_and_live(domain: Domain) -> Iterator[tuple[bool, Element]]:
    """Yield (live, XML) for the domain's definition and for its running state, where they exist."""
    for live, read in ((False, domain.defined_topology), (True, domain.live_topology)):
        if topology := read():
            yield live, topology.domain


def _apply_pins(domain: Domain, xml: Element, wanted: cputune_xml.Pins, *, live: bool) -> None:
    """Pin each thread whose CPUs in `xml` differ from those wanted."""
    now = cputune_xml.read_pins(xml)
    for thread, allowed in wanted.items():
        if now.get(thread) != allowed:
            domain.pin(thread, allowed, live=live)


def _require_no_foreign_pins(domain: Domain, xml: Element) -> None:
    """Raise HypervisorError if the domain has pins that accel did not make.

    A running domain cannot lose a pin, so one that allows all its CPUs does not count.
    """
    if cputune_xml.read_marks(xml):
        return
    if set(cputune_xml.read_pins(xml).values()) - {domain.default_cpus(xml)}:
        raise HypervisorError(
            f"Domain {domain.name!r} has pins of its own in <cputune>; remove them, or if they "
            "were rendered, add the <metadata> that came with them."
        )
