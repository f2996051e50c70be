"""Moves a function between the host and VFIO, together with its IOMMU group.

A guest can use a group only while no member has a host driver. So the members that have been handed
out are on VFIO, and the others are left with no driver. From that a release can tell, even after a
crash, whether it is the group's last.
"""

from accel.drivers.contract.driver import DriverError, InUse
from accel.drivers.host_access import pci, usage
from accel.drivers.passthrough.candidates import same_slot
from accel.drivers.passthrough.places import GroupOrigin


def enable_vfs(pf: pci.Function, count: int) -> None:
    """Enable `count` VFs on a PF that has none. Existing VFs may be anybody's, so they stay."""
    if not count or pf.read_int("sriov_numvfs"):
        return
    if pf.driver() is None or pf.on_vfio():
        raise DriverError(f"{pf.address} needs its host driver to enable VFs")
    pf.host.write(f"{pf.path}/sriov_numvfs", str(count))


def is_companion(member: pci.Function, listed: str) -> bool:
    """Return whether an unlisted member may stay in the group while `listed` is handed out.

    The guest can open a member that is on VFIO, so that must be part of the same card.
    """
    return member.driver() in pci.NO_DMA_DRIVERS or (
        member.on_vfio() and same_slot(member.address, listed)
    )


def is_ready_for_guest(function: pci.Function, origin: GroupOrigin) -> bool:
    """Return whether the function and every blocker in its group is on VFIO, or unmanaged."""

    def is_ready(address: str) -> bool:
        return address in origin.unmanaged or pci.Function(function.host, address).on_vfio()

    return function.exists() and all(map(is_ready, (function.address, *function.group_blockers())))


def move_to_vfio(function: pci.Function, origin: GroupOrigin) -> None:
    """Bind the function to VFIO and unbind its group's other listed members, or raise InUse."""
    members = _members(function)
    movable = [each for each in members if origin.may_move(each.address)]
    listed = [each.address for each in members if each.address not in origin.companions]
    for address in function.group_blockers():
        other = pci.Function(function.host, address)
        if address not in listed and not any(is_companion(other, each) for each in listed):
            raise InUse(f"{address} is in its IOMMU group, unlisted, and on {other.driver()}")
    if is_ready_for_guest(function, origin):
        return
    # All are checked before any is moved, so that a refusal changes nothing.
    for member in members:
        require_unused_by_host(member)
    hosted = [each for each in movable if not each.on_vfio()]
    for member in hosted:
        member.require_unused()
    for member in hosted:
        if member.address != function.address:
            member.unbind()
    if function.address in (each.address for each in hosted):
        function.bind_vfio()
    if not is_ready_for_guest(function, origin):
        raise DriverError(f"a host driver has taken a function in the group of {function.address}")


def require_unused_by_host(function: pci.Function) -> None:
    """Raise InUse if the host needs the function, as for a mounted disk or a live interface."""
    if use := usage.why_host_needs(function):
        raise InUse(use)


def require_closed(function: pci.Function) -> None:
    """Raise InUse if a guest or a container has the function's IOMMU group."""
    # The group's node exists only while a member is on VFIO.
    if any(each.is_vfio_device() for each in _members(function)):
        pci.require_closed(function.host, function.path, function.address)


def reset(function: pci.Function, origin: GroupOrigin) -> None:
    """Reset the function if it can be reset, after taking it from any host driver."""
    # Few host drivers survive a reset that they did not ask for.
    if function.address in origin.unmanaged:
        if function.driver() and not function.is_vfio_device():
            return  # VFIO reset it when its guest closed it.
    elif not function.on_vfio():
        function.unbind()
    if function.can_reset():
        function.reset()


def return_to_host(function: pci.Function, origin: GroupOrigin) -> None:
    """Take the function off VFIO, and restore the group once no other member is handed out."""
    movable = [each for each in _members(function) if origin.may_move(each.address)]
    others = [each for each in movable if each.address != function.address]
    shared = any(each.on_vfio() and each.address not in origin.prebound for each in others)
    if function.address in origin.unmanaged:
        pass
    elif function.address in origin.prebound:
        if not function.on_vfio():
            function.bind_vfio()
    elif shared or function.on_vfio():
        function.unbind()
    else:
        function.clear_override()
    if not shared:
        for each in movable:
            if each.driver() is None:
                each.probe()


def _members(function: pci.Function) -> list[pci.Function]:
    """Return the function and the other assignable members of its IOMMU group."""
    return [pci.Function(function.host, address) for address in function.group()]
