"""Carries out an admin's order to erase a device's idle drives."""

from oslo_log import log

from accel.agent import discovery
from accel.agent.reconcile.device import DeviceContext
from accel.drivers import DriverError, InUse, Replaced
from accel.drivers.contract.storage import StorageDriver
from accel.model.devices.drives import Drive

LOG = log.getLogger(__name__)


def erase_if_ordered(device: DeviceContext) -> None:
    """Erase the device's idle drives if an admin has ordered it. A failure is not retried."""
    ordered, device.drives.ordered = device.drives.ordered, None
    if ordered is None:
        return
    device.stale = True
    device.save()
    try:
        with device.driver_call("erasing it"):
            _erase_drives(device, ordered)
        device.drives.fault = None
    except Exception as error:
        device.drives.fault = discovery.describe_error(error)
        LOG.warning("%s was not erased: %r", device.address, device.drives.fault)
    device.save()


def _erase_drives(device: DeviceContext, ordered: list[Drive]) -> None:
    """Erase the drives that are not clean. Raise if any is in use or differs from `ordered`."""
    driver = device.driver
    if device.inspection_failed or not device.claimed or not isinstance(driver, StorageDriver):
        raise DriverError(device.fault)
    if held := device.journal.held_records():
        raise InUse(f"it holds VAN {held[0].unit.uuid}")

    found = [device.drives.read(driver, each.address) for each in ordered]
    for drive in found:
        device.moved_drives.record_serial(device.address, drive.address, drive.serial or "")
    if any(each.serial is None for each in ordered):
        return  # The ledger has yet to check that it is nobody's, and then orders it again.
    for before, drive in zip(ordered, found, strict=True):
        _require_unchanged(before, drive)
        if van := device.moved_drives.find_owner(drive.serial or ""):
            raise InUse(f"it is the drive of VAN {van}; move it back, or release that VAN")

    for drive in (each for each in found if not each.erasure):
        device.extra_timeout += driver.cleaning_time()
        reading = driver.erase_idle(drive.address, drive.serial or "")
        device.drives.record_erase(drive.address, reading)
        for deployable in device.journal.deployables.values():
            deployable.uncleaned = [
                unit
                for unit in deployable.uncleaned
                if unit.place.position and unit.place.position.name != drive.address
            ]


def _require_unchanged(before: Drive, drive: Drive) -> None:
    """Raise if a drive has been replaced or written to since it was reported as `before`."""
    if drive.serial != before.serial:
        raise Replaced(
            f"{drive.address} is now the drive with serial {drive.serial!r}, not {before.serial!r}"
        )
    if before.writes not in (None, drive.writes):
        raise InUse(f"{drive.address} has been written to since its agent last reported it")
