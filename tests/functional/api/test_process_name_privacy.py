"""Only a caller who sees all projects learns which process holds a device."""

import errno

import pytest

from accel.drivers.nvidia import clients
from accel.drivers.nvidia.driver import NvidiaGpuDriver
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.host import SimulatedHost
from accel.sim.machine import Process
from tests.support.nvidia import CARD, CONTAINER, OTHER, running

MANAGER = {"X-Roles": "manager,member,reader", "X-Project-Id": "admin-project"}
PID = 4194301


def cards():
    return [NvidiaGpu(address=address, model="l40s") for address in (CARD, OTHER)]


@pytest.mark.parametrize("name", ["secret-train", "x, (pid 1) secret", "secret'\"\\é secret"])
def test_no_route_names_a_holder_to_a_project(tmp_path, name):
    with running(tmp_path, *cards()) as rig:
        binding = rig.bind(CONTAINER, on=CARD)
        with rig.hardware["one"].machine() as machine:
            machine.processes = [
                Process(PID, name, given=["/dev/nvidia0"]),
                Process(PID + 1, name, opened=["/dev/nvidia1"]),
            ]
        rig.release(binding)
        rig.advance(120, step=60)
        manager = rig.api.with_headers(MANAGER)
        for path, told in [
            ("deployables", "held by a process of the host"),
            ("devices", "held by a process of the host"),
            ("vans", "a container"),
            ("fleet", "a container"),
        ]:
            whole = rig.api.expect(200, "GET", f"/v2/{path}").body.decode()
            assert "secret" in whole
            assert "(pid 419430" in whole
            shown = str(manager.get(f"/v2/{path}"))
            assert told in shown
            assert "secret" not in shown
            assert "419430" not in shown


def test_a_failed_bind_does_not_name_the_holder_to_a_service(tmp_path, monkeypatch):
    def opened_meanwhile(driver, *arguments):
        with driver.host.machine() as machine:
            machine.processes = [Process(PID, "secret", opened=["/dev/nvidia0"])]
        return prepare(driver, *arguments)

    prepare = NvidiaGpuDriver.prepare
    monkeypatch.setattr(NvidiaGpuDriver, "prepare", opened_meanwhile)
    monkeypatch.setattr(clients, "PAUSE", 0)
    with running(tmp_path, cards()[0]) as rig:
        profile = rig.api.profile({"resources:PGPU": "1"})
        service = rig.api.with_headers({**MANAGER, "X-Roles": "service"})
        binding = service.try_bind(device_profile_name=profile).json
        rig.settle()

        assert "secret" in rig.api.binding(binding)["fault"]
        again = service.try_bind(
            device_profile_name=profile, **{k: binding[k] for k in ("uuid", "instance_uuid")}
        )
        assert again.status == 409
        for shown in (again.body.decode(), str(service.binding(binding))):
            assert "a process of the host" in shown
            assert "secret" not in shown


def test_a_process_that_cannot_be_examined_is_not_named_either(tmp_path, monkeypatch):
    def stuck(_host, _nodes):
        raise TimeoutError(errno.ETIMEDOUT, f"/proc/{PID} did not answer in 30 s")

    monkeypatch.setattr(SimulatedHost, "holders", stuck)
    with running(tmp_path, *cards()) as rig:
        assert f"/proc/{PID}" in str(rig.api.all("hosts"))
        assert "/proc/PID did not" in str(rig.api.with_headers(MANAGER).all("hosts"))
