"""An NVMe drive, as the kernel and nvme-cli show it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from accel.drivers import Output
from accel.sim.pci_bus import Bus, Card
from accel.sim.sysfs_tree import Node

INVALID_OPCODE = Output(1, "", "NVMe status: Invalid Command Opcode(0x4001)")
IN_PROGRESS = Output(1, "", "NVMe status: Sanitize In Progress(0x1d)")
SUCCEEDED, RUNNING, FAILED = 1, 2, 3
STATUS_TEXTS = ("Never sanitized.", "Completed.", "In progress.", "Failed.", "Completed.")
KEYED_BY_STATUS_TEXT = ("2.7", "2.7.1", "2.8")
"""These releases of nvme-cli print the status under its own text, and not under "status"."""
RENAMED_IN_3 = {
    "id ctrl": "id-ctrl",
    "id ns-list": "list-ns",
    "log sanitize": "sanitize-log",
    "log smart": "smart-log",
}


@dataclass(kw_only=True)
class Drive(Card):
    drivers = ("nvme",)

    driver: str | None = "nvme"
    vendor: str = "1b36"
    product: str = "0010"
    serial: str = "SIM0001"
    controller: int = 0
    subsystem: int = 7
    """The subsystem's number. Disks are named after it, not after their controller."""
    cmic: int = 0
    sanicap: int = 0
    oacs: int = 0b1010
    fna: int = 0
    data: dict[int, str] = field(default_factory=lambda: {1: ""})
    """What each namespace holds."""
    unvmcap: int = 0
    """The bytes that are in no namespace."""
    writes: int = 0
    counted: dict[int, str] = field(default_factory=dict)
    """`data` when `writes` was last brought up to date. Tests write by changing `data`."""
    detached: list[int] = field(default_factory=list)
    mounted: list[str] = field(default_factory=list)
    """Disks or partitions with an ext4 on them. Machine.opened has other exclusive users."""
    holders: dict[str, str] = field(default_factory=dict)
    sanitize_status: int = 0
    sanitize_polls: int = 2
    """How many readings of the log a sanitize lasts."""
    polls_left: int = 0
    broken: bool = False
    """A sanitize fails, and a format claims success but erases nothing."""
    erasures: list[str] = field(default_factory=list)
    overwrite_passes: int = 0
    """How many times the last overwrite wrote the drive."""
    cli_version: str = "2.8"
    """The host's nvme-cli. Version 3 is built without its deprecated command names."""

    def populate(self, bus: Bus) -> None:
        tree = bus.tree
        path = bus.add(self, self, self.vendor, self.product, "010802")
        tree.add_attributes(
            path, {"enable": int(self.driver == "nvme" or self.address in bus.opened)}
        )
        tree.tools["nvme"].append(self._nvme)
        tree.tools["blkdiscard"].append(self._zero)
        if self.driver != "nvme":
            return
        controller = f"{path}/nvme/nvme{self.controller}"
        subsystem = f"/sys/devices/virtual/nvme-subsystem/nvme-subsys{self.subsystem}"
        tree.add(f"{controller}/state", "live")
        tree.add_device(controller, f"/dev/nvme{self.controller}")
        tree.add(f"{controller}/serial", self.serial.ljust(20))
        tree.add_link(f"/sys/class/nvme-subsystem/nvme-subsys{self.subsystem}", subsystem)
        tree.add_link(f"{subsystem}/nvme{self.controller}", controller)
        for disk, number in self._disks().items():
            hidden = disk.replace(f"{self.subsystem}n", f"{self.subsystem}c{self.controller}n")
            partition = f"{disk}p1"
            places = {
                hidden: f"{controller}/{hidden}",
                disk: f"{subsystem}/{disk}",
                partition: f"{subsystem}/{disk}/{partition}",
            }
            for name, place in places.items():
                tree.add_attributes(
                    place, {"partition": 1} if name == partition else {"nsid": number}
                )
                tree.add_device(place, None if name == hidden else f"/dev/{name}")
                tree.add_link(f"/sys/class/block/{name}", place)
                if name in self.mounted:
                    tree.add_entry(f"/sys/fs/ext4/{name}")
                if holder := self.holders.get(name):
                    tree.add_link(
                        f"{place}/holders/{holder}", f"/sys/devices/virtual/block/{holder}"
                    )
            tree.nodes[f"/dev/{disk}"] = Node([f"/dev/{disk}", f"/dev/{partition}"])

    def _disks(self) -> dict[str, int]:
        """Return the namespace id of each attached disk, by the disk's name."""
        attached = sorted(self.data.keys() - self.detached)
        return {f"nvme{self.subsystem}n{n}": number for n, number in enumerate(attached, 1)}

    def _count_writes(self) -> None:
        """Raise the SMART write counter if `data` has been changed since the last call."""
        self.writes += any(text and text != self.counted.get(n) for n, text in self.data.items())
        self.counted = {number: text for number, text in self.data.items() if text}

    def _zero(self, arguments: Sequence[str]) -> Output | None:
        """Handle `blkdiscard --zeroout` on one of the drive's disks."""
        number = self._disks().get(arguments[1].removeprefix("/dev/"))
        if self.driver != "nvme" or number is None:
            return None
        self._count_writes()
        self.erasures.append(f"zero {number}")
        if not self.broken:
            self.data[number] = ""
        return Output(0)

    def _nvme(self, arguments: Sequence[str]) -> Output | None:
        """Handle an nvme-cli command. Return None if it is for another drive."""
        if list(arguments) == ["version"]:
            return Output(0, f"nvme version {self.cli_version} (git {self.cli_version})\n")
        words, _, rest = " ".join(arguments).partition(" /dev/")
        name, *flags = rest.split()
        options = dict(each.removeprefix("--").partition("=")[::2] for each in flags)
        if self.driver != "nvme" or name not in (f"nvme{self.controller}", *self._disks()):
            return None
        if words in (RENAMED_IN_3 if self.cli_version.startswith("2.") else RENAMED_IN_3.values()):
            return Output(1, "", f"ERROR: Invalid sub-command '{arguments[0]}'")
        self._count_writes()
        match RENAMED_IN_3.get(words, words):
            case "id-ctrl":
                identity = {"sanicap": self.sanicap, "oacs": self.oacs, "fna": self.fna}
                return Output(
                    0, json.dumps({"cmic": self.cmic, "unvmcap": self.unvmcap, **identity})
                )
            case "smart-log":
                return Output(0, json.dumps({"host_write_commands": self.writes}))
            case "list-ns":
                numbers = self.data if "all" in options else self._disks().values()
                return Output(0, "".join(f"[{i:4}]:{n:#x}\n" for i, n in enumerate(numbers)))
            case "sanitize-log":
                return self._sanitize_log(name)
            case _ if self.sanitize_status == RUNNING:
                return IN_PROGRESS
            case "read":
                return Output(0, self.data[self._disks()[name]].ljust(512, "\0"), "read: Success")
            case "sanitize" if "owpass" in options and options["sanact"] != "3":
                return Output(1, "", "SANACT is not Overwrite")
            case "sanitize" if self.sanicap & {"4": 1, "2": 2, "3": 4}[options["sanact"]]:
                self.erasures.append(f"sanitize {options['sanact']}")
                if options["sanact"] == "3":
                    self.overwrite_passes = int(options.get("owpass", 0)) or 16
                self.sanitize_status, self.polls_left = RUNNING, self.sanitize_polls
                return Output(0)
            case "format" if self.oacs & 0b10 and (options["ses"] == "1" or self.fna & 0b100):
                number = int(options["namespace-id"])
                self.erasures.append(f"format {number} {options['ses']}")
                if not self.broken:
                    self.data |= dict.fromkeys(self.data if self.fna & 0b10 else [number], "")
                return Output(0, f"Success formatting namespace:{number:x}\n")
        return INVALID_OPCODE

    def _sanitize_log(self, name: str) -> Output:
        """Return the sanitize log. Each reading brings a running sanitize nearer its end."""
        if not self.sanicap:
            return Output(1, "", "NVMe status: Invalid Field in Command(0x4002)")
        if self.sanitize_status == RUNNING:
            self.polls_left -= 1
            if self.polls_left < 0:
                self.sanitize_status = FAILED if self.broken else SUCCEEDED
                self.data = self.data if self.broken else dict.fromkeys(self.data, "")
        erased = self.sanitize_status == SUCCEEDED and not any(self.data.values())
        text = STATUS_TEXTS[self.sanitize_status]
        key = text if self.cli_version in KEYED_BY_STATUS_TEXT else "status"
        status = {
            "global_erased": int(erased),
            "no_cmplted_passes": self.overwrite_passes,
            key: f"({self.sanitize_status}) {text}",
        }
        return Output(0, json.dumps({name: {"sprog": 65535, "sstat": status}}))
