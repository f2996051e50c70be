"""The routes that only accel-kube calls. They are not part of the public client."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from accel import codec
from accel.client.client import Client
from accel.client.types import Offer


@dataclass(frozen=True, kw_only=True)
class SupplyDemand:
    """What a pending pod or claim asks of one host. An empty filter allows any."""

    key: str
    amount: int = 1
    offers: Sequence[str] = ()
    resource_class: str | None = None
    traits: Sequence[str] = ()
    deployables: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class SupplyAnswer:
    key: str
    state: str
    reason: str | None


@dataclass(frozen=True, kw_only=True)
class SupplyOffer(Offer):
    sold_memory_mb: int | None = None
    partitioning: str = "none"


@dataclass(frozen=True, kw_only=True)
class SupplyDeployable:
    """A deployable. `offers` is what Kubernetes may have of it now."""

    uuid: str
    name: str
    address: str
    numa_node: int | None
    unavailable: str | None
    scheduler: str | None
    state: str
    serial: int
    offers: Sequence[SupplyOffer]
    possible: Sequence[SupplyOffer]
    held_back: bool = False
    product_name: str | None = None
    pci_path: Sequence[str] = ()
    islands: Mapping[str, str] = field(default_factory=dict)
    partitions: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class HostSupply:
    hostname: str
    deployables: Sequence[SupplyDeployable]
    demands: Sequence[SupplyAnswer]


class SupplyClient(Client):
    def transfer(self, bindings: Collection[str], project_id: str) -> None:
        """Give Kubernetes' bindings to a project, all or none. Repeating it changes nothing."""
        body = {"bindings": sorted(bindings), "project_id": project_id}
        self._api.send("POST", ["transfers"], body)

    def supply(
        self,
        hostname: str,
        demands: Sequence[SupplyDemand] = (),
        *,
        withdrawn: Mapping[str, int] | None = None,
        kept: Mapping[str, int] | None = None,
        retire: bool = False,
    ) -> HostSupply:
        """Send all of a node's demands, and return what its host offers Kubernetes.

        `withdrawn` and `kept` answer pending changes of type, with each deployable's serial.
        `retire` says that the node has gone.
        """
        answers = {"withdrawn": dict(withdrawn or {}), "kept": dict(kept or {})}
        body = {"demands": [codec.dump(each) for each in demands], "retire": retire, **answers}
        return self._api.parse(HostSupply, self._api.send("PUT", ["supply", hostname], body))
