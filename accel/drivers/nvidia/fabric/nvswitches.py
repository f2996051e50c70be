"""Hands the NVSwitches to the VM that has all the GPUs, on a host without shared mode."""

from collections.abc import Sequence

from accel.drivers.contract.driver import DriverError, InUse
from accel.drivers.contract.host import Host
from accel.drivers.host_access import pci, usage
from accel.drivers.nvidia import nvlink
from accel.drivers.nvidia.card import NvidiaCard
from accel.model.topology import Partition

PARTITION = "all"
NEEDED = "a VM with all the GPUs needs the NVSwitches too, but"


def whole_board(card: NvidiaCard, *, is_bound: bool) -> Partition | None:
    """Return the partition of all GPUs like this one and the switches, if sysfs shows switches.

    With `is_bound`, accel has handed it out, so a guest that has the switches is its owner.
    """
    switches = nvlink.switches(card.host)
    if not switches:
        return None
    product = card.pf.read_id("device")
    cards = (NvidiaCard(card.host, address) for address in card.host.names(pci.DEVICES))
    gpus = (each.pf for each in cards if each.is_gpu() and each.pf.read_id("device") == product)
    why = None if is_bound else _why_not_isolated(switches) or _why_in_use(card.host, switches)
    members, companions = (tuple(each.address for each in some) for some in (gpus, switches))
    return Partition(PARTITION, members, companions, closed=why and f"{NEEDED} {why}")


def are_on_vfio(host: Host, partition: Partition) -> bool:
    return all(pci.Function(host, address).on_vfio() for address in partition.companions)


def take(host: Host, partition: Partition) -> None:
    """Bind the switches to VFIO. Raise InUse, with nothing changed, if one cannot be had."""
    switches = _present(host, partition)
    if absent := set(partition.companions) - {each.address for each in switches}:
        raise InUse(f"there is no NVSwitch at {min(absent)} now")
    if why := _why_not_isolated(switches):
        raise InUse(f"{NEEDED} {why}")
    try:
        for switch in switches:
            switch.require_unused()
    except InUse as error:
        raise InUse(f"{NEEDED} {error}; stop that") from error
    try:
        for switch in switches:
            switch.bind_vfio()
    except InUse as error:  # That would tell the agent that nothing has changed.
        raise DriverError(str(error)) from error


def give_back(host: Host, partition: Partition) -> None:
    """Reset the switches, and let the kernel choose their driver. Raise InUse if one is open."""
    switches = [each for each in _present(host, partition) if each.on_vfio() or not each.driver()]
    for switch in switches:
        switch.require_closed()
    for switch in switches:
        # Without a reset of its own, it had a bus reset from VFIO when its guest closed it.
        if switch.on_vfio() and switch.can_reset():
            switch.reset()
        switch.unbind()
        switch.probe()


def _present(host: Host, partition: Partition) -> list[pci.Function]:
    """Return those of the partition's switches that are still at their addresses."""
    return [each for each in nvlink.switches(host) if each.address in partition.companions]


def _why_not_isolated(switches: Sequence[pci.Function]) -> str | None:
    """Return why the switches have no IOMMU groups to themselves, with the remedy, or None."""
    if not all(each.has_iommu_group() for each in switches):
        return "they have no IOMMU group; enable the IOMMU"
    blockers = {member for each in switches for member in each.group_blockers()}
    if others := sorted(blockers - {each.address for each in switches}):
        return f"they share an IOMMU group with {others[0]}; run Fabric Manager in shared mode"
    return None


def _why_in_use(host: Host, switches: Sequence[pci.Function]) -> str | None:
    """Return who else has the switches, with the remedy, or None. It names no process."""
    if usage.why_held(host, switches):
        return (
            "Fabric Manager or another program on the host has them open; "
            "stop and disable that, or run Fabric Manager in shared mode"
        )
    if any(map(usage.is_open_in_guest, switches)):
        return "another guest has them open; stop that"
    return None
