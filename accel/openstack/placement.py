"""A client of the Placement API."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accel.errors import Conflict
from accel.model.reporting.audit import ObservedProvider
from accel.model.supply.placement_inventory import Inventory
from accel.openstack.service import Service

# The first version in which a provider can be given another parent.
VERSION = "1.37"
MAX_CANDIDATES = 64
TRAITS_PER_QUERY = 25
"""With names of the greatest length, this keeps a URL within 8 KiB."""

Records = Mapping[str, Mapping[str, Any]]
"""Inventories as Placement has them, by class."""


@dataclass(frozen=True)
class ProviderSummary:
    uuid: str
    name: str
    generation: int
    parent: str | None


@dataclass(frozen=True)
class Consumer:
    has_allocations: bool
    project_id: str | None
    """Known only while it has allocations."""
    hosts: int = 0
    """On how many it has memory. A server has it on two during an evacuation."""


class Placement:
    """Reads and writes providers. A write raises Conflict if `generation` is out of date."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def providers(self, **filters: str) -> list[ProviderSummary]:
        """Return the providers that match Placement's filters, such as `name` or `in_tree`."""
        found = self._call("GET", "/resource_providers", _summarize_provider, params=filters)
        return list(found["resource_providers"])

    def create(self, uuid: str, name: str, parent: str) -> None:
        """Create a resource provider under a parent."""
        body = {"uuid": uuid, "name": name, "parent_provider_uuid": parent}
        self._call("POST", "/resource_providers", json=body)

    def set_parent(self, provider: ProviderSummary, parent: str) -> None:
        body = {"name": provider.name, "parent_provider_uuid": parent}
        self._call("PUT", f"/resource_providers/{provider.uuid}", json=body)

    def delete(self, uuid: str) -> None:
        """Delete a provider. Placement refuses while it has allocations or children."""
        self._call("DELETE", f"/resource_providers/{uuid}")

    def traits(self, uuid: str) -> tuple[set[str], int]:
        """Return a provider's traits and its generation."""
        found = self._call("GET", f"/resource_providers/{uuid}/traits")
        return set(found["traits"]), found["resource_provider_generation"]

    def set_traits(self, uuid: str, old: set[str], new: set[str], generation: int) -> int:
        """Replace a provider's traits unless they are unchanged, and return its generation."""
        if new == old:
            return generation
        self.create_traits(new - old)
        return self._replace(uuid, "traits", sorted(new), generation)

    def create_traits(self, names: Collection[str]) -> None:
        """Create those of these traits that are custom, and do not exist."""
        missing, listed = set(names), sorted(names)
        # One look is quicker than many writes that change nothing.
        for start in range(0, len(listed) if len(listed) > 2 else 0, TRAITS_PER_QUERY):
            query = {"name": f"in:{','.join(listed[start : start + TRAITS_PER_QUERY])}"}
            missing -= set(self._call("GET", "/traits", params=query).get("traits", ()))
        self._create_custom("traits", missing)

    def unused_traits(self, prefix: str) -> set[str]:
        """Return the traits with this prefix that no provider has."""
        query = {"name": f"startswith:{prefix}", "associated": "false"}
        listed = self._call("GET", "/traits", params=query).get("traits", ())
        # Placement takes an underscore in the prefix for any character.
        return {name for name in listed if name.startswith(prefix)}

    def delete_trait(self, name: str) -> None:
        """Delete a custom trait. Placement refuses while a provider has it."""
        self._call("DELETE", f"/traits/{name}")

    def find_room(self, groups: Sequence[Mapping[str, str]]) -> dict[frozenset[str], int]:
        """Return the candidates for a profile's groups as Nova reads them, by their providers.

        Each has the number of servers that fit in it. An unknown class or trait finds none.
        """
        query = {"limit": str(MAX_CANDIDATES), "group_policy": "none"}
        for number, group in enumerate(groups):
            keys = [(*key.partition(":")[::2], value) for key, value in group.items()]
            amounts = [f"{name}:{value}" for kind, name, value in keys if kind == "resources"]
            query[f"resources_{number}"] = ",".join(amounts)
            signs = {"required": "", "forbidden": "!"}
            if traits := [signs[value] + name for kind, name, value in keys if kind == "trait"]:
                query[f"required_{number}"] = ",".join(traits)
        try:
            found = self._call("GET", "/allocation_candidates", params=query)
        except Conflict:
            return {}

        def times(provider: str, name: str, amount: int) -> int:
            units = found["provider_summaries"][provider]["resources"][name]
            return int(units["capacity"] - units["used"]) // amount

        return {
            frozenset(candidate["allocations"]): min(
                times(provider, name, amount)
                for provider, granted in candidate["allocations"].items()
                for name, amount in granted["resources"].items()
            )
            for candidate in found["allocation_requests"]
        }

    def inventories(self, uuid: str) -> Records:
        """Return a provider's inventories as Placement has them, by resource class."""
        found: Records = self._call("GET", f"/resource_providers/{uuid}/inventories")["inventories"]
        return found

    def set_inventories(
        self,
        uuid: str,
        old: Records,
        shown: Mapping[str, Inventory],
        generation: int,
        drop: Collection[str] = (),
    ) -> int:
        """Make a provider have the inventories `shown`, and return its generation.

        Any other class in `old` is reserved in full, unless it is in `drop`. One that is in use
        cannot be dropped.
        """
        closed = {
            n: Inventory(each["total"], each["total"]) for n, each in old.items() if n not in drop
        }
        new = {name: _inventory_body(each) for name, each in {**closed, **shown}.items()}
        if new == old:
            return generation
        self._create_custom("resource_classes", new.keys() - old.keys())
        return self._replace(uuid, "inventories", new, generation)

    def allocations(self, uuid: str) -> dict[str, Mapping[str, int]]:
        """Return a provider's allocations: for each consumer, the amounts by class."""
        found = self._call("GET", f"/resource_providers/{uuid}/allocations")["allocations"]
        return {consumer: each["resources"] for consumer, each in found.items()}

    def observe_provider(self, uuid: str) -> ObservedProvider | None:
        """Return a provider's inventories, traits and allocations, or None if it does not exist."""
        if not self.providers(uuid=uuid):
            return None
        shown = self.inventories(uuid)
        return ObservedProvider(
            {name: Inventory(each["total"], each["reserved"]) for name, each in shown.items()},
            self.traits(uuid)[0],
            # The classes that accel adds to a group count the same units again.
            {consumer: max(each.values()) for consumer, each in self.allocations(uuid).items()},
        )

    def consumer(self, uuid: str) -> Consumer:
        """Return whether a consumer, such as a server, has allocations, and its project."""
        found = self._call("GET", f"/allocations/{uuid}")
        hosts = sum("MEMORY_MB" in each["resources"] for each in found["allocations"].values())
        return Consumer(bool(found["allocations"]), found.get("project_id"), hosts)

    def delete_allocations(self, consumer: str) -> None:
        """Delete all of a consumer's allocations. Raise Conflict if it has none."""
        self._call("DELETE", f"/allocations/{consumer}")

    def _create_custom(self, kind: str, names: Collection[str]) -> None:
        """Create the custom names among these, as `traits` or as `resource_classes`."""
        for name in sorted(names):
            if name.startswith("CUSTOM_"):
                self._call("PUT", f"/{kind}/{name}")

    def _replace(self, uuid: str, part: str, value: object, generation: int) -> int:
        """Replace a provider's traits or inventories, and return its new generation."""
        body = {part: value, "resource_provider_generation": generation}
        reply = self._call("PUT", f"/resource_providers/{uuid}/{part}", json=body)
        return int(reply["resource_provider_generation"])

    def _call(
        self, method: str, path: str, hook: Callable[[Any], Any] | None = None, **options: Any
    ) -> Any:
        """Send a request and return its JSON body. Raise Conflict if Placement refuses it."""
        version = {"OpenStack-API-Version": f"placement {VERSION}", "Accept": "application/json"}
        # These concern one provider, and must not hold up the others as an outage does.
        refusals = (400, 404, 409)
        reply = self._service.call(method, path, *refusals, headers=version, **options)
        body = self._service.json(reply, hook) if reply.content else {}
        if reply.status_code in refusals:
            said = " ".join(str(body.get("errors", [{}])[0].get("detail", reply.reason)).split())
            raise Conflict(f"Placement refused {method} {path}: {said}")
        return body


def _summarize_provider(part: dict[str, Any]) -> Any:
    """Turn a provider into a summary while the JSON is parsed, as its links take much memory."""
    if "parent_provider_uuid" not in part:
        return part
    return ProviderSummary(
        part["uuid"], part["name"], part["generation"], part["parent_provider_uuid"]
    )


def _inventory_body(inventory: Inventory) -> dict[str, float]:
    """Return an inventory in the form that Placement takes."""
    limits = {"min_unit": 1, "max_unit": inventory.total, "step_size": 1, "allocation_ratio": 1.0}
    return {**vars(inventory), **limits}
