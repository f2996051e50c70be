"""Hands the NVSwitches to the VM that has all the GPUs, on a host without shared mode."""

from accel.drivers.contract.driver import DriverError, InUse
from accel.drivers.contract.host import Host
from accel.drivers.host_access import pci
from accel.drivers.nvidia import nvlink
from accel.drivers.nvidia.card import NvidiaCard
from accel.model.topology import Partition

PARTITION = "all"


def whole_board(card: NvidiaCard) -> Partition | None:
    """Return the partition of all GPUs like this one and the switches, if sysfs shows switches."""
    switches = tuple(each.address for each in nvlink.switches(card.host))
    if not switches:
        return None
    product = card.pf.read_id("device")
    cards = (NvidiaCard(card.host, address) for address in card.host.names(pci.DEVICES))
    gpus = (each for each in cards if each.is_gpu() and each.pf.read_id("device") == product)
    return Partition(PARTITION, tuple(each.address for each in gpus), switches)


def are_on_vfio(host: Host, partition: Partition) -> bool:
    return all(pci.Function(host, address).on_vfio() for address in partition.companions)


def take(host: Host, partition: Partition) -> None:
    """Bind the switches to VFIO. Raise InUse, with nothing changed, if one cannot be had."""
    switches = _present(host, partition)
    if absent := set(partition.companions) - {each.address for each in switches}:
        raise InUse(f"there is no NVSwitch at {min(absent)} now")
    for switch in switches:
        if why := _why_unavailable(switch, partition):
            raise InUse(f"a VM with all the GPUs needs the NVSwitches too, but {why}")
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


def _why_unavailable(switch: pci.Function, partition: Partition) -> str | None:
    """Return why a switch cannot go to a guest now, with the remedy, or None."""
    if not switch.has_iommu_group():
        return f"{switch.address} has no IOMMU group; enable the IOMMU"
    if others := sorted(set(switch.group_blockers()) - set(partition.companions)):
        return f"{switch.address} shares its IOMMU group with {', '.join(others)}"
    try:
        switch.require_unused()
    except InUse as error:
        other_way = "" if switch.on_vfio() else ", or run Fabric Manager in shared mode"
        return f"{error}; stop that{other_way}"
    return None
