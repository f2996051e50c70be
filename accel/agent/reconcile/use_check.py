"""Asks a device's driver whether units are open. Neither hardware nor journal is changed."""

from collections.abc import Iterable

from accel.agent import discovery
from accel.agent.reconcile.device import DeviceContext
from accel.drivers import DriverError, InUse


def why_in_use(device: DeviceContext, uuids: Iterable[str]) -> str | None:
    """Return why one of these units is or may be open, or None if they are all unused."""
    records = {record.unit.uuid: record for record in device.journal.all_records()}
    for uuid in uuids:
        try:
            record = records.get(uuid)
            if device.missing:  # A guest may outlast its card's removal from the bus.
                raise DriverError(device.fault)
            if record is None or not record.located:
                raise DriverError("the agent has yet to take it over")
            with device.driver_call(f"checking the use of {uuid}"):
                unit = device.require_same_card(record.unit)
                if device.owns_place(record):
                    device.driver.require_unused(device.address, unit)
        except InUse as error:
            return discovery.describe_error(error)
        except Exception as error:
            return f"nothing shows whether VAN {uuid} is open: {discovery.describe_error(error)}"
    return None
