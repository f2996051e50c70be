"""A hypervisor in the manner of PowerVM, and a driver with a handle of its own kind.

Partitions have numbered virtual slots, and adapters are known by a connector's index.
Both plugins use only accel's public names.
"""

import json
from contextlib import contextmanager
from pathlib import Path

from accel import drivers
from accel.hypervisor import Guest, GuestDevice, Hypervisor, HypervisorError, UnknownGuest

KIND = "CONNECTOR"
CONNECTORS = [f"0x2101000{n}" for n in range(6)]


class AdapterDriver(drivers.Driver):
    def scan(self):
        return ["drawer"]

    def inspect(self, address, ours, last):
        offer = drivers.Offer(
            name="adapter",
            resource_class="CUSTOM_ADAPTER",
            handle_type=KIND,
            positions=tuple(map(drivers.Position, CONNECTORS)),
        )
        drawer = drivers.Deployable(name=f"{self.conf.host}_drawer", offers=(offer,))
        return drivers.Device(
            address=address, type="ADAPTER", vendor="test", model="drawer", deployables=(drawer,)
        )

    def prepare(self, address, unit):
        return drivers.Handle(KIND, {"index": unit.place.position.name})

    def verify(self, address, unit):
        return True

    def release(self, address, unit):
        pass


class Slotted(Hypervisor):
    """`connection` is the file in which the machine keeps its partitions."""

    name = "slotted"
    lists_stopped_guests = True

    @contextmanager
    def machine(self):
        try:
            state = json.loads(Path(self.connection).read_text())
        except OSError as error:
            raise HypervisorError(f"The machine does not answer: {error}") from error
        yield state
        Path(self.connection).write_text(json.dumps(state))

    @contextmanager
    def partition(self, name):
        with self.machine() as machine:
            if name not in machine["partitions"]:
                raise UnknownGuest(f"There is no partition {name!r}; define it first.")
            yield machine["partitions"][name]

    def location(self):
        return self.connection

    def hostname(self):
        with self.machine() as machine:
            return machine["name"]

    def source(self, van):
        if van.type != KIND:
            raise HypervisorError(f"A partition cannot take {van.type}.")
        return van.info["index"]

    def render(self, vans, addresses):
        return ",".join(f"{addresses.get(v.uuid, 'any')}/{self.source(v)}" for v in vans)

    def guest(self, name):
        with self.partition(name) as found:
            devices = [
                GuestDevice(index, address=slot, van_uuid=van)
                for slot, (index, van) in found["io"].items()
            ]
            return Guest(
                name, instance_uuid=found["uuid"], running=found["running"], devices=devices
            )

    def guests(self):
        with self.machine() as machine:
            names = list(machine["partitions"])
        return [self.guest(name) for name in names]

    def attach(self, guest, van, address, reserved):
        with self.partition(guest) as found:
            for slot, (index, _) in found["io"].items():
                if index == self.source(van):
                    return slot
            free = [slot for slot in found["slots"] if slot not in found["io"]]
            fitting = [s for s in free if s == address or (not address and s not in reserved)]
            if not fitting:
                raise HypervisorError(f"{guest} has no free slot {address or ''}; add one.")
            found["io"][fitting[0]] = self.source(van), van.uuid
            return fitting[0]

    def detach(self, guest, van):
        with self.partition(guest) as found:
            if self.source(van) in found["busy"]:
                raise HypervisorError(f"{guest} does not close the device; stop it.")
            found["io"] = {
                s: each for s, each in found["io"].items() if each[0] != self.source(van)
            }
