"""Any parent of mediated devices. The requested type is created on demand."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from oslo_config import cfg

from accel.drivers.contract.driver import Declined, Driver, DriverError, InUse, Missing, trait
from accel.drivers.contract.host import Host
from accel.drivers.host_access import mdevctl, pci
from accel.model.handles import MDEV, Handle, mdev_handle
from accel.model.hardware import Deployable, Device, Holding, Offer, Place, Unit

PARENTS = "/sys/class/mdev_bus"
MDEVS = "/sys/bus/mdev/devices"
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Parent:
    """The mdev interface of one device, for any driver."""

    def __init__(self, host: Host, path: str) -> None:
        self.host = host
        self.path = path
        self.address = path.rpartition("/")[2]

    def types(self) -> list[str]:
        return self.host.names(f"{self.path}/mdev_supported_types")

    def attribute(self, kind: str, name: str) -> str:
        return self.host.read_optional(f"{self._type_path(kind)}/{name}") or ""

    def description(self, kind: str) -> dict[str, int]:
        """Its numbers, from `key=value, ...` or from lines of `key: value`."""
        pairs = re.findall(r"(\w+)\s*[=:]\s*([0-9]+)", self.attribute(kind, "description"))
        return {key: int(value) for key, value in pairs}

    def available(self, kind: str) -> int:
        return int(self.host.read(f"{self._type_path(kind)}/available_instances"))

    def mdevs(self) -> dict[str, str]:
        """The type of each mdev, by UUID. One that is being removed no longer shows its type."""
        return {
            name: self.host.link(f"{self.path}/{name}/mdev_type") or "mdev being removed"
            for name in self.host.names(self.path)
            if UUID.fullmatch(name)
        }

    def holds(self, kind: str, uuid: str) -> bool:
        return self.host.exists(f"{self._type_path(kind)}/devices/{uuid}")

    def create(self, kind: str, uuid: str) -> Handle:
        if not self.holds(kind, uuid):
            if self.host.exists(f"{MDEVS}/{uuid}"):
                raise DriverError(f"mdev {uuid} exists with another type or parent")
            if not self.available(kind):
                raise DriverError(f"{self.address} has no {kind} instance left")
            self.host.write(f"{self._type_path(kind)}/create", uuid)
            if not self.holds(kind, uuid):
                raise DriverError(
                    f"{self.address} accepted the request for {kind} but made nothing"
                )
        return mdev_handle(self.address, kind, model=self.attribute(kind, "device_api") or pci.VFIO)

    def remove(self, uuid: str) -> None:
        path = f"{self.path}/{uuid}"
        if not self.host.exists(path):
            return
        # A removal that waits for a guest takes the mdev off the bus, but not off its parent.
        if not self.host.exists(f"{MDEVS}/{uuid}"):
            raise InUse(f"the removal of mdev {uuid} is waiting for its user to let go")
        pci.require_closed(self.host, path, f"mdev {uuid}")
        self.host.write(f"{path}/remove", "1")
        if self.host.exists(path):
            raise DriverError(f"mdev {uuid} is still there after its removal")

    def _type_path(self, kind: str) -> str:
        return f"{self.path}/mdev_supported_types/{kind}"


class MdevDriver(Driver):
    """sysfs does not say whether types mix, so each type is a mode of its own."""

    options: ClassVar = {
        "mdev": [
            cfg.ListOpt(
                "parents",
                default=[],
                help="The parents to offer, named as in /sys/class/mdev_bus. Empty means all.",
            ),
            cfg.ListOpt(
                "types",
                default=[],
                help="The types to offer, each by its directory or by the text of its name "
                "file. Empty means all.",
            ),
        ]
    }

    def scan(self) -> Sequence[str]:
        return self.host.names(PARENTS)

    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        parent = self._parent(address)
        path = parent.path
        if not self.host.exists(path):
            raise Missing(f"{address} is not a parent of mediated devices now")
        if not _allows([_spelling(each) for each in self.conf.mdev.parents], address):
            raise Declined("it is not in [mdev] parents")
        live = parent.mdevs()
        known = last.deployables[0].counters if last else {}
        totals = {
            kind: self._total(parent, kind, Counter(live.values()), known.get(kind))
            for kind in parent.types()
        }
        offers = [
            _offer(parent, kind)
            for kind in sorted(totals, key=lambda kind: -totals[kind])
            if _allows(self.conf.mdev.types, kind, parent.attribute(kind, "name"))
        ]
        if not offers:
            raise Declined("none of its types is in [mdev] types" if totals else "it has no types")
        for unit in ours:
            live.pop(unit.uuid, None)
        deployable = Deployable(
            name=f"{self.conf.host}_{address}",
            offers=tuple(offers),
            counters=totals,
            foreign=tuple(Holding(uuid, _place(kind)) for uuid, kind in live.items()),
        )
        vendor, product, kind = (
            (self.host.read_optional(f"{path}/{name}") or "").lower().removeprefix("0x")
            for name in ("vendor", "device", "class")
        )
        return Device(
            address=address,
            type="GPU" if kind.startswith(pci.DISPLAY_CLASS) else "MDEV",
            vendor=vendor or "unknown",
            model=product or address,
            numa_node=pci.numa_node(self.host, path),
            board_info={"product_id": product, "class": kind} if product else {},
            deployables=(deployable,),
        )

    def prepare(self, address: str, unit: Unit) -> Handle:
        return self._parent(address).create(unit.place.offer, unit.uuid)

    def locate(self, address: str, deployable: Deployable, handle: Handle) -> Place:
        if handle.type != MDEV:
            raise DriverError(f"it is a {handle.type} handle, and {address} is offered as mdevs")
        return _place(handle.info["asked_type"])

    def verify(self, address: str, unit: Unit) -> bool:
        return self._parent(address).holds(unit.place.offer, unit.uuid)

    def release(self, address: str, unit: Unit) -> None:
        self._parent(address).remove(unit.uuid)
        mdevctl.undefine(self.host, unit.uuid)

    def _parent(self, address: str) -> Parent:
        return Parent(self.host, f"{PARENTS}/{address}")

    def _total(self, parent: Parent, kind: str, live: Counter[str], known: int | None) -> int:
        """How many of a type the parent holds when it has no others."""
        shown = parent.available(kind) + live[kind]
        if live.keys() <= {kind}:
            return shown
        # Other types hide some or all of it for now.
        if known is not None:
            return max(shown, known)
        # On a VF, max_instance is that of the whole card.
        is_vf = self.host.link(f"{parent.path}/physfn")
        return max(shown, 1 if is_vf else parent.description(kind).get("max_instance", 1))


def type_traits(kind: str, name: str, heads: int | None, framebuffer_mb: int | None) -> list[str]:
    found = [trait("mdev", kind)]
    if name:
        found.append(trait("mdev_name", name))
    if heads is not None:
        found.append(trait("vgpu_heads", heads))
    if framebuffer_mb is not None:
        found.append(trait("vgpu_framebuffer", f"{framebuffer_mb}M"))
    return found


def display_name(name: str) -> str:
    """A type's name without NVIDIA's brand, as its guide lists them: "L40S-12Q"."""
    return name.removeprefix("NVIDIA ").removeprefix("GRID ")


def _offer(parent: Parent, kind: str) -> Offer:
    name, numbers = parent.attribute(kind, "name"), parent.description(kind)
    return Offer(
        name=kind,
        resource_class="VGPU",
        handle_type=MDEV,
        traits=tuple(type_traits(kind, name, numbers.get("num_heads"), numbers.get("framebuffer"))),
        mode=kind,
        draws={kind: 1},
        display_name=display_name(name),
        memory_mb=numbers.get("framebuffer"),
    )


def _place(kind: str) -> Place:
    return Place(offer=kind, mode=kind, draws={kind: 1})


def _spelling(parent: str) -> str:
    try:
        return pci.normalize_address(parent)
    except ValueError:
        return parent  # A parent need not be a PCI device.


def _allows(configured: Sequence[str], *names: str) -> bool:
    wanted = {entry.lower() for entry in configured if entry}
    return not wanted or any(name.lower() in wanted for name in names)
