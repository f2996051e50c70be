"""A person at a simulated machine. tests/kernel has the same for the real kernel."""

import uuid
from contextlib import contextmanager

from accel.sim.cards.intel_fpga import Fpga
from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.host import SimulatedHost
from accel.sim.machine import Machine

GPU, PAC, OFS = "0000:06:00.0", "0000:05:00.0", "0000:07:00.0"


def cards():
    return Machine([Gpu(address=GPU)], [Fpga(address=PAC, total_vfs=1), Fpga(address=OFS)])


class SimulatedHardware:
    small, large = "simgpu-small", "simgpu-large"

    def __init__(self, state_path, hostname, machine=None):
        self.host = SimulatedHost(
            state_path / "agents" / hostname / "machine.json", machine or cards()
        )
        self.machine = self.host.machine

    def mdevs(self):
        with self.machine() as machine:
            return {name: kind for gpu in machine.gpus for name, kind in gpu.mdevs.items()}

    def create_mdev(self, kind, name):
        self.host.write(f"/sys/class/mdev_bus/{GPU}/mdev_supported_types/{kind}/create", name)

    def remove_mdev(self, name):
        self.host.write(f"/sys/bus/mdev/devices/{name}/remove", "1")

    def fpga(self, address=PAC):
        with self.machine() as machine:
            return next(fpga for fpga in machine.fpgas if fpga.address == address)

    def loads(self):
        return self.fpga().loads

    def received(self, payload):
        return self.fpga().function == str(uuid.UUID(bytes=payload[16:32]))

    def fail_next_load(self):
        with self.machine() as machine:
            machine.fpgas[0].fail_next = "reconfig CRC error"

    def driver_of(self, address):
        return self.host.link(f"/sys/bus/pci/devices/{address}/driver")

    def rebind_fpga(self):
        self.host.write("/sys/bus/pci/drivers/dfl-pci/unbind", PAC)
        self.host.write("/sys/bus/pci/drivers_probe", PAC)

    @contextmanager
    def held(self, name):
        """A guest has the mdev or the PCI function open."""
        with self.machine() as machine:
            machine.opened.append(name)
        try:
            yield
        finally:
            with self.machine() as machine:
                machine.opened.remove(name)

    @contextmanager
    def fault(self, pattern, kind):
        with self.machine() as machine:
            machine.faults[pattern] = kind
        try:
            yield
        finally:
            with self.machine() as machine:
                del machine.faults[pattern]
