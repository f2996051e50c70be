"""The simulated machines that have a name, and the options that a simulated machine needs."""

import json
from collections.abc import Callable

from accel.sim import machine
from accel.sim.cards.alveo import Alveo
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.fabric_manager import FabricManager
from accel.sim.machine import Machine

DEFAULT = "default"
BRIDGE_CLASS = "06"

H100_BUSES = (0x53, 0x64, 0x75, 0x86, 0x97, 0xA8, 0xB9, 0xCA)
"""As on a real machine, in the order of the cards' minor numbers."""
H100_MODULE_IDS = (7, 5, 6, 8, 1, 3, 4, 2)
"""Those of the same machine."""
NVSWITCH_BUSES = (0x05, 0x06, 0x07, 0x08)
L40S_BUSES = (0x26, 0x30, 0xA6, 0xB0)
ALVEO_BUSES = (0x3B, 0xAF)


def hgx_h100() -> Machine:
    """Return an HGX H100 server: four GPUs per NUMA node, each on a PCIe switch with one NIC.

    The GPUs' buses and module ids are from NVIDIA's capture of such a server, and the layout is
    that of Azure's ND v5. The bridges' addresses are made up.
    """
    made = Machine()
    for number, bus in enumerate(H100_BUSES):
        node, root = number // 4, bus - 4
        made.nvidia.append(
            NvidiaGpu(
                model="h100",
                address=_pci_address(bus),
                numa_node=node,
                pci_path=_behind_switch(root, port=1),
                persistent=True,
                module_id=H100_MODULE_IDS[number],
                nvswitch_links=18,
            )
        )
        made.plain.append(
            PlainCard(
                address=_pci_address(bus - 1),
                numa_node=node,
                pci_path=_behind_switch(root, port=0),
                name="Mellanox ConnectX-7",
                vendor="15b3",
                product="1021",
                kind="020700",
                interface=f"ib{number}",
            )
        )
    made.plain += [
        PlainCard(
            address=_pci_address(bus),
            pci_path=_behind_switch(NVSWITCH_BUSES[0] - 3, port),
            name="NVIDIA H100 NVSwitch",
            vendor="10de",
            product="22a3",
            kind="068000",
        )
        for port, bus in enumerate(NVSWITCH_BUSES)
    ]
    return made


def hgx_h100_shared() -> Machine:
    """Return the same server, with Fabric Manager in shared NVSwitch mode."""
    made = hgx_h100()
    made.fabric_manager = FabricManager()
    return made


def l40s() -> Machine:
    """Return a server with four L40S on the vGPU host driver."""
    return Machine(
        nvidia=[
            NvidiaGpu(
                model="l40s",
                address=_pci_address(bus),
                numa_node=number // 2,
                pci_path=_behind_root_port(bus - 1),
                interface="vfio",
            )
            for number, bus in enumerate(L40S_BUSES)
        ]
    )


def alveo() -> Machine:
    return Machine(
        alveos=[
            Alveo(address=_pci_address(bus), numa_node=node, pci_path=_behind_root_port(bus - 1))
            for node, bus in enumerate(ALVEO_BUSES)
        ]
    )


NAMED: dict[str, Callable[[], Machine]] = {
    DEFAULT: machine.default,
    "hgx-h100": hgx_h100,
    "hgx-h100-shared": hgx_h100_shared,
    "l40s": l40s,
    "alveo": alveo,
}


def drivers(simulated: Machine) -> list[str]:
    """Return the names of the drivers for the machine's cards, in order of precedence."""
    cards = {
        "nvidia_gpu_driver": simulated.nvidia,
        "xilinx_fpga_driver": simulated.alveos,
        "mdev_driver": simulated.gpus,
        "intel_fpga_driver": simulated.fpgas,
        "nvme_driver": simulated.drives,
        "pci_driver": simulated.plain,
    }
    return [name for name, found in cards.items() if found]


def device_specs(simulated: Machine) -> dict[str, list[str]]:
    """Return `device_spec` by section, for the drivers that offer only what is listed."""
    plain = [card for card in simulated.plain if not card.kind.startswith(BRIDGE_CLASS)]
    return {
        section: [json.dumps({"address": card.address}) for card in cards]
        for section, cards in (("pci", plain), ("nvme", simulated.drives))
        if cards
    }


def _pci_address(bus: int, slot: int = 0) -> str:
    return f"0000:{bus:02x}:{slot:02x}.0"


def _behind_root_port(root: int) -> tuple[str, ...]:
    """Return the `pci_path` of a card that is directly on a root port."""
    return f"pci0000:{root:02x}", _pci_address(root, 1)


def _behind_switch(root: int, port: int) -> tuple[str, ...]:
    """Return the `pci_path` of a card behind a switch's upstream and downstream ports."""
    return *_behind_root_port(root), _pci_address(root + 1), _pci_address(root + 2, port)
