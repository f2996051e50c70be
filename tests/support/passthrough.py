"""Units of the passthrough drivers, made without an agent."""

from dataclasses import replace

from accel.drivers import Position, Unit
from tests.support.api import new_uuid


def unit_of(driver, address, function=None):
    position = Position(function or address)
    (unit,) = (
        Unit(uuid=new_uuid(), deployable=part.name, place=offer.at(position, owner="owner"))
        for part in driver.inspect(address, (), None).deployables
        for offer in part.offers
        if position in offer.positions
    )
    return unit


def bound(driver, address, function=None):
    unit = unit_of(driver, address, function)
    return replace(unit, handle=driver.prepare(address, unit))
