"""`accel serve` with its real host port, under the kernel lab's Linux."""

import json
import os
import shutil
import subprocess

import pytest

from tests import scenarios
from tests.kernel.hardware import KernelHardware
from tests.support.api import eventually, function, new_uuid, vgpu
from tests.support.hardware import GPU, PAC
from tests.support.processes import ROOT, Serve, run

DRIVERS = "[agent]\nenabled_drivers = mdev_driver, intel_fpga_driver\n"
# Emulation is some thirty times slower than the machine.
PATIENCE = "host_timeout = 600\n"

DOMAIN = """<domain type='qemu'><name>guest</name><memory unit='MiB'>64</memory>
  <os><type arch='x86_64' machine='q35'>hvm</type></os>
  <devices><controller type='usb' model='none'/><memballoon model='none'/>{}</devices>
</domain>"""


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    hardware = KernelHardware()
    config = scenarios.CONFIG.format(interval=5) + PATIENCE + DRIVERS
    serve = Serve(tmp_path_factory.mktemp("serve"), config=config)
    yield scenarios.Deployment(serve.api, hardware, serve.state / "bitstreams", serve)
    serve.kill()
    shutil.copy(serve.log, os.environ["OUT"])


def virsh(*arguments):
    done = subprocess.run(["virsh", "-q", "-c", "qemu:///system", *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def plugged(devices):
    for device in devices:
        yield device["qdev_id"]
        yield from plugged(device.get("pci_bridge", {}).get("devices", []))


class TestKernel(scenarios.Scenarios):
    def test_a_parent_that_is_no_pci_device_serves_too(self, deployment):
        (van,) = deployment.bind(vgpu("mtty-2"), "mtty")["vans"]

        assert van["info"] == {"parent": "mtty", "asked_type": "mtty-2"}
        assert deployment.hardware.mdevs() == {van["uuid"]: "mtty-2"}
        offers = deployment.api.deployable("one_mtty")["offers"]
        assert {o["name"]: (o["free"], o["total"]) for o in offers} == {
            "mtty-1": (0, 24),
            "mtty-2": (11, 12),
        }

    def test_libvirt_starts_a_guest_from_the_rendered_xml(self, deployment, tmp_path):
        instance = new_uuid()
        deployment.add_bitstream("guest")
        deployment.bind(vgpu(deployment.hardware.small), GPU, instance_uuid=instance)
        deployment.bind(function("guest"), PAC, instance_uuid=instance)
        aliases = {f"ua-accel-{van['uuid']}" for van in deployment.api.all("vans")}
        arguments = ["render", "--hypervisor", "libvirt", "--instance", instance]
        (tmp_path / "guest.xml").write_text(
            DOMAIN.format(run("accel", *arguments, env=deployment.agent.env).stdout)
        )
        subprocess.run([ROOT / "tools/kernel-lab/start-libvirt"], check=True)

        def seen():
            reply = json.loads(virsh("qemu-monitor-command", "guest", '{"execute": "query-pci"}'))
            return aliases <= set(plugged(reply["return"][0]["devices"]))

        virsh("create", "--validate", tmp_path / "guest.xml")
        try:
            assert len(aliases) == 2
            eventually(seen, 200)
        finally:
            virsh("destroy", "guest")
