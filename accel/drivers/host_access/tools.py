"""What the privileged helper allows: the programs, each with its only permitted arguments."""

import errno
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

DIRECTORIES = ("/usr/sbin", "/usr/bin", "/usr/local/sbin", "/usr/local/bin", "/sbin", "/bin")
ADDRESS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
NVME = r"/dev/nvme[0-9]+"
UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
CACHED_IMAGE = r"/.*/[0-9a-f]{64,128}"


@dataclass(frozen=True)
class Tool:
    """A program that the privileged helper may run, and the directories to look for it in."""

    forms: Sequence[Sequence[str]]
    """The allowed command lines, each with one regular expression for each argument."""
    directories: Sequence[str] = DIRECTORIES

    def allows(self, arguments: Sequence[str]) -> bool:
        """Return whether the arguments match one of the allowed command lines."""
        fitting = (form for form in self.forms if len(form) == len(arguments))
        return any(all(map(re.fullmatch, form, arguments)) for form in fitting)


# XRT's other forms of `program` write the flash.
_XRT = ("/opt/xilinx/xrt/bin", *DIRECTORIES)
_XRT_LOAD = Tool([["program", "--device", ADDRESS, "--user", CACHED_IMAGE]], _XRT)

TOOLS: Mapping[str, Tool] = {
    "blkdiscard": Tool([["--zeroout", f"{NVME}n[0-9]+"]]),
    "fmpm": Tool([["-l"], ["-[ad]", "[0-9]{1,2}"]]),
    "fpgaconf": Tool([[ADDRESS, CACHED_IMAGE]]),
    "mdevctl": Tool([["list", "--defined", "--uuid", UUID], ["undefine", "--uuid", UUID]]),
    "sriov-manage": Tool([["-[de]", ADDRESS]], ("/usr/lib/nvidia",)),
    "modprobe": Tool([["[a-z0-9_]*vfio[-_]pci|nvme|nvidia-uvm"]]),
    "nvidia-smi": Tool([["-i", ADDRESS, "-pm", "[01]"], ["-i", ADDRESS, "--gpu-reset"]]),
    "nvidia_gpu_tools.py": Tool(
        [["--gpu-bdf", ADDRESS, "--force-mig-off-after-reset|--query-mig-mode"]]
    ),
    "nvme": Tool(
        [
            ["version"],
            ["id-ctrl|sanitize-log|smart-log", NVME, "--output-format=json"],
            ["id", "ctrl", NVME, "--output-format=json"],
            ["log", "sanitize|smart", NVME, "--output-format=json"],
            ["list-ns", NVME],
            ["list-ns", NVME, "--all"],
            ["id", "ns-list", NVME],
            ["id", "ns-list", NVME, "--all"],
            ["read", f"{NVME}n[0-9]+", "--data-size=512"],
            ["sanitize", NVME, "--sanact=[24]"],
            ["sanitize", NVME, "--sanact=3", "--owpass=1"],
            ["format", NVME, "--namespace-id=[0-9]+", "--ses=[12]", "--force", "--timeout=[0-9]+"],
        ]
    ),
    "xbmgmt": Tool([["reset", "--device", ADDRESS, "--force"]], _XRT),
    "xbutil": _XRT_LOAD,
    "xrt-smi": _XRT_LOAD,
}


def refusal(what: str) -> PermissionError:
    """Return the error with which the privileged helper refuses to do `what`."""
    return PermissionError(errno.EPERM, f"accel's privileged helper does not allow {what}")


def require_gpu_address(address: str) -> None:
    """Raise the helper's refusal unless the argument is a PCI address."""
    if not re.fullmatch(ADDRESS, address):
        raise refusal(f"{address!r} as a GPU's address")


def find(name: str) -> str | None:
    """Return a tool's path, or None. PATH is not searched, because the caller controls it."""
    paths = (os.path.join(directory, name) for directory in TOOLS[name].directories)
    return next(filter(os.path.isfile, paths), None)
