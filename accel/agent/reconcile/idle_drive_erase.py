"""Carries out an admin's order to erase a device's idle drives."""

from oslo_log import log

from accel.agent import discovery
from accel.agent.reconcile.device import DeviceContext
from accel.drivers import DriverError, InUse, Replaced
from accel.drivers.contract.storage import StorageDriver
from accel.model.devices.drives import Drive
from accel.model.states import HOLDS_PLACE

LOG = log.getLogger(__name__)


def erase_if_ordered(card: DeviceContext) -> None:
    """A failure is reported, and not retried."""
    ordered, card.drives.ordered = card.drives.ordered, None
    if ordered is None:
        return
    card.stale = True
    card.save()
    try:
        with card.calling("erasing it"):
            _erase(card, ordered)
        card.drives.fault = None
    except Exception as error:
        card.drives.fault = discovery.describe_error(error)
        LOG.warning("%s was not erased: %r", card.address, card.drives.fault)
    card.save()


def _erase(card: DeviceContext, ordered: list[Drive]) -> None:
    driver = card.driver
    if card.blind or not card.claimed or not isinstance(driver, StorageDriver):
        raise DriverError(card.fault)
    for entry in card.entries():
        if entry.outcome in HOLDS_PLACE:
            raise InUse(f"it holds VAN {entry.unit.uuid}")

    found = [card.drives.read(driver, each.address) for each in ordered]
    for drive in found:
        card.whereabouts.note(card.address, drive.address, drive.serial or "")
    if any(each.serial is None for each in ordered):
        return  # The ledger has yet to check that it is nobody's, and then orders it again.
    for before, drive in zip(ordered, found, strict=True):
        _require_unchanged(before, drive)
        if van := card.whereabouts.owner(drive.serial or ""):
            raise InUse(f"it is the drive of VAN {van}; move it back, or release that VAN")

    for drive in (each for each in found if not each.erasure):
        card.allowance += driver.cleaning_time()
        card.drives.erased(drive.address, driver.erase_idle(drive.address, drive.serial or ""))
        for book in card.record.books.values():
            book.uncleaned = [
                unit
                for unit in book.uncleaned
                if unit.place.position and unit.place.position.name != drive.address
            ]


def _require_unchanged(before: Drive, drive: Drive) -> None:
    if drive.serial != before.serial:
        raise Replaced(
            f"{drive.address} is now the drive with serial {drive.serial!r}, not {before.serial!r}"
        )
    if before.writes not in (None, drive.writes):
        raise InUse(f"{drive.address} has been written to since its agent last reported it")
