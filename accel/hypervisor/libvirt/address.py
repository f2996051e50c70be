"""A device's PCI address in a libvirt guest, and its text form, which the ledger stores."""

import re
from dataclasses import dataclass, field
from typing import Self

from accel.hypervisor.base import HypervisorError
from accel.hypervisor.switches import Port, Switch

_TEXT = re.compile(
    r"0000:([0-9a-f]{2}):([01][0-9a-f])\.([0-7])"
    r"(?:,index=([0-9]{1,3}))?(?:,expander=([0-9a-f]{2}))?(?:,node=([0-9]{1,4}))?"
    r"(?:,switch=(.+))?"
)


@dataclass(frozen=True, order=True)
class Address:
    """A PCI address as the guest sees it. The last four fields say how to rebuild its bus."""

    bus: int
    slot: int
    function: int
    index: int = field(compare=False)
    """The controller's index, which is what libvirt's XML calls the bus."""
    expander: int = field(default=0, compare=False)
    """The number of the root bus above it."""
    node: int | None = field(default=None, compare=False)
    """The guest NUMA node of that root bus."""
    switch: Switch | None = field(default=None, compare=False)
    """The virtual switch that it is behind."""

    @classmethod
    def parse(cls, text: str) -> Self:
        found = _TEXT.fullmatch(text)
        if not found or (found[7] and not Switch.parse(found[7])):
            raise HypervisorError(
                f"{text!r} is not an address of libvirt's; attach with the plugin that gave it, "
                "or delete the instance and bind again."
            )
        bus, slot, function, index, expander, node, switch = found.groups()
        return cls(
            int(bus, 16),
            int(slot, 16),
            int(function),
            int(index) if index else int(bus, 16),
            int(expander or "0", 16),
            int(node) if node else None,
            Switch.parse(switch or ""),
        )

    @property
    def pci(self) -> str:
        """The address as the guest shows it, such as 0000:05:00.0."""
        return f"0000:{self.bus:02x}:{self.slot:02x}.{self.function}"

    @property
    def port(self) -> Port | None:
        """The port of a virtual switch that it is behind, if any."""
        return Port(self.switch, self.bus) if self.switch else None

    def __str__(self) -> str:
        return (
            self.pci
            + (f",index={self.index}" if self.index != self.bus else "")
            + (f",expander={self.expander:02x}" if self.expander else "")
            + (f",node={self.node}" if self.node is not None else "")
            + (f",switch={self.switch}" if self.switch else "")
        )
