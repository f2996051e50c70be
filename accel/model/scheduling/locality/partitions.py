"""The rules for devices that their hardware divides into fixed partitions.

`new` are the units of one claim, and `held` those that their instance already has on the host.
Only units whose offer has a `partitioning` count.

So NICs can be bound at any time, and a move takes a partition of its own. A partition that is
partly released goes to nobody until the rest is released, and is adopted only as a whole.
"""

from collections.abc import Iterable, Sequence

from accel.model.scheduling.state import PlacedUnit
from accel.model.topology import Partition, Partitioning


def partitioning_of(unit: PlacedUnit) -> Partitioning:
    offer = unit.offer
    return offer.partitioning if offer else Partitioning.NONE


def is_partitioned(unit: PlacedUnit) -> bool:
    """Return whether the unit counts towards its instance's partition."""
    return unit.partition is not None or partitioning_of(unit) is not Partitioning.NONE


def find_partition(new: Sequence[PlacedUnit], held: Sequence[PlacedUnit] = ()) -> Partition | None:
    """Return the partition that the new units are exactly, or None.

    All its members come in one claim, as it cannot change while a guest may be using it.
    """
    locations = [each.state.location for each in new if is_partitioned(each)]
    if not locations or any(map(is_partitioned, held)):
        return None
    addresses = {each.address for each in locations}
    return next((each for each in locations[0].partitions if set(each.members) == addresses), None)


def why_refused(new: Sequence[PlacedUnit], held: Sequence[PlacedUnit] = ()) -> str | None:
    """Return why the units may not go to one instance, or None if they may."""
    required = [each for each in new if partitioning_of(each) is Partitioning.REQUIRED]
    if not required or find_partition(new, held):
        return None
    if any(map(is_partitioned, held)):
        return (
            "an instance's devices must be exactly one partition, which cannot grow; "
            "release those that it has, and bind them all with one profile"
        )
    addresses = sorted({each.state.location.address for each in new if is_partitioned(each)})
    known = [partition for each in required for partition in each.state.location.partitions]
    rule = f"an instance's devices must be exactly one partition, and {', '.join(addresses)}"
    rule += " is none" if len(addresses) == 1 else " are none"
    if alike := next((each for each in known if len(each.members) == len(addresses)), None):
        return f"{rule}; {', '.join(alike.members)} would do"
    return f"{rule}; ask for {describe_sizes(known)}" if known else rule


def describe_closed(new: Sequence[PlacedUnit], held: Sequence[PlacedUnit] = ()) -> str | None:
    """Return the host's `NoFit.reason` if the new units are a partition that is closed."""
    partition = find_partition(new, held)
    if partition is None or not partition.closed:
        return None
    return f"can give out its {len(partition.members)} GPUs together: {partition.closed}"


def describe_sizes(partitions: Iterable[Partition]) -> str:
    """Return the numbers of devices that the partitions have, such as "1, 2, 4 or 8"."""
    *others, last = map(str, sorted({len(each.members) for each in partitions}))
    return f"{', '.join(others)} or {last}" if others else last


def why_closed(partition: Partition) -> str:
    """Return why a free member of a partition that is in use cannot be claimed."""
    return f"it is in partition {partition.name}, whose other devices are still in use"
