"""Hosts of eight GPUs and eight NICs, and the groups that ask for them."""

import json
from dataclasses import replace

from accel.sim import named_machines
from accel.sim.machine import Machine

NIC = {"resources:CUSTOM_PCI": "1"}
CONFIG = f"""
[agent]
enabled_drivers = nvidia_gpu_driver, mdev_driver, pci_driver
[pci]
device_spec = {json.dumps({"vendor_id": "15b3", "product_id": "1021"})}
"""


def gpus(count=1, resource_class="PGPU", **keys):
    return {f"resources:{resource_class}": str(count), **{f"accel:{k}": v for k, v in keys.items()}}


def nics(count):
    return {**NIC, "accel:count": str(count)}


def pcie_host(model, cards=8, with_nics=False):
    """Laid out as an HGX server, with no NVLink."""
    board = named_machines.hgx_h100()
    where = ("address", "numa_node", "pci_path")
    return Machine(
        nvidia=[
            type(card)(model=model, **{name: getattr(card, name) for name in where})
            for card in board.nvidia[:cards]
        ],
        plain=board.plain[:cards] if with_nics else [],
    )


def partitioned_host(with_nics=False):
    """Eight H100 under Fabric Manager in shared mode."""
    board = named_machines.hgx_h100_shared()
    return board if with_nics else replace(board, plain=board.plain[8:])
