"""The manual's upgrade, with real processes over RabbitMQ. Agents are the last to be upgraded."""

from contextlib import ExitStack, suppress

import pytest

from accel.sim import bitstreams
from tests.chaos import servers
from tests.released import installing
from tests.released.comparing import changes
from tests.support.api import Api, eventually, function, vgpu
from tests.support.hardware import SimulatedHardware
from tests.support.processes import free_port, run
from tests.support.servers import scratch_database
from tests.support.services import Service

# Messaging has its defaults, which differ between the two versions.
CONFIG = """
[DEFAULT]
host = one
transport_url = {transport}
state_path = {directory}
[database]
connection = {database}
[api]
port = {port}
auth_strategy = noauth
[agent]
simulate = true
enabled_drivers = mdev_driver, intel_fpga_driver
"""
READY = {"api": "Listening on", "conductor": "conductor has started", "agent": "The agent of"}
FPGA = "0000:5e:00.0"
SMALL = vgpu("simgpu-small")


class Deployment:
    def __init__(self, stack, directory):
        self._stack, self.directory, self.running = stack, directory, {}
        broker, transport = servers.rabbitmq(stack, directory / "broker")
        database, port = stack.enter_context(scratch_database("mariadb")), free_port()
        self.api = Api(f"http://127.0.0.1:{port}")
        config = directory / "accel.conf"
        values = {"transport": transport, "directory": directory, "database": database}
        config.write_text(CONFIG.format(port=port, **values))
        self.option = f"--config-file={config}"
        installing.call(installing.BIN / "accel-manage", self.option, "db", "upgrade")
        broker.wait_until_ready()

    def start(self, *names, released=False):
        for name in names:
            program = installing.BIN / f"accel-{name}" if released else f"accel-{name}"
            log = self.directory / f"{name}{'-released' * released}.log"
            self.running[name] = Service(READY[name], log, program, self.option)
            self._stack.callback(self.running[name].kill)
        for name in names:
            self.running[name].wait_until_ready()
        eventually(self._answers)

    def stop(self, *names):
        for name in names:
            assert self.running.pop(name).stop() == 0

    def bind(self, *groups, **fields):
        reply = self.api.try_bind(*groups, wait=60, **fields)
        assert reply.status == 201, reply.body
        return reply.json

    def release(self, binding):
        self.api.release(binding)
        eventually(lambda: not self.api.all("vans", f"instance={binding['instance_uuid']}"))

    def reboot(self, hardware, *, released):
        """Returns once the conductor has heard from the new boot, and every unit is ready."""
        before = self.api.get("/v2/hosts/one")["boot_id"]
        self.running["agent"].kill()
        with hardware.machine() as machine:
            machine.reboot()
        self.start("agent", released=released)
        eventually(lambda: self.api.get("/v2/hosts/one")["boot_id"] != before)
        eventually(lambda: {van["state"] for van in self.api.all("vans")} == {"Ready"})

    def _answers(self):
        with suppress(OSError):
            return self.api.get("/healthcheck")
        return None


def mdevs_of(*bindings):
    return {van["uuid"] for each in bindings for van in each["vans"] if van["type"] == "MDEV"}


@pytest.mark.timeout(900)
def test_released_agents_work_with_the_new_conductor_and_are_upgraded_in_place(tmp_path):
    with ExitStack() as stack:
        site = Deployment(stack, tmp_path)
        api = site.api
        site.start("conductor", "api", "agent", released=True)
        eventually(lambda: len(api.all("deployables")) == 3)
        hardware = SimulatedHardware(tmp_path, "one")
        first, second = site.bind(SMALL, function("gzip")), site.bind(SMALL)

        site.stop("api", "conductor")
        for command in ("accel-manage db upgrade", "accel-status upgrade check"):
            program, *words = command.split()
            done = run(program, site.option, *words)
            assert done.returncode <= (program == "accel-status"), done.stdout + done.stderr
        site.start("conductor", "api")

        assert changes(api.binding(first), first) == []
        third = site.bind(SMALL, function("gzip"))
        site.release(second)
        assert hardware.mdevs().keys() == mdevs_of(first, third)
        site.reboot(hardware, released=True)
        assert hardware.mdevs().keys() == mdevs_of(first, third)
        assert hardware.fpga(FPGA).function == bitstreams.function_id("gzip")

        leased = site.bind(SMALL, duration=1)  # The released agent cannot say that it is unused.
        eventually(lambda: "upgrade it" in (api.binding(leased)["overdue"] or ""))

        site.stop("agent")
        card = hardware.fpga(FPGA)
        api.release(third)  # An order waits in the agent's queue.
        site.start("agent")
        eventually(lambda: len(api.all("vans")) == len(first["vans"]))
        assert (hardware.mdevs().keys(), hardware.fpga(FPGA).loads) == (mdevs_of(first), card.loads)

        fourth = site.bind(SMALL)
        site.reboot(hardware, released=False)
        assert hardware.mdevs().keys() == mdevs_of(first, fourth)
        site.release(first)
        site.release(fourth)
        assert hardware.mdevs() == {}
        assert [host["problems"] for host in api.get("/v2/fleet")["hosts"]] == [[]]

    logs = tmp_path.glob("*.log")
    assert [log.name for log in logs if "Traceback" in log.read_text()] == []
