"""What this host has for Kubernetes, and the names under which its units are advertised."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice

from accel.client import Offer
from accel.client.kube_supply import HostSupply, SupplyDeployable
from accel.kube.errors import KubeError
from accel.kube.settings import DRIVER, Settings
from accel.model.hardware import UNLIMITED

# More than a node has pods, by default, and as many as a ResourceSlice holds.
MAX_SLICE_DEVICES = 128
TRAITS = f"trait.{DRIVER}"
MAX_ATTRIBUTES = 32


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def shorten(text: str, length: int) -> str:
    """Kubernetes counts bytes."""
    if len(text.encode()) <= length:
        return text
    return f"{text.encode()[: length - 9].decode(errors='ignore')}_{short_hash(text)}"


def group_name_of(name: str) -> str:
    return name.rpartition("-")[0]


@dataclass(frozen=True)
class DeviceGroup:
    """One offer of one deployable. Its units are alike, so their names are only numbered."""

    deployable: SupplyDeployable
    offer: Offer
    route: str
    supplied: bool
    """False if it is only something that the deployable could become."""
    withheld: str | None = None
    """Why no further pod may have one of its units."""

    @cached_property
    def name(self) -> str:
        words = f"{self.deployable.address}-{self.offer.name}".lower()
        readable = re.sub(r"[^a-z0-9]+", "-", words)[:48].strip("-")
        return f"{readable}-{short_hash(f'{self.deployable.name} {self.offer.name}')}".lstrip("-")

    @property
    def open(self) -> bool:
        return self.supplied and self.deployable.state == "open" and not self.withheld

    def names(self, leased: Mapping[str, str]) -> list[str]:
        """Its units, those in use among them. `leased` has the route of each name in use."""
        taken = {name: route for name, route in leased.items() if group_name_of(name) == self.name}
        total = MAX_SLICE_DEVICES if self.offer.total >= UNLIMITED // 2 else self.offer.total
        unused = (name for n in count() if (name := f"{self.name}-{n}") not in taken)
        free = islice(unused, max(0, total - len(taken)) if self.open else 0)
        return sorted([*(name for name in taken if taken[name] == self.route), *free])

    def attributes(self) -> dict[str, str | int | bool]:
        """By qualified name. Kubernetes limits their number, names and values."""
        texts = {
            "resourceClass": self.offer.resource_class,
            "offer": self.offer.name,
            "handleType": self.offer.handle_type,
            "address": self.deployable.address,
            "deployable": self.deployable.name,
        }
        found: dict[str, str | int | bool] = {
            f"{DRIVER}/{name}": shorten(text, 64) for name, text in texts.items()
        }
        if self.deployable.numa_node is not None:
            found[f"{DRIVER}/numaNode"] = self.deployable.numa_node
        if self.offer.for_container:
            found[f"{DRIVER}/forContainer"] = True
        for trait in sorted(self.offer.traits)[: MAX_ATTRIBUTES - len(found)]:
            found[f"{TRAITS}/{shorten(re.sub('^CUSTOM_(?=[A-Z])', '', trait), 32)}"] = True
        # Last, so that they take the place of no trait on which a claim relies.
        described: dict[str, str | int | None] = {
            "productName": shorten(self.deployable.product_name or "", 64),
            "displayName": shorten(self.offer.display_name, 64),
            "memoryMb": self.offer.memory_mb,
        }
        known = [(f"{DRIVER}/{name}", value) for name, value in described.items() if value]
        return found | dict(known[: MAX_ATTRIBUTES - len(found)])


class NodeInventory:
    """accel's last answer. It is kept through an outage."""

    def __init__(self, settings: Settings, objection: Callable[[Offer], str | None]) -> None:
        self._settings = settings
        self._objection = objection
        self.kinds: Sequence[DeviceGroup] | None = None
        self.draining: Sequence[SupplyDeployable] = ()
        self.fault: str | None = "accel has not answered yet"

    def update(self, supply: HostSupply) -> None:
        self.kinds = [kind for each in supply.deployables for kind in self._kinds(each)]
        self.draining = [each for each in supply.deployables if each.state == "draining"]
        self.fault = None

    def known(self) -> Sequence[DeviceGroup]:
        if self.kinds is None:
            raise KubeError(f"The devices of this node are not known: {self.fault}")
        return self.kinds

    def kind(self, name: str, route: str) -> DeviceGroup:
        """For a new owner of the named unit."""
        for kind in self.known():
            if kind.name == group_name_of(name) and kind.route == route:
                if kind.withheld:
                    raise KubeError(f"Device {name} is withheld: {kind.withheld}.")
                return kind
        raise KubeError(f"Node {self._settings.node} has no device {name!r} in {route or DRIVER}.")

    def _kinds(self, deployable: SupplyDeployable) -> Iterable[DeviceGroup]:
        supplied = {offer.name: offer for offer in deployable.offers}
        for offer in ({each.name: each for each in deployable.possible} | supplied).values():
            if (route := self._settings.route(offer)) is not None:
                yield DeviceGroup(
                    deployable, offer, route, offer.name in supplied, self._objection(offer)
                )
