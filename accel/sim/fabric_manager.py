"""NVIDIA's Fabric Manager and its client `fmpm`, after their user guide and source."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from accel.drivers import Holder, Output
from accel.drivers.host_access.device_nodes import NVSWITCH_DRIVER
from accel.drivers.host_access.sysfs import FABRIC_MANAGER_CONFIG
from accel.sim.cards.nvidia_state import DRIVER, NvidiaState
from accel.sim.pci_bus import Bus

PID = 910
H100_PARTITIONS = (
    (1, 2, 3, 4, 5, 6, 7, 8),
    *((1, 2, 3, 4), (5, 6, 7, 8)),
    *((1, 3), (2, 4), (5, 7), (6, 8)),
    *((module,) for module in range(1, 9)),
)
"""The module ids in each of an HGX H100's partitions, by partition id."""
BAD_PARAMETER, NOT_SUPPORTED, UNINITIALIZED, IN_USE = -1, -3, -4, -7
NOT_CONFIGURED, NOT_CONNECTED, NVLINK_ERROR = -8, -9, -10
ACTIONS = {"-l": "get partition list", "-a": "activate partition", "-d": "deactivate partition"}


@dataclass(kw_only=True)
class FabricManager:
    """The service. A reboot or a restart leaves no partition active."""

    mode: Literal[0, 1, 2] = 1
    """FABRIC_MODE: bare metal, shared NVSwitch, or vGPU."""
    state: Literal["running", "starting", "stopped"] = "running"
    has_fmpm: bool = True
    in_container: bool = False
    """The host does not have its configuration file."""
    partitions: tuple[tuple[int, ...], ...] = H100_PARTITIONS
    active: list[int] = field(default_factory=list)

    def restart(self) -> None:
        self.state, self.active = "running", []

    def populate(self, bus: Bus) -> None:
        """Add its configuration file, its client, and its hold on the switches."""
        if not self.in_container:
            bus.tree.add(FABRIC_MANAGER_CONFIG, f"FABRIC_MODE={self.mode}\nFABRIC_MODE_RESTART=0")
        if self.has_fmpm:
            bus.tree.tools["fmpm"].append(partial(self._fmpm, bus))
        if self.state != "stopped":
            switches = sum(card.driver == NVSWITCH_DRIVER for card in bus.cards)
            nodes = (f"/dev/nvidia-nvswitch{minor}" for minor in range(switches))
            bus.tree.holders += [Holder(PID, "nv-fabricmanage", node) for node in nodes]

    def _fmpm(self, bus: Bus, arguments: Sequence[str]) -> Output:
        """Run `fmpm`, which writes errors to stdout and exits with the library's return code."""
        flag = arguments[0]
        gpus = {card.module_id: card for card in bus.cards if isinstance(card, NvidiaState)}
        if self.state == "stopped":
            return Output(NOT_CONNECTED % 256, "Failed to connect to Fabric Manager instance.\n")
        if self.state == "starting":
            code = NOT_CONFIGURED
        elif self.mode == 0 or (self.mode, flag) == (2, "-a"):
            code = NOT_SUPPORTED
        elif flag == "-l":
            return Output(0, self._list(gpus))
        elif (number := int(arguments[1])) >= len(self.partitions):
            code = BAD_PARAMETER
        else:
            code = self._activate(number, gpus) if flag == "-a" else self._deactivate(number)
        said = f"Failed to {ACTIONS[flag]}. fmReturn: {code}\n" if code else ""
        return Output(code % 256, said)

    def _activate(self, number: int, gpus: dict[int | None, NvidiaState]) -> int:
        modules = set(self.partitions[number])
        if any(modules.intersection(self.partitions[each]) for each in self.active):
            return IN_USE
        # Before the H100, the service trains the links itself, through the GPUs' driver.
        if any(gpus[m].ampere and gpus[m].driver != DRIVER for m in modules if m in gpus):
            return NVLINK_ERROR
        self.active.append(number)
        return 0

    def _deactivate(self, number: int) -> int:
        if number not in self.active:
            return UNINITIALIZED
        self.active.remove(number)
        return 0

    def _list(self, gpus: dict[int | None, NvidiaState]) -> str:
        """Return the JSON of `fmpm -l`. From the H100 on, it has no UUIDs or addresses."""

        def describe(module: int, links: int) -> dict[str, object]:
            gpu = gpus.get(module)
            return {
                "physicalId": module,
                "uuid": "",
                "pciBusId": f"0000{gpu.address.upper()}" if gpu and gpu.ampere else "",
                "numNvLinksAvailable": links,
                "maxNumNvLinks": 18,
                "nvlinkLineRateMBps": 25781,
            }

        partitions = [
            {
                "partitionId": number,
                "isActive": int(number in self.active),
                "numGpus": len(modules),
                "gpuInfo": [describe(each, 18 if len(modules) > 1 else 0) for each in modules],
            }
            for number, modules in enumerate(self.partitions)
        ]
        counts = dict.fromkeys(("numPartitions", "maxNumPartitions"), len(partitions))
        return json.dumps({**counts, "partitionInfo": partitions})
