"""Offers any parent of mediated devices, and creates an mdev of the requested type on demand."""

from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from oslo_config import cfg

from accel.drivers.contract.driver import Declined, Driver, DriverError, Missing
from accel.drivers.host_access import mdevctl, mdevs, pci
from accel.model.handles import MDEV, Handle
from accel.model.hardware import Deployable, Device, Holding, Offer, Place, Unit


class MdevDriver(Driver):
    """`mdev_driver`. Each type is a mode of its own, as sysfs does not say whether types mix."""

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
        return self.host.names(mdevs.PARENTS)

    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        parent = self._parent(address)
        path = parent.path
        if not self.host.exists(path):
            raise Missing(f"{address} is not a parent of mediated devices now")
        if not _is_allowed([_normalize_parent(each) for each in self.conf.mdev.parents], address):
            raise Declined("it is not in [mdev] parents")
        live = parent.mdevs()
        known = last.deployables[0].counters if last else {}
        totals = {
            kind: self._type_capacity(parent, kind, Counter(live.values()), known.get(kind))
            for kind in parent.types()
        }
        offers = [
            _type_offer(parent, kind, self._share_on_vf(parent, kind, totals[kind]))
            for kind in sorted(totals, key=lambda kind: -totals[kind])
            if _is_allowed(self.conf.mdev.types, kind, parent.attribute(kind, "name"))
        ]
        if not offers:
            raise Declined("none of its types is in [mdev] types" if totals else "it has no types")
        for unit in ours:
            live.pop(unit.uuid, None)
        deployable = Deployable(
            name=f"{self.conf.host}_{address}",
            offers=tuple(offers),
            counters=totals,
            foreign=tuple(Holding(uuid, _type_place(kind)) for uuid, kind in live.items()),
        )
        vendor, product, pci_class = (
            (self.host.read_optional(f"{path}/{name}") or "").lower().removeprefix("0x")
            for name in ("vendor", "device", "class")
        )
        return Device(
            address=address,
            type="GPU" if pci_class.startswith(pci.DISPLAY_CLASS) else "MDEV",
            vendor=vendor or "unknown",
            model=product or address,
            numa_node=pci.numa_node(self.host, path),
            board_info={"product_id": product, "class": pci_class} if product else {},
            deployables=(deployable,),
        )

    def prepare(self, address: str, unit: Unit) -> Handle:
        return self._parent(address).create(unit.place.offer, unit.uuid)

    def locate(self, address: str, deployable: Deployable, handle: Handle) -> Place:
        if handle.type != MDEV:
            raise DriverError(f"it is a {handle.type} handle, and {address} is offered as mdevs")
        return _type_place(handle.info["asked_type"])

    def verify(self, address: str, unit: Unit) -> bool:
        return self._parent(address).holds(unit.place.offer, unit.uuid)

    def require_unused(self, address: str, unit: Unit) -> None:
        self._parent(address).require_unused(unit.uuid)

    def release(self, address: str, unit: Unit) -> None:
        self._parent(address).remove(unit.uuid)
        mdevctl.undefine(self.host, unit.uuid)

    def _parent(self, address: str) -> mdevs.Parent:
        return mdevs.Parent(self.host, f"{mdevs.PARENTS}/{address}")

    def _share_on_vf(self, parent: mdevs.Parent, kind: str, capacity: int) -> float | None:
        """Return the part of its whole card that an mdev on a VF is, or None if on no VF."""
        if not self.host.link(f"{parent.path}/physfn"):
            return None
        vfs = int(self.host.read_optional(f"{parent.path}/physfn/sriov_numvfs") or 1)
        return 1 / max(1, parent.description(kind).get("max_instance", vfs * max(1, capacity)))

    def _type_capacity(
        self, parent: mdevs.Parent, kind: str, live: Counter[str], known: int | None
    ) -> int:
        """Return how many mdevs of a type the parent can hold when it has no others.

        `live` counts the existing mdevs by type, and `known` is the previous answer.
        """
        shown = parent.available(kind) + live[kind]
        if live.keys() <= {kind}:
            return shown
        # While mdevs of other types exist, sysfs shows less than the type's capacity.
        if known is not None:
            return max(shown, known)
        # On a VF, max_instance is that of the whole card.
        is_vf = self.host.link(f"{parent.path}/physfn")
        return max(shown, 1 if is_vf else parent.description(kind).get("max_instance", 1))


def _type_offer(parent: mdevs.Parent, kind: str, card_share: float | None) -> Offer:
    name, numbers = parent.attribute(kind, "name"), parent.description(kind)
    return Offer(
        name=kind,
        resource_class="VGPU",
        handle_type=MDEV,
        traits=tuple(
            mdevs.type_traits(kind, name, numbers.get("num_heads"), numbers.get("framebuffer"))
        ),
        mode=kind,
        draws={kind: 1},
        display_name=mdevs.display_name(name),
        memory_mb=numbers.get("framebuffer"),
        card_share=card_share,
    )


def _type_place(kind: str) -> Place:
    """Return the place that one mdev of this type takes."""
    return Place(offer=kind, mode=kind, draws={kind: 1})


def _normalize_parent(parent: str) -> str:
    """Return a configured parent's name as the kernel spells it."""
    try:
        return pci.normalize_address(parent)
    except ValueError:
        return parent  # A parent need not be a PCI device.


def _is_allowed(configured: Sequence[str], *names: str) -> bool:
    """Return whether an option's list is empty or has one of `names`, ignoring case."""
    wanted = {entry.lower() for entry in configured if entry}
    return not wanted or any(name.lower() in wanted for name in names)
