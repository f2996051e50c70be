"""Builds and draws a host's PCIe tree, link islands and partitions."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from accel.client import Deployable, Device, Partition, Van
from accel.errors import escape_unprintable
from accel.model import topology

LINK_NAMES = {topology.NVLINK: "NVLink", topology.XGMI: "xGMI"}
NARROWEST_TEXT = 40


@dataclass
class Node:
    """A NUMA node, a root complex, a switch or a device."""

    kind: str
    name: str | None
    """A number or an address. A switch's is that of its upstream port."""
    children: list["Node"] = field(default_factory=list)


@dataclass(kw_only=True)
class DeviceNode(Node):
    uuid: str
    product: str
    state: str
    vans: Sequence[Van]
    """Those that the caller may see."""


@dataclass
class HostTopology:
    tree: list[Node]
    islands: list[topology.Island]
    partitions: list[Partition]


def build(
    devices: Sequence[Device], deployables: Sequence[Deployable], vans: Sequence[Van]
) -> HostTopology:
    """Arrange one host's devices by NUMA node, root complex and switch."""
    host = Node("host", None)
    for device in sorted(devices, key=_tree_order):
        parent = host
        for key in _ancestors(device):
            child = next((c for c in parent.children if (c.kind, c.name) == key), None)
            if child is None:
                parent.children.append(child := Node(*key))
            parent = child
        parts = {each.uuid: each for each in deployables if each.device_uuid == device.uuid}
        held = [van for van in vans if van.deployable_uuid in parts]
        parent.children.append(
            DeviceNode(
                "device",
                device.address,
                uuid=device.uuid,
                product=device.product_name or f"{device.vendor} {device.model}",
                state=_state(device, list(parts.values()), held),
                vans=held,
            )
        )
    locations = (
        topology.Location(d.address, links=tuple(topology.Link(**vars(e)) for e in d.peer_links))
        for d in devices
    )
    partitions = {(p.name, *p.members): p for device in devices for p in device.partitions}
    by_size = sorted(partitions.values(), key=lambda p: (-len(p.members), len(p.name), p.name))
    return HostTopology(host.children, topology.islands(locations), by_size)


def draw(host: HostTopology) -> Iterator[str]:
    """Yield the lines of the tree, and then those of the islands and the partitions."""
    if not host.tree:
        yield "It has no devices."
    for node in host.tree:
        yield from _draw_node(node, "", "")
    for island in host.islands:
        kind = LINK_NAMES.get(island.kind, island.kind)
        how = "through switches" if island.switched else "linked directly"
        yield ""
        yield from _wrap(f"{kind} island of {len(island.members)}, {how}:", "", "  ")
        yield from _wrap(" ".join(island.members), "  ", "  ")
    if host.partitions:
        yield from ("", "Partitions:")
    width = min(max((len(each.name) for each in host.partitions), default=0), NARROWEST_TEXT // 2)
    for each in host.partitions:
        yield from _wrap(f"{each.name:{width}}  {' '.join(each.members)}", "  ", " " * (width + 4))


def _tree_order(device: Device) -> tuple[object, ...]:
    return device.numa_node is None, device.numa_node, [*device.pci_path, device.address]


def _ancestors(device: Device) -> Iterator[tuple[str, str | None]]:
    """Yield the kind and the name of each node above the device."""
    yield "numa_node", None if device.numa_node is None else str(device.numa_node)
    if device.pci_path:
        yield "root_complex", device.pci_path[0]
    yield from (("switch", each) for each in topology.switches(device.pci_path))


def _state(device: Device, parts: Sequence[Deployable], vans: Sequence[Van]) -> str:
    """Return a word for the device's use. Other projects' units show only as missing room."""
    if device.missing:
        return "missing"
    if vans:
        return "in use"
    if any(each.foreign for each in parts):
        return "held by other software"
    offers = [offer for each in parts if not each.unavailable for offer in each.offers]
    if not offers:
        return "unavailable"
    return "free" if all(offer.free == offer.total for offer in offers) else "in use"


def _draw_node(node: Node, first: str, rest: str) -> Iterator[str]:
    """Yield a subtree's lines. `first` begins its first line, and `rest` the others."""
    if isinstance(node, DeviceNode):
        yield from _wrap(f"{node.name}  {node.product}  ({node.state})", first, f"{rest}  ")
        for text, count in Counter(map(_holder, node.vans)).items():
            yield from _wrap(text if count == 1 else f"{text} x{count}", f"{rest}  ", f"{rest}    ")
        return
    label = node.kind.replace("_", " ").replace("numa", "NUMA")
    yield from _wrap(f"No {label}" if node.name is None else f"{label} {node.name}", first, rest)
    for child in node.children:
        branch, trunk = ("`- ", "   ") if child is node.children[-1] else ("|- ", "|  ")
        yield from _draw_node(child, rest + branch, rest + trunk)


def _holder(van: Van) -> str:
    """Say who has a unit, and what it is unless it is the whole device."""
    words = [f"instance {van.instance_uuid}" if van.instance_uuid else "no instance"]
    if van.label != van.product_name:
        words.append(van.label)
    if van.partition:
        words.append(f"partition {van.partition}")
    if van.state != "Ready":
        words.append(van.state)
    return ", ".join(words)


def _wrap(text: str, first: str, rest: str) -> list[str]:
    """Escape the text and wrap it to the terminal, without breaking an address or a UUID."""
    return textwrap.wrap(
        escape_unprintable(text),
        max(shutil.get_terminal_size().columns, len(rest) + NARROWEST_TEXT),
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
