"""Activates and deactivates partitions, whose members are each reconciled by their own pass.

A claim's first member activates the partition, once every member has its unit and is clean. The
others are prepared after it. Once all are released, the first to be cleaned deactivates it. No pass
blocks on another: it leaves its unit as it is, and is repeated when what it waits for has happened.
"""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from accel.agent.journal import DeviceJournal, UnitRecord
from accel.drivers import Driver, DriverError, InUse, partition_holding
from accel.model.hardware import Deployable, Device, Holding, Unit
from accel.model.states import LEAVING_OUTCOMES, Outcome
from accel.model.topology import Partitioning

WANTED = (Outcome.WANTED, Outcome.PREPARING, Outcome.READY, Outcome.LOST)
RELEASE_GRACE = 30
"""Seconds for which a released member waits for the others' orders, before it is withheld."""


class PartitionTracker:
    """Knows from all the journals which partitions are accel's. All the passes share it."""

    def __init__(self, boot_id: str, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._boot_id = boot_id
        self._journals: dict[str, DeviceJournal] = {}
        self._lock = threading.Lock()
        self._deactivating: set[str | None] = set()
        self._released_at: dict[str, float] = {}
        """By UUID, since when each released unit has waited for the rest of its partition."""
        self._waits: dict[str, list[Callable[[], bool]]] = {}
        """By address, the conditions of which any makes another pass worth while."""
        self.scanned: Collection[str] = ()
        """The addresses that drivers list as devices."""

    def add_device(self, journal: DeviceJournal) -> None:
        self._journals[journal.address] = journal

    def begin_pass(self, address: str) -> None:
        """Forget what the device's last pass waited for."""
        with self._lock:
            self._waits.pop(address, None)

    def take_due(self) -> list[str]:
        """Return the addresses of the devices whose wait has ended."""
        with self._lock:
            due = [a for a, waits in self._waits.items() if any(ended() for ended in waits)]
            for address in due:
                del self._waits[address]
        return due

    def adjust(self, found: Device) -> Device:
        """Return a driver's description, corrected by what the driver cannot know.

        A partition that is active for one of the device's own units is not foreign. A function
        is either a device or a partition's companion, and never both.
        """
        partitions = tuple(p for p in found.partitions if not self._are_devices(p.companions))
        specs = tuple(self._adjust_spec(found.address, spec) for spec in found.deployables)
        return replace(found, deployables=specs, partitions=partitions)

    def holds_up_new_units(self, address: str, spec: Deployable) -> bool:
        """Return whether an earlier claim's partition has yet to be deactivated by accel."""
        releasing = (r for r in self._records(address) if r.outcome is Outcome.RELEASING)
        return any(record.unit.partition for record in releasing) or any(
            _holding(unit) in spec.foreign for unit in self._active_units(address)
        )

    def why_waiting(self, address: str, unit: Unit) -> str | None:
        """Return why a unit must wait for the other members, if so, and note the wait."""
        if why := self._why_waiting(address, unit):
            self._wait(address, lambda: not self._why_waiting(address, unit))
        return why

    def is_ours(self, unit: Unit) -> bool:
        """Return whether the agent may have activated the unit's partition since the last boot."""
        return any(
            each.partition_claim == unit.partition_claim
            for member in (unit.partition.members if unit.partition else ())
            for each in self._made_units(member)
        )

    @contextmanager
    def activated(self, driver: Driver, address: str, unit: Unit, *, ours: bool) -> Iterator[None]:
        """Activate the unit's partition, if this is its first member, and then run the block.

        `ours` is what `is_ours` said before the unit was journaled as being made.
        """
        partition = unit.partition
        if partition is None or address != partition.members[0]:
            yield
            return
        for companion in partition.companions:
            if any(record.holds_place for record in self._records(companion)):
                raise InUse(f"its partition needs {companion}, which is bound on its own")
        driver.activate_partition(partition, ours=ours)
        try:
            yield
        except InUse:
            # This says that nothing has changed, and so no release would follow.
            try:
                if not ours:
                    driver.deactivate_partition(partition)
            except InUse as error:
                raise DriverError(str(error)) from error
            raise

    def deactivate(self, driver: Driver, address: str, unit: Unit) -> bool:
        """Deactivate a released unit's partition, if it has one that is ours.

        Return False, and note the wait, while another member is deactivating it or has yet to be
        released. Raise InUse if that release does not come.
        """
        partition, claim = unit.partition, unit.partition_claim
        since = self._released_at.pop(unit.uuid, self._clock())
        if partition is None or not self.is_ours(unit):
            return True
        if kept := self._find_kept(unit):
            self._released_at[unit.uuid] = since
            self._wait(address, lambda: not self._find_kept(unit))
            if self._clock() - since < RELEASE_GRACE:
                return False
            raise InUse(f"its partition {partition.name} still has VAN {kept}; release that too")
        others = (each for each in self._active_units(address) if each.partition_claim != claim)
        if any(each.partition == partition for each in others):
            return True  # A restored database has released a unit of an earlier claim.
        with self._lock:
            is_taken = claim in self._deactivating
            self._deactivating.add(claim)
        if is_taken:
            self._wait(address, lambda: claim not in self._deactivating)
            return False
        try:
            driver.deactivate_partition(partition)
        finally:
            self._deactivating.discard(claim)
        return True

    def _find_kept(self, unit: Unit) -> str | None:
        """Return the UUID of a unit of the same claim that still relies on the partition."""
        for member in unit.partition.members if unit.partition else ():
            for record in self._records(member):
                same_claim = record.unit.partition_claim == unit.partition_claim
                if same_claim and record.outcome in (Outcome.PREPARING, Outcome.READY):
                    return record.unit.uuid
        return None

    def _wait(self, address: str, has_ended: Callable[[], bool]) -> None:
        with self._lock:
            self._waits.setdefault(address, []).append(has_ended)

    def _why_waiting(self, address: str, unit: Unit) -> str | None:
        """Return what a unit with a partition waits for, or None."""
        if unit.partition is None:
            return None
        name, members = unit.partition.name, unit.partition.members
        for member in members:
            records = self._records(member)
            own = (r for r in records if r.unit.partition_claim == unit.partition_claim)
            if not any(record.outcome in WANTED for record in own):
                return f"its partition {name} lacks {member}; release the rest, and bind again"
            if any(record.outcome in LEAVING_OUTCOMES for record in records):
                return f"its partition {name} waits for {member} to be cleaned"
        if address == members[0]:
            return None
        records = self._records(members[0])
        first = next((r for r in records if r.unit.partition_claim == unit.partition_claim), None)
        if first and first.outcome is Outcome.READY and self._is_current(members[0]):
            return None
        cause = f": {first.fault}" if first and first.fault else ""
        return f"its partition {name} waits for {members[0]}{cause}"

    def _adjust_spec(self, address: str, spec: Deployable) -> Deployable:
        """Return a deployable without its own units' partition, and closed if it is a companion."""
        claims = {r.unit.partition_claim for r in self._records(address) if r.outcome in WANTED}
        for unit in self._active_units(address):
            assert unit.partition
            holding = _holding(unit)
            if address in unit.partition.companions:
                spec = replace(spec, closed=f"it is bound with partition {unit.partition.name}")
            elif unit.partition_claim in claims:
                spec = replace(spec, foreign=tuple(h for h in spec.foreign if h != holding))
            if holding in spec.foreign or address in unit.partition.companions:
                self._wait_for_release(address, unit)
        return spec

    def _wait_for_release(self, address: str, unit: Unit) -> None:
        self._wait(address, lambda: not self.is_ours(unit))

    def _active_units(self, address: str) -> list[Unit]:
        """Return a unit of each claim whose partition is ours, and includes the address."""
        units = {
            unit.partition_claim: unit
            for each in list(self._journals)
            for unit in self._made_units(each)
            if unit.partition and address in (*unit.partition.members, *unit.partition.companions)
        }
        return list(units.values())

    def _made_units(self, address: str) -> list[Unit]:
        """Return the device's units of which the agent has made some part since the last boot."""
        records = self._records(address) if self._is_current(address) else []
        return [each.unit for each in records if each.holds_place and not each.vacated]

    def _are_devices(self, addresses: Collection[str]) -> bool:
        """Return whether a driver lists one of the addresses, or still has a unit there."""
        return any(
            address in self.scanned or any(each.holds_place for each in self._records(address))
            for address in addresses
        )

    def _is_current(self, address: str) -> bool:
        """Return whether the device's journal has taken note of the last reboot."""
        return address in self._journals and self._journals[address].boot_id == self._boot_id

    def _records(self, address: str) -> list[UnitRecord]:
        """Return a device's records. They are copied, as its pass may be changing them."""
        journal = self._journals.get(address)
        deployables = list(journal.deployables.values()) if journal else []
        return [record for each in deployables for record in list(each.records.values())]


def why_not_stated(device: Device, spec: Deployable, unit: Unit) -> str | None:
    """Return why a new unit's partition, or its lack of one, no longer suits the device."""
    # One that has been closed since is refused by its activation, which has the details.
    stated = (replace(each, closed=None) for each in device.partitions)
    if unit.partition and unit.partition not in stated:
        return f"it is no longer in a partition {unit.partition.name} of the same devices"
    offer = spec.offer(unit.place.offer)
    if offer and offer.partitioning is Partitioning.REQUIRED and not unit.partition:
        return "it can now be bound only as part of a partition; bind again"
    return None


def _holding(unit: Unit) -> Holding | None:
    return partition_holding(unit.partition.name) if unit.partition else None
