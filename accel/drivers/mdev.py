"""Any parent of mediated devices. The requested type is created on demand."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from oslo_config import cfg

from accel.drivers import pci
from accel.drivers.base import Driver, DriverError, InUse, Missing, Unsuitable, trait
from accel.model.handles import MDEV, Handle, mdev_handle
from accel.model.hardware import Deployable, Device, Holding, Offer, Place, Unit

PARENTS = "/sys/class/mdev_bus"
MDEVS = "/sys/bus/mdev/devices"
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
DISPLAY_CLASS = "03"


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
        path = f"{PARENTS}/{address}"
        if not self.host.exists(path):
            raise Missing(f"{address} is not a parent of mediated devices now")
        if not _allows(self.conf.mdev.parents, address):
            raise Unsuitable("it is not in [mdev] parents")
        live = self._mdevs(address)
        known = last.deployables[0].counters if last else {}
        totals = {
            kind: self._total(address, kind, Counter(live.values()), known.get(kind))
            for kind in self.host.names(f"{path}/mdev_supported_types")
        }
        offers = [
            self._offer(address, kind)
            for kind in sorted(totals, key=lambda kind: -totals[kind])
            if _allows(self.conf.mdev.types, kind, self._attribute(address, kind, "name"))
        ]
        if not offers:
            raise Unsuitable(
                "none of its types is in [mdev] types" if totals else "it has no types"
            )
        for unit in ours:
            live.pop(unit.uuid, None)
        deployable = Deployable(
            name=f"{self.conf.host}_{address}",
            offers=tuple(offers),
            counters=totals,
            foreign=tuple(Holding(uuid, _place(kind)) for uuid, kind in live.items()),
        )
        vendor, product, kind = (
            (self.host.optional(f"{path}/{name}") or "").lower().removeprefix("0x")
            for name in ("vendor", "device", "class")
        )
        return Device(
            address=address,
            type="GPU" if kind.startswith(DISPLAY_CLASS) else "MDEV",
            vendor=vendor or "unknown",
            model=product or address,
            numa_node=pci.numa_node(self.host, path),
            board_info={"product_id": product, "class": kind} if product else {},
            deployables=(deployable,),
        )

    def prepare(self, address: str, unit: Unit) -> Handle:
        kind = unit.place.offer
        if not self.verify(address, unit):
            if self.host.exists(f"{MDEVS}/{unit.uuid}"):
                raise DriverError(f"mdev {unit.uuid} exists with another type or parent")
            if not int(self.host.read(f"{_type_path(address, kind)}/available_instances")):
                raise DriverError(f"{address} has no {kind} instance left")
            self.host.write(f"{_type_path(address, kind)}/create", unit.uuid)
            if not self.verify(address, unit):
                raise DriverError(f"{address} accepted the request for {kind} but made nothing")
        model = self._attribute(address, kind, "device_api") or pci.VFIO
        return mdev_handle(address, kind, model=model)

    def locate(self, address: str, deployable: Deployable, handle: Handle) -> Place:
        if handle.type != MDEV:
            raise DriverError(f"it is a {handle.type} handle, and {address} is offered as mdevs")
        return _place(handle.info["asked_type"])

    def verify(self, address: str, unit: Unit) -> bool:
        return self.host.exists(f"{_type_path(address, unit.place.offer)}/devices/{unit.uuid}")

    def release(self, address: str, unit: Unit) -> None:
        path = f"{PARENTS}/{address}/{unit.uuid}"
        if not self.host.exists(path):
            return
        # A removal that waits for a guest takes the mdev off the bus, but not off its parent.
        if not self.host.exists(f"{MDEVS}/{unit.uuid}"):
            raise InUse(f"the removal of mdev {unit.uuid} is waiting for its user to let go")
        pci.require_closed(self.host, path, f"mdev {unit.uuid}")
        self.host.write(f"{path}/remove", "1")
        if self.host.exists(path):
            raise DriverError(f"mdev {unit.uuid} is still there after its removal")

    def _mdevs(self, address: str) -> dict[str, str]:
        """The type of each mdev, by UUID. One that is being removed no longer shows its type."""
        path = f"{PARENTS}/{address}"
        return {
            name: self.host.link(f"{path}/{name}/mdev_type") or "mdev being removed"
            for name in self.host.names(path)
            if UUID.fullmatch(name)
        }

    def _total(self, address: str, kind: str, live: Counter[str], known: int | None) -> int:
        """How many of a type the parent holds when it has no others."""
        shown = int(self.host.read(f"{_type_path(address, kind)}/available_instances")) + live[kind]
        if live.keys() <= {kind}:
            return shown
        # Other types hide some or all of it for now.
        if known is not None:
            return max(shown, known)
        # On a VF, max_instance is that of the whole card.
        is_vf = self.host.link(f"{PARENTS}/{address}/physfn")
        stated = None if is_vf else self._description(address, kind).get("max_instance")
        return max(shown, int(stated or 1))

    def _offer(self, address: str, kind: str) -> Offer:
        described = self._description(address, kind)
        traits = [trait("mdev", kind)]
        if name := self._attribute(address, kind, "name"):
            traits.append(trait("mdev_name", name))
        if heads := described.get("num_heads"):
            traits.append(trait("vgpu_heads", heads))
        if megabytes := described.get("framebuffer"):
            traits.append(trait("vgpu_framebuffer", f"{megabytes}M"))
        return Offer(
            name=kind,
            resource_class="VGPU",
            handle_type=MDEV,
            traits=tuple(traits),
            mode=kind,
            draws={kind: 1},
        )

    def _description(self, address: str, kind: str) -> dict[str, str]:
        """Its numbers, from `key=value, ...` or from lines of `key: value`."""
        text = self._attribute(address, kind, "description")
        return dict(re.findall(r"(\w+)\s*[=:]\s*([0-9]+)", text))

    def _attribute(self, address: str, kind: str, name: str) -> str:
        return self.host.optional(f"{_type_path(address, kind)}/{name}") or ""


def _place(kind: str) -> Place:
    return Place(offer=kind, mode=kind, draws={kind: 1})


def _type_path(address: str, kind: str) -> str:
    return f"{PARENTS}/{address}/mdev_supported_types/{kind}"


def _allows(configured: Sequence[str], *names: str) -> bool:
    wanted = {entry.lower() for entry in configured if entry}
    return not wanted or any(name.lower() in wanted for name in names)
