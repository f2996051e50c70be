"""Checks that a domain has address space for its devices' BARs, and reserves windows for more."""

import re
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement

from accel.hypervisor import bars
from accel.hypervisor.bars import GIB, Bar
from accel.hypervisor.base import HypervisorError
from accel.hypervisor.guest_pci import Remedies
from accel.hypervisor.libvirt import device_xml
from accel.hypervisor.libvirt.address import Address
from accel.hypervisor.libvirt.topology import PORT, Topology
from accel.hypervisor.switches import Switch

QEMU_NAMESPACE = "http://libvirt.org/schemas/domain/qemu/1.0"
OVERRIDES_SINCE = 8_002_000
"""The first version of libvirt that has <qemu:override>."""
REMEDIES = Remedies(
    window="stop the domain and attach again, so that its firmware finds the device; "
    "with the setting reserve_gb, that also reserves root ports' windows for later hot-plugs",
    hole="stop the domain and attach again, or give its root controller a larger <pcihole64>",
    address_bits="give its <cpu> more address bits, with <maxphysaddr mode='passthrough'/>; "
    "an OVMF older than 202211 also needs -fw_cfg name=opt/ovmf/X-PciMmio64Mb,string=MIB",
)

_ALIAS_PREFIX = "ua-accel-port"
_PORT_XML = re.compile(r"<controller type='pci' index='([0-9]+)'[^>]*[^/]>.*?</controller>", re.S)
_OVERRIDE_XML = re.compile(
    rf"\s*<qemu:device alias='{_ALIAS_PREFIX}[0-9]+'>.*?</qemu:device>", re.S
)


def require_address_space(topology: Topology, needed: Mapping[str, Sequence[Bar]]) -> None:
    """Raise HypervisorError if the firmware cannot fit these host devices' BARs above the RAM."""
    if lack := shortage(topology, needed, {}):
        size, space = lack
        raise HypervisorError(
            f"Domain {topology.name!r} cannot map its devices: their BARs need at least "
            f"{bars.describe(size)}, and with {_address_bits(topology.domain)} physical address "
            f"bits it has {bars.describe(space)} for them; {REMEDIES.address_bits}."
        )


def shortage(
    topology: Topology, needed: Mapping[str, Sequence[Bar]], planned: Mapping[str, Address | None]
) -> tuple[int, int] | None:
    """Return the 64-bit space that these devices need and what there is, if that is too little.

    `planned` has, by the host's name for each, the addresses of those that the domain lacks.
    """
    if not _is_x86(topology.domain):
        return None
    places = {**planned, **{name: topology.address_of(d) for name, d in topology.devices.items()}}
    devices = [(at.switch if (at := places.get(n)) else None, each) for n, each in needed.items()]
    size, alignment = _least_space(topology, devices)
    space = _space(topology.domain, alignment)
    # What is smaller may go below 4 GiB.
    return (size, space) if size > max(space, GIB) else None


def plan_reserves(
    topology: Topology,
    needed: Mapping[str, Sequence[Bar]],
    spare_ports: int,
    reserve_gb: int | None,
) -> dict[int, dict[str, int]]:
    """Return, by controller index, what the root ports should reserve.

    Those are the ports of the host devices, and the last `spare_ports` free ones of each root bus.
    """
    domain = topology.domain
    own_reserves = re.search("(pref(32|64)|mem|io)-reserve", _qemu_arguments(domain))
    if own_reserves or not (topology.is_pcie and _is_x86(domain)):
        return {}
    held = {
        address.index: each
        for source, each in needed.items()
        if (address := topology.address_of(topology.devices[source]))
        and topology.buses[address.bus].model == PORT
    }
    ranked = [
        (rank, address.index)
        for root in topology.roots
        for rank, address in enumerate(reversed(topology.free_addresses(root)))
        if rank < spare_ports and topology.buses[address.bus].model == PORT
    ]
    space = _space(domain, GIB)
    if _is_uefi(domain):
        stated = _stated_aperture(domain)
        # OVMF enlarges its aperture only since 202211, and with few bits not on every CPU. Its age
        # is not known: count on that only if told to, or if the devices cannot work without it.
        enlarges = reserve_gb or (not stated and bars.exceed_default_aperture(needed.values()))
        if not enlarges or _address_bits(domain) <= bars.DEFAULT_ADDRESS_BITS:
            space = min(space, stated or bars.OVMF_DEFAULT_APERTURE)
    spares = [index for _, index in sorted(ranked)]
    return bars.reserves(list(needed.values()), held, spares, space, reserve_gb)


def with_reserves(xml: str, reserves: Mapping[int, Mapping[str, int]]) -> str:
    """Return a definition that libvirt wrote, with these reserves in the place of earlier ones.

    libvirt passes them on as overrides, which name a port by its alias. A port is left as it is if
    someone else has named it, refers to it or gave it a reserve, or if its model cannot reserve.
    """
    overrides: list[str] = []

    def with_alias(found: re.Match[str]) -> str:
        index, alias = int(found[1]), f"<alias name='{_ALIAS_PREFIX}{found[1]}'/>"
        port = re.sub(rf"\s*{alias}", "", found[0])
        # A <qemu:commandline> or <qemu:override> may use the name that libvirt gives the port.
        theirs = re.search("<alias|memReserve", port) or re.search(rf"\bpci\.{index}\b", tail)
        if index not in reserves or theirs or "ioh3420" in port:
            return port
        overrides.append(_override(f"{_ALIAS_PREFIX}{index}", reserves[index]))
        return port.replace("</controller>", f"{alias}</controller>")

    # Only within <metadata> is there markup that libvirt did not write.
    head, end, tail = xml.rpartition("</metadata>")
    tail = _PORT_XML.sub(with_alias, _OVERRIDE_XML.sub("", tail))
    if overrides:
        if "</qemu:override>" not in tail:
            empty = f"<qemu:override xmlns:qemu='{QEMU_NAMESPACE}'></qemu:override>"
            tail = tail.replace("</domain>", f"{empty}</domain>")
        tail = tail.replace("</qemu:override>", f"{''.join(overrides)}</qemu:override>")
    return head + end + tail


def read_reserves(domain: Element) -> dict[int, dict[str, int]]:
    """Return, by controller index, the reserves that `with_reserves` has written."""
    return {
        int(alias.removeprefix(_ALIAS_PREFIX)): {
            each.attrib["name"]: int(each.attrib["value"]) for each in device.iterfind("*/*")
        }
        for device in domain.iterfind(f"{{{QEMU_NAMESPACE}}}override/*")
        if re.fullmatch(rf"{_ALIAS_PREFIX}[0-9]+", alias := device.get("alias", ""))
    }


def _override(alias: str, properties: Mapping[str, int]) -> str:
    device = Element("qemu:device", alias=alias)
    frontend = SubElement(device, "qemu:frontend")
    for name, size in properties.items():
        SubElement(frontend, "qemu:property", name=name, type="unsigned", value=str(size))
    return device_xml.to_xml(device)


def _least_space(
    topology: Topology, devices: Sequence[tuple[Switch | None, Sequence[Bar]]]
) -> tuple[int, int]:
    """Return a lower bound on the 64-bit space that firmware takes, and the alignment of that.

    A bridge's window is aligned to the largest BAR behind it, and SeaBIOS also rounds its size up
    to that. So a switch whose other ports need a little takes as much again.
    """
    uefi, slack = _is_uefi(topology.domain), 0
    by_switch: dict[Switch | None, list[tuple[int, int]]] = {}
    for switch, each in devices:
        if sizes := [bar.size for bar in each if bar.high]:
            window = bars.align(sum(sizes), max(sizes)) if topology.is_pcie else sum(sizes)
            slack = max(slack, window - sum(sizes))
            by_switch.setdefault(switch, []).append((window, max(sizes)))
    total, alignment = -slack if uefi else 0, 1
    for switch, windows in by_switch.items():
        size, largest = sum(size for size, _ in windows), max(bar for _, bar in windows)
        if switch and not uefi:
            size = bars.align(size + (len(switch.ports) - len(windows)) * bars.MIB, largest)
        total, alignment = total + size, max(alignment, largest)
    return total, alignment


def _space(domain: Element, alignment: int) -> int:
    """Return the most that the domain's firmware can give 64-bit BARs of this alignment."""
    width = _address_bits(domain)
    # libvirt writes sizes in KiB.
    ram = 1024 * int(domain.findtext("maxMemory") or domain.findtext("memory") or 0)
    space = max(0, (1 << width) - bars.align(max(ram, 4 * GIB), alignment))
    if _is_uefi(domain):
        return min(space, max(bars.ovmf_aperture(width), _stated_aperture(domain)))
    return space


def _address_bits(domain: Element) -> int:
    """Return the width of the guest's physical addresses."""
    stated = domain.find("cpu/maxphysaddr")
    if stated is not None and stated.get("mode") == "emulate" and "bits" in stated.attrib:
        return int(stated.attrib["bits"])
    if found := re.search(r"(?<!-)phys-bits=([0-9]+)", _qemu_arguments(domain)):
        return int(found[1])
    host_cpu = any(
        domain.find(f"cpu[@mode='{mode}']") is not None for mode in ("host-passthrough", "maximum")
    )
    # Red Hat's machine types, and Ubuntu's -hpb ones, have the host's width by default.
    machine = domain.find("os/type")
    by_machine = machine is not None and re.search("rhel|-hpb", machine.get("machine", ""))
    by_hand = re.search(r"host-phys-bits|-cpu (host|max)\b", _qemu_arguments(domain))
    if domain.get("type") == "kvm" and (stated is not None or host_cpu or by_machine or by_hand):
        limit = None if stated is None else stated.get("limit")
        return min(bars.host_address_bits(), int(limit or 64))
    return bars.DEFAULT_ADDRESS_BITS


def _stated_aperture(domain: Element) -> int:
    """Return the size that the domain tells OVMF to give 64-bit BARs, or 0."""
    found = re.search(r"X-PciMmio64Mb,string=([0-9]+)", _qemu_arguments(domain))
    return int(found[1]) * bars.MIB if found else 0


def _qemu_arguments(domain: Element) -> str:
    arguments = domain.iterfind(f"{{{QEMU_NAMESPACE}}}commandline/{{{QEMU_NAMESPACE}}}arg")
    return " ".join(each.get("value", "") for each in arguments)


def _is_x86(domain: Element) -> bool:
    return domain.find("os/type[@arch='x86_64']") is not None


def _is_uefi(domain: Element) -> bool:
    paths = ("os[@firmware='efi']", "os/loader[@type='pflash']")
    by_name = re.search("ovmf|edk2", domain.findtext("os/loader", ""), re.I)
    return bool(by_name) or any(domain.find(path) is not None for path in paths)
