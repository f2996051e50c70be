"""The NVLink partitions of a host with NVSwitches: Fabric Manager's, or else the whole board."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from accel.drivers.contract.driver import DriverError, InUse
from accel.drivers.contract.full_host import FullHost
from accel.drivers.contract.host import describe_holders
from accel.drivers.host_access import usage
from accel.drivers.nvidia import clients, offers
from accel.drivers.nvidia.card import NvidiaCard
from accel.drivers.nvidia.fabric import fabric_manager, nvswitches
from accel.drivers.nvidia.fabric.fabric_manager import ListedPartition
from accel.model.hardware import Device, Offer, Unit
from accel.model.topology import Link, Partition, Partitioning

MODULES = "modules"
"""The key in `board_info` of each module id's address, for when the GPUs are off NVML."""


@dataclass(frozen=True)
class Membership:
    """What the host's partitions mean for one card."""

    partitioning: Partitioning = Partitioning.NONE
    partitions: tuple[Partition, ...] = ()
    active: tuple[str, ...] = ()
    """The names of Fabric Manager's active partitions that have the card."""
    why_unusable: str | None = None
    """Why the card cannot be put in a partition, though it needs one."""
    modules: str = ""
    """For `board_info`."""

    def apply(self, offer: Offer) -> Offer:
        """Return the offer with its `partitioning`.

        In shared mode CUDA starts only inside a partition, so containers need one too.
        """
        required = self.partitioning is Partitioning.REQUIRED
        if offer.name == offers.WHOLE or (offer.name == offers.CONTAINER and required):
            return replace(offer, partitioning=self.partitioning)
        return offer


class Partitions:
    """Describes, activates and deactivates a host's partitions. All of its cards share this.

    `scan` lists the GPUs, `module_ids` has the addresses that the options give, and `monitors`
    names the programs that may keep a card open.
    """

    def __init__(
        self,
        host: FullHost,
        scan: Callable[[], Sequence[str]],
        module_ids: Mapping[int, str],
        monitors: Collection[str],
    ) -> None:
        self._host = host
        self._scan = scan
        self._configured = module_ids
        self._monitors = monitors
        self._remembered: dict[int, str] = {}
        self._from_nvml: dict[str, int] = {}

    def describe(
        self, card: NvidiaCard, links: Sequence[Link], ours: Sequence[Unit], last: Device | None
    ) -> Membership:
        """Return the card's partitions. `links` are its own, and `last` is its last description."""
        has_switches = any(link.peer is None for link in links)
        if not (has_switches or self._host.has_tool(fabric_manager.TOOL)):
            return Membership()
        modules = last.board_info.get(MODULES, "") if last else ""
        for module, _, address in (each.partition("=") for each in modules.split()):
            self._remembered.setdefault(int(module), address)
        try:
            listed = fabric_manager.list_partitions(self._host)
        except DriverError as error:
            if not (has_switches or modules):
                return Membership()
            kept = (each for each in last.partitions if not each.companions) if last else ()
            return Membership(Partitioning.REQUIRED, tuple(kept), (), str(error), modules)
        if listed is not None:
            return self._describe_shared(card.address, listed, has_switches=has_switches)
        is_bound = any(unit.partition for unit in ours)
        board = nvswitches.whole_board(card, is_bound=is_bound) if has_switches else None
        return Membership(Partitioning.FOR_LINKS, (board,)) if board else Membership()

    def is_active(self, partition: Partition) -> bool:
        """Return whether the partition is active, or raise DriverError if that is unknown."""
        if partition.companions:
            return nvswitches.are_on_vfio(self._host, partition)
        return fabric_manager.is_active(self._host, partition.name)

    def activate(self, partition: Partition, *, ours: bool) -> None:
        """Activate the partition, as `Driver.activate_partition` says."""
        if not partition.companions:
            self._activate_shared(partition, ours=ours)
        elif not (ours and self.is_active(partition)):
            nvswitches.take(self._host, partition)

    def deactivate(self, partition: Partition) -> None:
        """Deactivate the partition if it is active. Raise InUse while a member is in use."""
        if partition.companions:
            nvswitches.give_back(self._host, partition)
        elif self.is_active(partition):
            if user := self._find_user(partition):
                raise InUse(f"its partition {partition.name} is still in use: {user}")
            fabric_manager.deactivate(self._host, partition.name)

    def _describe_shared(
        self, address: str, listed: Sequence[ListedPartition], *, has_switches: bool
    ) -> Membership:
        """Return a card's membership of Fabric Manager's partitions."""
        addresses = self._addresses(listed)
        own = [
            each for each in listed if any(addresses.get(g.module_id) == address for g in each.gpus)
        ]
        if not (own or has_switches):
            return Membership()  # It is not on the baseboard.
        partitions = tuple(filter(None, (_resolve(each, addresses) for each in own)))
        why = None
        if address not in addresses.values():
            why = (
                "Fabric Manager names GPUs by module id, and its own is unknown; "
                "bind it to the nvidia driver once, or set [gpu_devices] module_ids"
            )
        elif not partitions:
            why = "Fabric Manager has no partition for it; see that service's log"
        active = tuple(each.name for each in own if each.active)
        modules = " ".join(f"{module}={each}" for module, each in sorted(addresses.items()))
        return Membership(Partitioning.REQUIRED, partitions, active, why, modules)

    def _addresses(self, listed: Sequence[ListedPartition]) -> dict[int, str]:
        """Return the address of each module id, for the GPUs that are present."""
        gpus = self._scan()
        stated = {gpu.module_id: gpu.address for p in listed for gpu in p.gpus if gpu.address}
        # Each card is asked only once, because NVML's opening it holds up its unbind.
        for address in sorted(self._on_baseboard(gpus) - {*self._from_nvml, *stated.values()}):
            with suppress(DriverError, OSError):
                status = NvidiaCard(self._host, address).status()
                if status and status.module_id:
                    self._from_nvml[address] = status.module_id
        from_nvml = {module: address for address, module in self._from_nvml.copy().items()}
        found: dict[int, str] = {}
        for source in (stated, from_nvml, self._configured, self._remembered.copy()):
            for module, address in source.items():
                if address in gpus and address not in found.values():
                    found.setdefault(module, address)
        return found

    def _on_baseboard(self, gpus: Sequence[str]) -> set[str]:
        """Return the GPUs of the commonest product. A card in a slot has a module id too: 1."""
        products = {each: NvidiaCard(self._host, each).pf.read_id("device") for each in gpus}
        commonest = dict(Counter(products.values()).most_common(1))
        return {address for address, product in products.items() if product in commonest}

    def _activate_shared(self, partition: Partition, *, ours: bool) -> None:
        """Have Fabric Manager activate a partition, unless it is ours and active."""
        try:
            listed = fabric_manager.list_partitions(self._host)
        except DriverError as error:
            raise InUse(str(error)) from error  # Nothing has changed, so nothing needs a release.
        if listed is None:
            raise InUse(
                f"its partition {partition.name} needs Fabric Manager in shared mode; "
                "set FABRIC_MODE=1, or release it and bind again"
            )
        if absent := set(partition.members) - set(self._scan()):
            raise InUse(f"its partition {partition.name} lacks {min(absent)}, which is missing")
        found = next((each for each in listed if each.name == partition.name), None)
        if found is None or _resolve(found, self._addresses(listed)) != partition:
            members = ", ".join(partition.members)
            raise InUse(f"Fabric Manager has no partition {partition.name} of {members} now")
        if found.active and ours:
            return
        for other in listed:
            if other.active and not {*other.gpus}.isdisjoint(found.gpus):
                raise InUse(
                    f"other software has activated partition {other.name}; "
                    f"if nothing uses that, run `{fabric_manager.TOOL} -d {other.name}`"
                )
        # A running driver does not register its GPU with the fabric a second time.
        if user := self._find_user(partition):
            raise InUse(
                f"its partition {partition.name} is not active, and is activated only while all "
                f"of its GPUs are closed, but {user}; stop that"
            )
        fabric_manager.activate(self._host, partition.name)

    def _find_user(self, partition: Partition) -> str | None:
        """Return a phrase that says who has one of the partition's GPUs, or None."""
        for address in partition.members:
            gpu = NvidiaCard(self._host, address).pf
            if users := [each for each in gpu.holders() if clients.is_user(each, self._monitors)]:
                return f"{address} is held by {describe_holders(users)}"
            # Not `require_closed`: its probe would look like a guest to that card's own pass.
            if usage.is_open_in_guest(gpu):
                return f"{address} is open in a guest"
        return None


def _resolve(listed: ListedPartition, addresses: Mapping[int, str]) -> Partition | None:
    """Return the partition with its members' addresses, or None if one of those is unknown."""
    if not all(gpu.module_id in addresses for gpu in listed.gpus):
        return None
    return Partition(listed.name, tuple(sorted(addresses[gpu.module_id] for gpu in listed.gpus)))
