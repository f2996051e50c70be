"""Finds out which driver has which device. Nothing here changes the machine."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from oslo_log import log
from pydantic import ValidationError

from accel import codec
from accel.agent import pci_details
from accel.drivers import Declined, Driver, DriverError
from accel.model import device_validation
from accel.model.handles import PCI, Handle, PciAddress
from accel.model.hardware import Device, Skipped, Unit

LOG = log.getLogger(__name__)
T = TypeVar("T")


def describe_error(error: Exception) -> str:
    """Return a driver's exception as a reason that can be stored. Log it if it is unexpected."""
    if isinstance(error, DriverError):
        why = str(error)
    elif isinstance(error, OSError):
        path = f" ({error.filename})" if error.filename else ""
        why = f"{error.strerror or error}{path}"
    else:
        LOG.error("A driver failed unexpectedly", exc_info=error)
        why = f"{type(error).__name__}: {error}"
    return device_validation.to_storable_text(why or type(error).__name__)


def require_type(kind: type[T], answer: object, what: str) -> T:
    """Return a driver's answer as `kind`. Raise DriverError if a field has the wrong type.

    Such an answer would make the journal and the reports unreadable.
    """
    try:
        return codec.coerce(kind, answer)
    except ValidationError as error:
        first = error.errors()[0]
        why = f"{'.'.join(map(str, first['loc'])) or 'it'}: {first['msg']}"
        raise _malformed_error(what, why) from None
    except ValueError as error:  # It cannot even be written as JSON.
        raise _malformed_error(what, str(error)) from None


def require_valid_handle(answer: object) -> Handle:
    """Return a driver's answer as a Handle. Raise DriverError if it is malformed."""
    handle = require_type(Handle, answer, "handle")
    try:
        if handle.type == PCI:
            PciAddress.of(handle.info)
    except (KeyError, ValueError):
        raise _malformed_error("handle", "its info has no PCI address") from None
    return handle


def _malformed_error(what: str, why: str) -> DriverError:
    """Return the error that says that a driver's answer, `what`, is malformed."""
    return DriverError(f"its driver's {what} is malformed: {why}; correct the driver")


def scan(
    drivers: Mapping[str, Driver], owners: Mapping[str, str]
) -> tuple[dict[str, list[str]], list[Skipped]]:
    """Return the drivers that claim each address, in order of precedence, and what was skipped.

    Of two devices that have a part in common, the earlier driver's is kept. Once a driver's scan
    has failed, later drivers get only the addresses that `owners` says they have had.
    """
    claims: dict[str, list[str]] = defaultdict(list)
    taken: dict[str, tuple[str, str]] = {}
    skipped = []
    failed_driver = None
    for name, driver in drivers.items():
        try:
            addresses = list(driver.scan())
        except Exception as error:
            skipped.append(Skipped(name, "", f"its scan failed: {describe_error(error)}"))
            failed_driver = failed_driver or name
            continue
        for address in addresses:
            if problem := device_validation.find_name_error("the address", address):
                why = str(_malformed_error("scan", problem))
                skipped.append(Skipped(name, ascii(address)[:60], why))
                continue
            if failed_driver and owners.get(address) != name:
                why = f"it may belong to {failed_driver}, whose scan failed"
                skipped.append(Skipped(name, address, f"{why}; repair or disable that driver"))
                continue
            parts = [address]
            # Inspecting the device will give the reason.
            with suppress(Exception):
                parts += map(str, driver.parts(address))
            rivals = (taken[part] for part in parts if part in taken)
            if rival := next((each for each in rivals if each[1] != address), None):
                skipped.append(Skipped(name, address, f"{rival[0]} has it, as part of {rival[1]}"))
                continue
            claims[address].append(name)
            for part in parts:
                taken.setdefault(part, (name, address))
    return claims, skipped


def inspect(driver: Driver, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
    """Return the driver's validated description of a device, with its PCI details added."""
    device = require_type(Device, driver.inspect(address, ours, last), "description")
    if device.address != address:
        raise _malformed_error("description", f"it has the address {device.address!r}")
    if problem := device_validation.find_device_error(device):
        raise _malformed_error("description", problem)
    device = device_validation.without_malformed_offers(device)
    return pci_details.with_pci_details(driver.host, device).with_named_offers()


def choose_driver(
    address: str, claimants: Mapping[str, Driver]
) -> tuple[tuple[str, Device] | None, list[Skipped]]:
    """Return the device's driver and description, if any, and why the others do not offer it.

    Its driver is the first that does not decline it. If that one refuses it or fails, nobody gets
    it: a later driver may know less of what makes it unsafe, or of how to clean it.
    """
    found = owner = None
    skipped = []
    for name, driver in claimants.items():
        if owner:
            skipped.append(Skipped(name, address, f"{owner} has it"))
            continue
        try:
            found = name, inspect(driver, address, (), None)
        except Exception as error:
            skipped.append(Skipped(name, address, describe_error(error)))
            if isinstance(error, Declined):
                continue
        owner = name
    return found, skipped


def discover_devices(
    drivers: Mapping[str, Driver],
) -> tuple[list[tuple[str, Device]], list[Skipped]]:
    """Scan and inspect the whole host. Return each device with its driver, and what was skipped."""
    claims, skipped = scan(drivers, {})
    devices = []
    for address, names in sorted(claims.items()):
        found, passed_over = choose_driver(address, {name: drivers[name] for name in names})
        skipped += passed_over
        if found:
            devices.append(found)
            reasons = dict.fromkeys(each.closed for each in found[1].deployables if each.closed)
            skipped += [Skipped(found[0], address, reason) for reason in reasons]
    return devices, skipped
