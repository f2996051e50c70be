"""Gives a domain the CPUs of a VAN, or takes them away, in what runs and in its definition."""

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
    """The mark comes first and goes last, so that no pin of ours is ever taken for another's."""
    sides = list(_sides(domain))
    for _, xml in sides:
        _require_no_own_pins(domain, xml)
    fresh = not any(mark.van_uuid in cputune_xml.read_marks(xml) for _, xml in sides)
    try:
        for live, xml in sides:
            if cputune_xml.read_marks(xml).get(mark.van_uuid) != mark:
                domain.mark(mark.van_uuid, mark, live=live)
        for live, xml in _sides(domain):
            _pin(domain, xml, cputune_xml.wanted_pins(xml), live=live)
        if not all(mark.van_uuid in cputune_xml.applied_marks(xml) for _, xml in _sides(domain)):
            raise HypervisorError(
                f"Domain {domain.name!r} does not show {cpuset.describe(mark.cpus)} as pinned; "
                "if it was being started, stopped or changed just then, attach again."
            )
    except BaseException:
        # The first error is the one to report.
        with suppress(HypervisorError), translate_errors("undo the pinning"):
            if fresh:
                unpin_van(domain, mark.van_uuid)
        raise


def unpin_van(domain: Domain, van_uuid: str) -> None:
    for live, xml in _sides(domain):
        if van_uuid not in cputune_xml.read_marks(xml):
            continue
        if rest := cputune_xml.wanted_pins(xml, without=van_uuid):
            _pin(domain, xml, rest, live=live)
        elif live:
            _pin(
                domain,
                xml,
                dict.fromkeys(cputune_xml.read_pins(xml), domain.default_cpus(xml)),
                live=True,
            )
        else:
            domain.unpin_definition()
        domain.mark(van_uuid, None, live=live)


def _sides(domain: Domain) -> Iterator[tuple[bool, Element]]:
    for live, read in ((False, domain.defined), (True, domain.live)):
        if topology := read():
            yield live, topology.domain


def _pin(domain: Domain, xml: Element, wanted: cputune_xml.Pins, *, live: bool) -> None:
    now = cputune_xml.read_pins(xml)
    for thread, allowed in wanted.items():
        if now.get(thread) != allowed:
            domain.pin(thread, allowed, live=live)


def _require_no_own_pins(domain: Domain, xml: Element) -> None:
    """A running domain cannot lose a pin, so one that allows every CPU is none."""
    if not cputune_xml.read_marks(xml) and set(cputune_xml.read_pins(xml).values()) - {
        domain.default_cpus(xml)
    }:
        raise HypervisorError(
            f"Domain {domain.name!r} has pins of its own in <cputune>; remove them, or if they "
            "were rendered, add the <metadata> that came with them."
        )
