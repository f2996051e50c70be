"""Benches for the driver conformance tests."""

import io
from contextlib import contextmanager
from copy import deepcopy
from functools import partial

from accel.agent import driver_loader
from accel.bitstreams import formats
from accel.conf import loading
from accel.drivers.conformance import Bench
from accel.model.handles import MDEV, PCI, PciAddress
from accel.sim.cards.nvme import Drive
from accel.sim.host import SimulatedHost
from accel.sim.machine import Machine


def load_driver(name, host, directory, config=""):
    (directory / "driver.conf").write_text(f"[DEFAULT]\nhost = one\n{config}")
    conf = loading.new()
    loading.parse(conf, [f"--config-file={directory / 'driver.conf'}"], search=False)
    return driver_loader.load([name], host, conf)[name]


def cached(directory, *contents):
    """Bitstreams as the agent's cache holds them."""
    images = {}
    for number, data in enumerate(contents):
        file = directory / f"{number:064x}"
        file.write_bytes(data)
        images[formats.read_header(io.BytesIO(data), f"image{number}", len(data), file.name)] = file
    return images


def holder(unit):
    """The name under which a guest has the unit open."""
    if unit.handle.type == PCI:
        return str(PciAddress.of(unit.handle.info))
    return unit.uuid if unit.handle.type == MDEV else unit.handle.info["path"]


def simulated_bench(directory, name, machine, address, config="", bitstreams=()):
    host = SimulatedHost(directory / "machine.json", machine)

    @contextmanager
    def hold(unit):
        with host.machine() as state:
            state.opened.append(holder(unit))
        try:
            yield
        finally:
            with host.machine() as state:
                state.opened.remove(holder(unit))

    def snapshot():
        with host.machine() as state:
            return state

    @contextmanager
    def substitute(other):
        with host.machine() as state:
            before = dict(vars(state))
            vars(state).update(vars(other))
        try:
            yield
        finally:
            with host.machine() as state:
                vars(state).update(before)

    return Bench(
        load_driver(name, host, directory, config),
        address,
        hold=hold,
        snapshot=snapshot,
        images=cached(directory, *bitstreams),
        substitutes=[partial(substitute, each) for each in _other_machines(machine, address)],
    )


def _other_machines(machine, address):
    """With a mounted drive at the address; and with the same model, if that shows a serial."""
    if PciAddress.parse(address):
        yield Machine(drives=[Drive(address=address, vendor="144d", mounted=["nvme7n1"])])
    twin = deepcopy(machine)
    for card in (*twin.nvidia, *twin.drives) if twin else ():
        shows_serial = card.driver == "nvme" or (card.driver == "nvidia" and card.has_nvml)
        if card.address == address and shows_serial:
            card.serial = "OTHER"
            yield twin
