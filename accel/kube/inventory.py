"""What this host offers to Kubernetes, and the names and attributes of the devices advertised."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice

from accel.client import Offer
from accel.client.kube_supply import HostSupply, SupplyDeployable, SupplyOffer
from accel.kube.errors import KubeError
from accel.kube.settings import DRIVER, KUBERNETES, Settings
from accel.model import topology
from accel.model.hardware import UNLIMITED
from accel.model.profiles import CARD_CLASSES
from accel.model.topology import Partitioning

# Kubernetes' limits. An unlimited offer fills one slice, which is more than a node has pods.
MAX_SLICE_DEVICES = 128
MAX_ATTRIBUTES = 32
"""With the capacities."""
TRAIT_DOMAIN = f"trait.{DRIVER}"
PCIE_ROOT = "resource.kubernetes.io/pcieRoot"
MEMORY = f"{DRIVER}/memory"


def partition_attribute(size: int) -> str:
    """Return the attribute that names a device's partition of this many devices."""
    return f"{DRIVER}/partition{size}"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def shorten(text: str, max_bytes: int) -> str:
    """Return the text if it fits, and otherwise its beginning followed by a hash of the whole."""
    if len(text.encode()) <= max_bytes:
        return text
    return f"{text.encode()[: max_bytes - 9].decode(errors='ignore')}_{short_hash(text)}"


def group_name_of(device_name: str) -> str:
    """Return the name of the DeviceGroup that an advertised device belongs to."""
    return device_name.rpartition("-")[0]


@dataclass(frozen=True)
class DeviceGroup:
    """The units of one offer on one deployable. They are advertised as devices named GROUP-N."""

    deployable: SupplyDeployable
    offer: SupplyOffer
    resource: str
    """The device plugin's resource that advertises them, or DRA."""
    supplied: bool
    """False if the deployable would have to be retyped to provide the offer."""
    withheld: str | None = None
    """Why no further pod may have one of its units."""

    @cached_property
    def name(self) -> str:
        """A stable DNS label, made of the card's address, the offer's name and a hash."""
        words = f"{self.deployable.address}-{self.offer.name}".lower()
        readable = re.sub(r"[^a-z0-9]+", "-", words)[:48].strip("-")
        return f"{readable}-{short_hash(f'{self.deployable.name} {self.offer.name}')}".lstrip("-")

    @property
    def is_open(self) -> bool:
        """Whether its free units may be advertised."""
        is_kept = self.withheld or self.deployable.held_back
        return self.supplied and self.deployable.state == "open" and not is_kept

    @property
    def is_withdrawn(self) -> bool:
        """Whether Kubernetes has the deployable's free part as another type, or it is retyping."""
        is_offered = self.supplied and self.deployable.state == "open"
        return self.deployable.scheduler == KUBERNETES and not is_offered

    @property
    def is_partitioned(self) -> bool:
        """Whether the units that one claim or container gets must be bound together."""
        return self.offer.partitioning != Partitioning.NONE

    @property
    def islands(self) -> Mapping[str, str]:
        """Its units' islands, by kind of link. A share of a card cannot use the links."""
        return self.deployable.islands if self.offer.resource_class in CARD_CLASSES else {}

    def device_names(self, in_use: Mapping[str, str]) -> list[str]:
        """Return the names to advertise: those in use, and the free ones if the group is open.

        `in_use` gives, for each device name in use on the node, the resource that has it.
        """
        taken = [name for name in in_use if group_name_of(name) == self.name]
        names = [name for name in taken if in_use[name] == self.resource]
        if self.is_open:
            total = MAX_SLICE_DEVICES if self.offer.total >= UNLIMITED // 2 else self.offer.total
            numbered = (f"{self.name}-{number}" for number in count())
            free = (name for name in numbered if name not in in_use)
            names += islice(free, max(0, total - len(taken)))
        return sorted(names)

    @cached_property
    def attributes(self) -> Mapping[str, str | int | bool]:
        """Return its devices' DRA attributes by qualified name, cut to Kubernetes' limits."""
        texts = {
            "resourceClass": self.offer.resource_class,
            "offer": self.offer.name,
            "handleType": self.offer.handle_type,
            "address": self.deployable.address,
            "deployable": self.deployable.name,
        }
        attributes: dict[str, str | int | bool] = {
            f"{DRIVER}/{name}": shorten(text, 64) for name, text in texts.items()
        }
        if self.deployable.numa_node is not None:
            attributes[f"{DRIVER}/numaNode"] = self.deployable.numa_node
        if self.offer.for_container:
            attributes[f"{DRIVER}/forContainer"] = True
        for trait in sorted(self.offer.traits)[: MAX_ATTRIBUTES - len(attributes)]:
            name = re.sub("^CUSTOM_(?=[A-Z])", "", trait)
            attributes[f"{TRAIT_DOMAIN}/{shorten(name, 32)}"] = True
        # These come last, so that they displace no trait that a claim relies on.
        optional: dict[str, str | int | None] = {
            "productName": shorten(self.deployable.product_name or "", 64),
            "displayName": shorten(self.offer.display_name, 64),
            "memoryMb": self.offer.memory_mb,
        }
        known = [(f"{DRIVER}/{name}", value) for name, value in optional.items() if value]
        known += self._location_attributes().items()
        return attributes | dict(known[: MAX_ATTRIBUTES - len(attributes)])

    @property
    def capacities_mb(self) -> Mapping[str, int]:
        """Its devices' DRA capacities by qualified name, in MiB, if the attributes leave room."""
        memory = self.offer.sold_memory_mb
        return {MEMORY: memory} if memory and len(self.attributes) < MAX_ATTRIBUTES else {}

    def _location_attributes(self) -> dict[str, str]:
        """Return the attributes that close devices have in common, for `matchAttribute`."""
        card, found = self.deployable, {}
        if card.pci_path:
            found[PCIE_ROOT] = card.pci_path[0]
        if switches := topology.switches(card.pci_path):
            found[f"{DRIVER}/pcieSwitch"] = switches[0]
        for kind in sorted(self.islands.keys() & {topology.NVLINK, topology.XGMI}):
            found[f"{DRIVER}/{kind}Island"] = self.islands[kind]
        for name, members in sorted(card.partitions.items()) if self.is_partitioned else ():
            if len(members) > 1:
                found.setdefault(partition_attribute(len(members)), name)
        return {name: shorten(text, 64) for name, text in found.items()}


def require_partition(groups: Sequence[DeviceGroup]) -> None:
    """Raise KubeError if one binding's cards must be exactly one partition, and are not."""
    addresses = sorted(group.deployable.address for group in groups)
    partitions = groups[0].deployable.partitions.values()
    is_required = groups[0].offer.partitioning == Partitioning.REQUIRED
    if not is_required or addresses in map(sorted, partitions):
        return
    sizes = sorted({len(members) for members in partitions})
    advice = f"Ask for a number of devices that one has: {', '.join(map(str, sizes)) or 'none'}."
    if len(addresses) in sizes:
        advice = f"Use a claim with matchAttribute: {partition_attribute(len(addresses))}."
    raise KubeError(
        f"Devices that go together must be exactly one partition here, and {', '.join(addresses)} "
        f"are not. {advice}"
    )


class NodeInventory:
    """The node's device groups, as accel last gave them. They are kept through an outage."""

    def __init__(self, settings: Settings, why_withheld: Callable[[Offer], str | None]) -> None:
        self._settings = settings
        self._why_withheld = why_withheld
        self.groups: Sequence[DeviceGroup] | None = None
        """None until accel has answered once."""
        self.retyping: Sequence[SupplyDeployable] = ()
        """The deployables that accel wants back, for another type or for Nova."""
        self.outage: str | None = "accel has not answered yet"
        """Why the last call to accel failed, if it did."""

    def update(self, supply: HostSupply) -> None:
        """Replace the inventory with accel's latest answer."""
        self.groups = [group for each in supply.deployables for group in self._groups_of(each)]
        self.retyping = [each for each in supply.deployables if each.state == "draining"]
        self.outage = None

    def require_groups(self) -> Sequence[DeviceGroup]:
        """Return the device groups. Raise KubeError if accel has never answered."""
        if self.groups is None:
            raise KubeError(f"The devices of this node are not known: {self.outage}")
        return self.groups

    def group_for_new_owner(self, name: str, resource: str) -> DeviceGroup:
        """Return the named device's group. Raise KubeError if it is unknown or withheld."""
        for group in self.require_groups():
            if group.name == group_name_of(name) and group.resource == resource:
                if group.withheld:
                    raise KubeError(f"Device {name} is withheld: {group.withheld}.")
                return group
        node = self._settings.node
        raise KubeError(f"Node {node} has no device {name!r} in {resource or DRIVER}.")

    def split_into_bindings(self, names: Iterable[str]) -> list[list[str]]:
        """Return one owner's devices by binding: each alone, but an offer's partition together."""
        offers = {each.name: each.offer.name for each in self.groups or () if each.is_partitioned}
        found: dict[str, list[str]] = {}
        for name in names:
            found.setdefault(offers.get(group_name_of(name), name), []).append(name)
        return list(found.values())

    def is_withdrawn(self, name: str) -> bool:
        """Return whether the named device is of a type that its deployable has ceased to offer."""
        groups = self.groups or ()
        return any(each.name == group_name_of(name) and each.is_withdrawn for each in groups)

    def _groups_of(self, deployable: SupplyDeployable) -> Iterable[DeviceGroup]:
        """Yield a group for each offer that the deployable has or could have, if it is served."""
        possible = {offer.name: offer for offer in deployable.possible}
        supplied = {offer.name: offer for offer in deployable.offers}
        for name, offer in (possible | supplied).items():
            resource = self._settings.resource_for(offer)
            if resource is not None:
                withheld = self._why_withheld(offer)
                yield DeviceGroup(deployable, offer, resource, name in supplied, withheld)
