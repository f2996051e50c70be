"""The main job, through the REST API and checked against the hardware.

These run unchanged on `accel serve`, on separate services, and on the real kernel, which keeps
the simulated host honest. Each importer provides a `deployment` fixture.
"""

import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from accel.sim import bitstreams
from tests.support.api import ARQS, bind_patch, eventually, function, new_uuid, vgpu
from tests.support.hardware import GPU, PAC

PAC_VF = "0000:05:00.1"
CONFIG = "[DEFAULT]\nhost = one\nperiodic_interval = {interval}\n"


@dataclass
class Deployment:
    api: object
    hardware: object
    bitstreams: object
    agent: object
    host: str = "one"

    def name(self, address):
        return f"{self.host}_{address}"

    def try_bind(self, group, address, **fields):
        chosen = self.api.deployable(self.name(address))["uuid"]
        return self.api.try_bind(group, wait=300, deployable_uuid=chosen, **fields)

    def bind(self, group, address, **fields):
        reply = self.try_bind(group, address, **fields)
        assert reply.status == 201, reply.body
        return reply.json

    def add_bitstream(self, name, body=b"", **options):
        image = bitstreams.build(name, body=body, **options)
        self.bitstreams.mkdir(exist_ok=True)
        (self.bitstreams / f"{name}.gbs").write_bytes(image)
        return image[-32 - len(body) :]

    def settle(self):
        eventually(lambda: all(v["state"] == "Ready" for v in self.api.all("vans")), 200)


class Scenarios:
    @pytest.fixture(autouse=True)
    def leave_nothing(self, deployment):
        yield
        for instance in {
            arq["instance_uuid"] for arq in deployment.api.all("accelerator_requests")
        }:
            if instance:
                deployment.api.expect(204, "DELETE", f"{ARQS}?instance={instance}")
        eventually(lambda: not deployment.api.all("vans"), 200)
        assert deployment.hardware.mdevs() == {}

    @pytest.mark.short
    def test_a_bind_creates_an_mdev_with_the_uuid_of_the_van(self, deployment):
        api, hardware, instance = deployment.api, deployment.hardware, new_uuid()
        (arq,) = api.arqs(vgpu(hardware.small))
        patch = {arq: bind_patch(api.deployable(deployment.name(GPU)), instance)}

        api.expect(202, "PATCH", f"{ARQS}?wait=300", patch)

        (bound,) = api.all("accelerator_requests", f"instance={instance}&bind_state=resolved")
        (van,) = api.all("vans", f"instance={instance}")
        assert (bound["state"], bound["attach_handle_type"]) == ("Bound", "MDEV")
        assert bound["attach_handle_uuid"] == van["uuid"]
        assert bound["attach_handle_info"] == {
            "domain": "0000",
            "bus": "06",
            "device": "00",
            "function": "0",
            "asked_type": hardware.small,
        }
        assert hardware.mdevs() == {van["uuid"]: hardware.small}

    def test_an_excluded_type_is_refused_and_served_after_the_release(self, deployment):
        """Known fault: a card that was full of one type is asked for another. A binding gets it,
        with no operator step.
        """
        hardware = deployment.hardware
        small = deployment.bind(vgpu(hardware.small), GPU)

        refused = deployment.try_bind(vgpu(hardware.large), GPU)
        assert refused.status == 409
        assert re.search(r"cannot share it with 1 x .+ \(in use\)", refused.fault)

        deployment.api.release(small)
        large = deployment.bind(vgpu(hardware.large, 2), GPU)
        assert hardware.mdevs() == {van["uuid"]: hardware.large for van in large["vans"]}

    @pytest.mark.short
    def test_a_bitstream_is_programmed_read_back_and_not_programmed_twice(self, deployment):
        api, hardware = deployment.api, deployment.hardware
        payload = deployment.add_bitstream("aes", random.Random(1).randbytes(256 * 1024))
        loads = hardware.loads()

        first = deployment.bind(function("aes"), PAC)

        (van,) = first["vans"]
        assert hardware.received(payload)
        assert van["details"] == {"function_id": bitstreams.function_id("aes")}
        assert van["info"] == {"domain": "0000", "bus": "05", "device": "00", "function": "1"}
        assert hardware.driver_of(PAC_VF) == "vfio-pci"

        api.release(first)
        deployment.settle()
        assert hardware.driver_of(PAC_VF) == "dfl-pci"
        by_id = {"resources:FPGA": "1", "accel:function_id": bitstreams.function_id("aes")}
        deployment.bind(by_id, PAC)
        assert hardware.loads() == loads + 1

    def test_a_failed_programming_does_not_bind_and_the_card_recovers(self, deployment):
        api, hardware, instance = deployment.api, deployment.hardware, new_uuid()
        payload = deployment.add_bitstream("sha")

        def try_bind(**fields):
            """An inspection that meets our own rebind closes the card until the next one."""

            def admitted():
                reply = deployment.try_bind(function("sha"), PAC, **fields)
                closed = reply.status == 409 and "its device is unusable" in reply.fault
                return [] if closed else [reply]

            return eventually(admitted, 200)[0]

        for _ in range(2):  # With the port on its VF, and then, after the recovery, on the PF.
            hardware.fail_next_load()
            failed = try_bind(instance_uuid=instance)
            assert failed.status == 409
            assert "reconfig CRC error" in failed.fault
            deployment.settle()
            hardware.rebind_fpga()
        arqs = api.all("accelerator_requests", f"instance={instance}")
        assert [(a["state"], a["attach_handle_type"]) for a in arqs] == [("BindFailed", "")] * 2

        hardware.fail_next_load()
        assert "reconfig CRC error" in try_bind().fault
        deployment.bind({"resources:FPGA": "1", "accel:bitstream_id": "sha"}, PAC)
        assert hardware.received(payload)

    def test_a_sole_owner_reprograms_its_region_while_it_has_it_open(self, deployment):
        deployment.add_bitstream("first")
        payload = deployment.add_bitstream("second", b"more")
        (van,) = deployment.bind(function("first"), PAC)["vans"]

        with deployment.hardware.held(PAC_VF):
            path, body = f"/v2/vans/{van['uuid']}/program?wait=300", {"function_name": "second"}
            after = deployment.api.expect(200, "POST", path, body).json

        assert (after["info"], after["bitstream"]["id"]) == (van["info"], "second")
        assert deployment.hardware.received(payload)

    def test_a_bitstream_for_another_interface_never_reaches_the_card(self, deployment):
        deployment.add_bitstream("alien", interface=new_uuid())
        loads = deployment.hardware.loads()

        refused = deployment.try_bind(function("alien"), PAC)

        assert refused.status == 409
        assert "is built for interface" in refused.fault
        assert deployment.hardware.loads() == loads

    def test_a_foreign_mdev_survives_and_counts(self, deployment):
        """Known fault: other software makes an mdev. It survives, and uses up capacity."""
        api, hardware, foreign = deployment.api, deployment.hardware, new_uuid()
        hardware.create_mdev(hardware.large, foreign)
        try:
            eventually(lambda: api.free(deployment.name(GPU))[hardware.large] == 1, 200)
            assert "held by other software" in deployment.try_bind(vgpu(hardware.small), GPU).fault
            ours = deployment.bind(vgpu(hardware.large), GPU)
            assert deployment.try_bind(vgpu(hardware.large), GPU).status == 409
            api.release(ours)
            deployment.settle()
            assert hardware.mdevs() == {foreign: hardware.large}
        finally:
            hardware.remove_mdev(foreign)
        eventually(lambda: api.free(deployment.name(GPU))[hardware.small] == 4, 200)

    def test_the_same_vans_return_after_the_host_lost_them(self, deployment):
        api, hardware = deployment.api, deployment.hardware
        deployment.add_bitstream("zip")
        gpus = deployment.bind(vgpu(hardware.small, 2), GPU)
        fpga = deployment.bind(function("zip"), PAC)
        before = hardware.mdevs()

        deployment.agent.kill()
        for name in before:
            hardware.remove_mdev(name)
        hardware.rebind_fpga()
        assert (hardware.mdevs(), hardware.driver_of(PAC_VF)) == ({}, None)
        deployment.agent.start()

        assert hardware.mdevs() == before == {van["uuid"]: hardware.small for van in gpus["vans"]}
        assert hardware.driver_of(PAC_VF) == "vfio-pci"
        for binding in (gpus, fpga):
            assert api.binding(binding)["vans"] == binding["vans"]

    @pytest.mark.parametrize("address", [GPU, PAC])
    @pytest.mark.short
    def test_what_a_guest_still_holds_is_withheld_until_it_lets_go(self, deployment, address):
        """Known fault: a removal stays busy, or fails. The place is out of use until it
        is clean.
        """
        api, hardware = deployment.api, deployment.hardware
        deployment.add_bitstream("old")
        deployment.add_bitstream("new")
        old, new = {
            GPU: (vgpu(hardware.small), vgpu(hardware.large)),
            PAC: (function("old"), function("new")),
        }[address]
        binding = deployment.bind(old, address)
        van, loads = binding["vans"][0]["uuid"], hardware.loads()

        with hardware.held(van if address == GPU else PAC_VF):
            api.release(binding)
            refused = deployment.try_bind(new, address)
            assert refused.status == 409
            assert "released but still open" in refused.fault
            assert api.get(f"/v2/vans/{van}")["state"] == "Withheld"
            assert hardware.loads() == loads
            assert (van in hardware.mdevs()) == (address == GPU)

        deployment.settle()
        deployment.bind(new, address)

    def test_simultaneous_binds_for_types_that_exclude_each_other_never_mix(self, deployment):
        """Known fault: two vGPU types race for one card. One type wins; the other is refused."""
        api, hardware = deployment.api, deployment.hardware
        profiles = [api.profile(vgpu(kind)) for kind in (hardware.small, hardware.large)]
        chosen = api.deployable(deployment.name(GPU))["uuid"]
        together = threading.Barrier(32)

        def bind(number):
            together.wait()
            profile = profiles[number % 2]
            return api.try_bind(wait=300, device_profile_name=profile, deployable_uuid=chosen)

        with ThreadPoolExecutor(32) as pool:
            replies = list(pool.map(bind, range(32)))

        won = {v["uuid"]: v["offer"] for r in replies if r.status == 201 for v in r.json["vans"]}
        assert list(won.values()) in ([hardware.small] * 4, [hardware.large] * 2)
        assert hardware.mdevs() == won
        assert {r.json["code"] for r in replies if r.status != 201} == {"refused"}
