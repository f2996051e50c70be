"""Attach handles: all that a hypervisor needs to know of a unit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

PCI = "PCI"
MDEV = "MDEV"
DEVICE_NODE = "DEVICE_NODE"
CPUSET = "CPUSET"
TEST_PCI = "TEST_PCI"

SHARED = {"shared": "yes"}
"""In the details of a handle that other units may have too, such as a pool's CPUs."""
COMPANIONS = "companions"
"""In the details of a PCI handle: other functions, by address and with commas between them, that
are on VFIO and must be attached with it."""
GPU_INSTANCE = "gpu_instance_id"
"""In the details of a slice's handle: its number on its GPU, by which monitoring tools name it."""


def is_shared(details: Mapping[str, str]) -> bool:
    """Return whether a handle's details say that other units may have the same hardware."""
    return SHARED.items() <= details.items()


@dataclass(frozen=True)
class Handle:
    """What a consumer needs in order to attach a unit: its type, and where it is.

    `info` has one shape for each type, and is Cyborg's `attach_handle_info`. `details` holds what
    Cyborg's shape has no room for.
    """

    type: str
    info: Mapping[str, str]
    details: Mapping[str, str] = field(default_factory=dict)


class PciAddress(NamedTuple):
    """A PCI address in its four parts.

    They are lower case and zero-padded, because Nova builds libvirt device names from them.
    """

    domain: str
    bus: str
    device: str
    function: str

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Read an address as the kernel spells it, or return None if the text is not one."""
        found = re.fullmatch(r"([0-9a-f]{4,8}):([0-9a-f]{2}):([0-9a-f]{2})\.([0-7])", text)
        return cls(*found.groups()) if found else None

    @classmethod
    def of(cls, info: Mapping[str, str]) -> Self:
        """Read a handle's fields, which other services may write unpadded or with 0x."""
        parts = zip(cls._fields, (4, 2, 2, 1), strict=True)
        return cls(*(f"{int(info[name], 16):0{width}x}" for name, width in parts))

    def __str__(self) -> str:
        return f"{self.domain}:{self.bus}:{self.device}.{self.function}"


def pci_handle(address: str, **details: str) -> Handle:
    """Return the handle of a PCI function. Raise ValueError if the address is not one."""
    parsed = PciAddress.parse(address)
    if parsed is None:
        raise ValueError(f"{address!r} is not a PCI address")
    return Handle(PCI, parsed._asdict(), details)


def mdev_handle(parent: str, mdev_type: str, **details: str) -> Handle:
    """Return the handle of an mdev. It has no UUID, because the mdev's is the VAN's."""
    address = PciAddress.parse(parent)
    where = address._asdict() if address else {"parent": parent}
    return Handle(MDEV, {**where, "asked_type": mdev_type}, details)
