"""Virtual PCIe switches: which devices share one, and how the guest numbers its buses.

NCCL uses peer-to-peer DMA only between devices that meet below a host bridge, so a guest has to
see the switches that its devices share on the host.
"""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, takewhile
from typing import NamedTuple, Self

from accel.client import Van
from accel.model import topology

LOG = logging.getLogger(__name__)

PORT, NESTED, END = "p", "u", "e"
# A switch cannot grow without renumbering the buses after it, so it has ports for later binds.
SPARE_PORTS = 2
_SLOTS = 32


class Bridge(NamedTuple):
    """An upstream or downstream port. It is in `slot` of bus `parent`, and leads to `bus`."""

    upstream: bool
    parent: int
    slot: int
    bus: int


@dataclass(frozen=True, order=True)
class Switch:
    """A virtual switch below the root port that leads to `bus`.

    `shape` lists its downstream ports: `p` is one for a device, and `u`...`e` one that leads to a
    further switch. Each stored address has both fields, so any one of them rebuilds the switch.
    """

    bus: int
    shape: str

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Read what `str` gives, such as 05-uppeuppepp. Return None for other text."""
        found = re.fullmatch(r"([0-9a-f]{2})-([pue]{1,200})", text)
        if not found:
            return None
        depths = list(accumulate((each == NESTED) - (each == END) for each in found[2]))
        return cls(int(found[1], 16), found[2]) if min(depths) == 0 == depths[-1] else None

    @cached_property
    def bridges(self) -> list[Bridge]:
        """Its ports, in the depth-first order in which firmware numbers their buses."""
        made, inside = [Bridge(True, self.bus, 0, self.bus + 1)], [self.bus + 1]
        for letter in self.shape:
            if letter == END:
                inside.pop()
                continue
            slot = sum(each.parent == inside[-1] for each in made)
            made.append(Bridge(False, inside[-1], slot, made[-1].bus + 1))
            if letter == NESTED:
                made.append(Bridge(True, made[-1].bus, 0, made[-1].bus + 1))
                inside.append(made[-1].bus)
        return made

    @property
    def size(self) -> int:
        """How many bus numbers it takes, with that of its root port."""
        return 1 + len(self.bridges)

    @property
    def ports(self) -> list["Port"]:
        """The downstream ports that take a device."""
        parents = {each.parent for each in self.bridges}
        return [Port(self, each.bus) for each in self.bridges if each.bus not in parents]

    def __str__(self) -> str:
        return f"{self.bus:02x}-{self.shape}"


class Port(NamedTuple):
    """The downstream port of a virtual switch that leads to `bus`."""

    switch: Switch
    bus: int

    @property
    def path(self) -> list[int]:
        """The buses above it, top down."""
        parents = {each.bus: each.parent for each in self.switch.bridges}
        path = [self.bus]
        while path[0] in parents:
            path.insert(0, parents[path[0]])
        return path[:-1]


def any_behind_switch(vans: Iterable[Van]) -> bool:
    """Return whether the device of any of the VANs is behind a PCIe switch of its host."""
    return any(map(_host_switches, vans))


def choose_ports(
    vans: Sequence[Van],
    held: Mapping[str, Port | None],
    free: Iterable[Port],
    add_switch: Callable[[str, Van], Switch | None],
    fits: Callable[[Van, Port], bool] = lambda van, port: True,
) -> dict[str, Port]:
    """Return, by UUID, a port for each VAN that is behind a host switch and has no address yet.

    `held` has the VANs with an address, and its port if it is behind a virtual switch. A VAN joins
    the nearest of those. The rest take an empty switch of their shape, or one from `add_switch`.
    """
    free = sorted(free)
    chosen: dict[str, Port] = {}
    for group in _by_host_switch(vans):
        peers = [(van, port) for van in group if (port := held.get(van.uuid))]
        left = []
        for van in (each for each in group if each.uuid not in held):
            if port := _nearest_port(van, peers, [each for each in free if fits(van, each)]):
                chosen[van.uuid] = port
                free.remove(port)
            else:
                left.append(van)
        if not left:
            continue
        shape, ordered = _arrange(left, 1, SPARE_PORTS)
        empty = (
            switch
            for switch, _ in free
            if switch.shape == shape
            and set(switch.ports) <= set(free)
            and all(map(fits, ordered, switch.ports))
        )
        if switch := next(empty, None) or add_switch(shape, left[0]):
            chosen.update(zip((van.uuid for van in ordered), switch.ports, strict=False))
            free = [port for port in free if port.switch != switch]
    return chosen


def warn_if_apart(guest: str, vans: Sequence[Van], ports: Mapping[str, Port | None]) -> None:
    """Log a warning for each host switch whose VANs do not share a virtual one."""
    for group in _by_host_switch(vans):
        seen = {port.switch if (port := ports.get(van.uuid)) else van.uuid for van in group}
        if len(seen) > 1:
            LOG.warning(
                "VANs %s share a PCIe switch on the host but not in guest %r, which may not use "
                "peer-to-peer DMA between them. To change that, stop the guest, detach them, and "
                "attach or render with --readdress.",
                ", ".join(van.uuid for van in group),
                guest,
            )


def _host_switches(van: Van) -> Sequence[str]:
    return topology.switches(van.pci_path)


def _by_host_switch(vans: Iterable[Van]) -> list[list[Van]]:
    """Group the VANs that are behind a host switch by the topmost one."""
    return _split([van for van in vans if _host_switches(van)], 0)


def _split(vans: Iterable[Van], depth: int) -> list[list[Van]]:
    """Group the VANs by their host switch at this depth. One that has none there is alone."""
    groups: dict[str, list[Van]] = {}
    for van in vans:
        above = _host_switches(van)
        groups.setdefault(above[depth] if depth < len(above) else van.uuid, []).append(van)
    return list(groups.values())


def _arrange(vans: Sequence[Van], depth: int, spares: int = 0) -> tuple[str, list[Van]]:
    """Return the shape of a switch for the VANs, and the VANs in the order of its ports.

    A host switch at `depth` or below is shown only if it sets some of them apart from the rest.
    """
    groups = _split(vans, depth)
    if len(groups) == 1 and len(vans) > 1:
        return _arrange(vans, depth + 1, spares)
    parts, ordered = [], []
    for group in groups:
        shape, members = _arrange(group, depth + 1) if len(group) > 1 else ("", group)
        parts.append(NESTED + shape + END if shape else PORT)
        ordered += members
    parts += [PORT] * spares
    while len(parts) > _SLOTS:
        parts[-_SLOTS:] = [NESTED + "".join(parts[-_SLOTS:]) + END]
    return "".join(parts), ordered


def _nearest_port(van: Van, peers: Sequence[tuple[Van, Port]], free: Sequence[Port]) -> Port | None:
    """Return the free port nearest to the peer that is nearest on the host, if there is one."""
    options = (
        (-_common(_host_switches(van), _host_switches(peer)), -_common(at.path, port.path), port)
        for peer, at in peers
        for port in free
        if port.switch == at.switch
    )
    return min(options, default=(0, 0, None))[2]


def _common(one: Iterable[object], other: Iterable[object]) -> int:
    """Return the length of two paths' common start."""
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))
