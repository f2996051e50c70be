"""One `accel serve` and one libvirtd for all these tests, since each is slow to start."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from accel import hypervisor
from accel.client import Client
from tests import scenarios
from tests.kernel.hardware import KernelHardware
from tests.kernel.virt.guests import BIG, EDU, FAR, SWITCHED, Domains, running_libvirtd
from tests.support.api import eventually, function, vgpu
from tests.support.pools import cores
from tests.support.processes import Serve

CONFIG = f"""[DEFAULT]
host = localhost
periodic_interval = 600
host_timeout = 6000
[agent]
operation_timeout = 600
allow_unwiped_fpgas = true
enabled_drivers = mdev_driver, intel_fpga_driver, pci_driver, cpu_pool_driver
[pci]
device_spec = [{{"address": "{EDU}"}}, {{"address": "{FAR}"}}]
device_spec = {{"address": "{SWITCHED}", "physical_network": "switch"}}
device_spec = {{"address": "{BIG}"}}
allow_without_reset = {EDU}, {FAR}, {SWITCHED}, {BIG}
[cpu_pools]
exclusive = fast:3
"""


@contextmanager
def serving(directory, config, log_name):
    serve = Serve(directory, config=config)
    try:
        yield serve
    finally:
        serve.kill()
        shutil.copy(serve.log, Path(os.environ["OUT"], log_name))


def connect(serve):
    return Client(serve.env["ACCEL_URL"], serve.env["ACCEL_TOKEN"], timeout=300)


@pytest.fixture(scope="package")
def serve(tmp_path_factory):
    hardware = KernelHardware()
    with serving(tmp_path_factory.mktemp("serve"), CONFIG, "virt-serve.log") as serve:
        deployment = scenarios.Deployment(serve.api, hardware, serve.state / "bitstreams", serve)
        deployment.add_bitstream("vm")
        yield serve


@pytest.fixture(scope="package")
def service(serve):
    with connect(serve) as client:
        edu, far = card("11E8") | {"trait:CUSTOM_SWITCH": "forbidden"}, card("10D3")
        switched, big = card("11E8") | {"trait:CUSTOM_SWITCH": "required"}, card("1110")
        client.create_profile("switched", [switched])
        client.create_profile("big", [big])
        client.create_profile("neighbours", [switched, big, cores()])
        client.create_profile("vgpu", [vgpu(KernelHardware.small)])
        client.create_profile("serial", [vgpu("mtty-2")])
        client.create_profile("far", [far])
        client.create_profile("pair", [vgpu(KernelHardware.small), edu])
        client.create_profile("cards", [edu, function("vm")])
        yield client


def card(product):
    return {"resources:CUSTOM_PCI": "1", f"trait:CUSTOM_PCI_PRODUCT_ID_{product}": "required"}


@pytest.fixture
def client(service):
    yield service
    for van in service.vans():
        if van.attachment:
            service.clear_attachment(van.uuid)
    for binding in service.bindings():
        service.release(binding.uuid)
    eventually(lambda: not service.vans(), 300)


@pytest.fixture(scope="package")
def libvirtd(serve, tmp_path_factory):
    with running_libvirtd(tmp_path_factory.mktemp("bindings")):
        yield


@pytest.fixture
def domains(libvirtd, client):
    """It ends before `client`, since a device that a guest has cannot be released."""
    domains = Domains()
    yield domains
    domains.remove_all()


@pytest.fixture
def virt(libvirtd):
    with hypervisor.load("libvirt", "qemu:///system", timeout="300") as plugin:
        yield plugin
