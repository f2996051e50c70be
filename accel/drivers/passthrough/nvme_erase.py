"""Erases an NVMe drive through nvme-cli."""

import json
import re
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from accel.backoff import Backoff
from accel.drivers.contract.driver import DriverError, Replaced
from accel.drivers.contract.storage import DriveReading
from accel.drivers.host_access import pci, usage
from accel.drivers.passthrough import vfio_groups
from accel.drivers.passthrough.nvme_erase_policy import EraseMethod, ErasePolicy

T = TypeVar("T")
HOST_DRIVER = "nvme"
STARTUP = 60
"""Seconds for the kernel to bring a controller or its namespaces up."""
SANITIZE_ACTIONS = {
    EraseMethod.CRYPTO: ["--sanact=4"],
    EraseMethod.BLOCK: ["--sanact=2"],
    EraseMethod.OVERWRITE: ["--sanact=3", "--owpass=1"],  # The default is 16 passes.
}
NAMES_IN_3 = {
    "id-ctrl": "id ctrl",
    "list-ns": "id ns-list",
    "sanitize-log": "log sanitize",
    "smart-log": "log smart",
}
"""nvme-cli 3 renames these commands, and may be built without the old names."""
OACS_NAMESPACES = 1 << 3
FNA_ERASES_ALL, FNA_CRYPTO = 1 << 1, 1 << 2
CMIC_SHARED = 0b11
"""The subsystem may have another port, or another controller."""
SUCCEEDED, RUNNING = (1, 4), 2


class SanitizeLog(NamedTuple):
    status: int
    unwritten: bool
    """Nothing has been written since the last sanitize."""


def why_media_shared(function: pci.Function) -> str | None:
    """An erase reaches the whole subsystem, which may have other controllers."""
    host = function.host
    own = host.names(f"{function.path}/nvme")
    for subsystem in host.glob("/sys/class/nvme-subsystem", "*"):
        members = {name for name in host.names(subsystem) if re.fullmatch("nvme[0-9]+", name)}
        if members & {*own} and (others := sorted(members - {*own})):
            return f"{function.address} shares its media with {', '.join(others)}"
    return None


def live_controller(function: pci.Function) -> str | None:
    host, path = function.host, f"{function.path}/nvme"
    return next(
        (n for n in host.names(path) if host.read_optional(f"{path}/{n}/state") == "live"), None
    )


def read_serial(function: pci.Function) -> str | None:
    """The host sees it only while its own driver has the controller."""
    controller = live_controller(function)
    return controller and function.host.read(f"{function.path}/nvme/{controller}/serial").strip()


def require_serial(function: pci.Function, expected: str | None) -> None:
    found = read_serial(function)
    if expected and found is not None and found != expected:
        raise Replaced(
            f"{function.address} is now the drive with serial {found!r}, "
            f"not {expected!r}, which was handed out"
        )


class DriveEraser:
    def __init__(
        self, function: pci.Function, timeout: float, policy: ErasePolicy, *, may_share: bool
    ) -> None:
        self._policy, self._may_share = policy, may_share
        self._function, self._host, self._timeout = function, function.host, timeout
        self._deadline = time.monotonic() + timeout
        self._controller = live_controller(function) or ""

    def start(self) -> None:
        """Bring the controller up on the host's driver."""
        if not self._host.exists(f"/sys/bus/pci/drivers/{HOST_DRIVER}"):
            self._host.run("modprobe", [HOST_DRIVER])
        self._function.bind(HOST_DRIVER)
        self._controller = self._wait(
            "starting its controller", lambda: live_controller(self._function), STARTUP
        )

    def why_not_erasable(self) -> str | None:
        """Why it cannot be erased as asked, or not alone. The controller must be live.

        sysfs shows no controller that a guest or another host has, so the drive is asked too.
        """
        if shared := why_media_shared(self._function):
            return shared
        if not self._may_share and self._identity["cmic"] & CMIC_SHARED:
            return (
                f"{self._function.address} may share its media with another port or controller; "
                "see [nvme] allow_shared_media"
            )
        method = self._policy.choose_method(self._identity)
        if method is None:
            return self._policy.unmet_message(self._function.address)
        if method is EraseMethod.ZERO and not self._host.has_tool("blkdiscard"):
            return (
                f"writing zeroes to {self._function.address} needs blkdiscard; install util-linux"
            )
        return None

    def read_drive(self) -> DriveReading:
        """The controller must be live."""
        found = read_serial(self._function)
        if found is None:
            raise DriverError(f"the controller of {self._function.address} is not live")
        return DriveReading(found, int(self._json("smart-log")["host_write_commands"]))

    def run(self, expected_serial: str | None) -> None:
        self.start()
        require_serial(self._function, expected_serial)
        if why := self.why_not_erasable():
            raise DriverError(f"it cannot be erased: {why}")
        method = self._policy.choose_method(self._identity)
        if method in SANITIZE_ACTIONS:
            self._sanitize(SANITIZE_ACTIONS[method])
        elif method is EraseMethod.FORMAT:
            erases_all = bool(self._identity["fna"] & FNA_ERASES_ALL)
            self._erase_namespaces(self._format, "formatted", erases_all=erases_all)
        else:
            self._erase_namespaces(self._zero, "zeroed", erases_all=False)

    def _sanitize(self, action: Sequence[str]) -> None:
        # One that an earlier attempt started goes on through resets and reboots.
        log = self._wait("sanitizing", self._finished)
        if log.status in SUCCEEDED and log.unwritten:
            return
        vfio_groups.require_unused_by_host(self._function)
        self._nvme("sanitize", *action)
        ran = self._log().status == RUNNING
        log = self._wait("sanitizing", self._finished)
        # The log may still be telling of a sanitize from before the last owner.
        if log.status not in SUCCEEDED or not (ran or log.unwritten):
            why = f"its log shows status {log.status}, and data may be left"
            raise DriverError(f"sanitizing {self._function.address} failed: {why}")

    def _erase_namespaces(
        self, erase: Callable[[int, str, float], None], verb: str, *, erases_all: bool
    ) -> None:
        attached = self._namespaces()
        if not attached:
            raise DriverError(f"{self._function.address} has no attached namespace; create one")
        if not erases_all and (why := self._out_of_reach(attached)):
            raise DriverError(f"{self._function.address} cannot be erased: {why}")
        self._wait("finding its namespaces", lambda: attached <= self._disks().keys(), STARTUP)
        disks = self._disks()
        before = {number: self._first_block(disks[number]) for number in attached}
        for number in sorted(attached):
            vfio_groups.require_unused_by_host(self._function)
            erase(number, disks[number], max(1.0, self._deadline - time.monotonic()))
            if len(set(before[number])) > 1 and self._first_block(disks[number]) == before[number]:
                raise DriverError(f"{disks[number]} still has its data after it was {verb}")

    def _out_of_reach(self, attached: set[int]) -> str | None:
        """The next owner could attach a namespace that the last one detached, or deleted."""
        if not self._identity["oacs"] & OACS_NAMESPACES:
            return None
        if hidden := self._namespaces("--all") - attached:
            return f"namespace {min(hidden)} is detached; attach it"
        if spare := int(self._identity["unvmcap"]):
            return f"{spare} bytes are in no namespace; create and attach one that has them"
        return None

    def _format(self, number: int, _disk: str, seconds: float) -> None:
        erase = f"--ses={2 if self._identity['fna'] & FNA_CRYPTO else 1}"
        limit = f"--timeout={seconds * 1000:.0f}"
        self._nvme("format", f"--namespace-id={number}", erase, "--force", limit, timeout=seconds)

    def _zero(self, _number: int, disk: str, seconds: float) -> None:
        """The kernel uses the drive's Write Zeroes command, or else writes them itself."""
        output = self._host.run("blkdiscard", ["--zeroout", f"/dev/{disk}"], timeout=seconds)
        if output.status:
            raise DriverError(f"writing zeroes to {disk} failed: {output.complaint()}")

    def _namespaces(self, *options: str) -> set[int]:
        listed = self._nvme("list-ns", *options)
        return {int(each, 16) for each in re.findall(r"\]:\s*(0x[0-9a-f]+)", listed)}

    def _disks(self) -> dict[int, str]:
        """By namespace id, which a disk's name does not give."""
        disks = usage.disks(self._function)
        return {int(self._host.read_optional(f"{usage.BLOCK}/{d}/nsid") or 0): d for d in disks}

    def _first_block(self, disk: str) -> str:
        """Empty if it cannot be read, as a drive may answer for a block that holds nothing."""
        output = self._host.run("nvme", ["read", f"/dev/{disk}", "--data-size=512"])
        return "" if output.status else output.stdout

    def _log(self) -> SanitizeLog:
        try:
            (page,) = self._json("sanitize-log").values()
            # The status reads "(2) Sanitize in Progress." In 2.7 and 2.8 its key varies too.
            texts = map(str, dict(page["sstat"]).values())
            (status,) = (found[1] for text in texts if (found := re.match(r"\((\d)\)", text)))
            return SanitizeLog(int(status), bool(page["sstat"]["global_erased"]))
        except (LookupError, TypeError, ValueError) as error:
            raise DriverError(f"nvme-cli's sanitize log has an unknown shape: {error!r}") from None

    def _finished(self) -> SanitizeLog | None:
        log = self._log()
        return None if log.status == RUNNING else log

    def _json(self, command: str) -> Any:
        return json.loads(self._nvme(command, "--output-format=json"), strict=False)

    def _nvme(self, command: str, *options: str, timeout: float = 60) -> str:
        command = self._command_names.get(command, command)
        arguments = [*command.split(), f"/dev/{self._controller}", *options]
        output = self._host.run("nvme", arguments, timeout=timeout)
        if output.status:
            address = self._function.address
            raise DriverError(f"nvme {command} failed on {address}: {output.complaint()}")
        return output.stdout

    @cached_property
    def _identity(self) -> Any:
        return self._json("id-ctrl")

    @cached_property
    def _command_names(self) -> dict[str, str]:
        output = self._host.run("nvme", ["version"])
        if not (major := re.match(r"nvme version (\d+)", output.stdout)):
            raise DriverError(f"nvme-cli did not give its version: {output.complaint()}")
        return NAMES_IN_3 if int(major[1]) >= 3 else {}

    def _wait(self, what: str, look: Callable[[], T | None], most: float | None = None) -> T:
        began, pauses = time.monotonic(), Backoff(first=0.01, longest=5).delays()
        deadline = began + most if most else self._deadline
        while not (seen := look()):
            if time.monotonic() >= deadline:
                limit = f"{most:g} s" if most else f"[nvme] cleanup_timeout ({self._timeout:g} s)"
                raise DriverError(f"{self._function.address}: {what} took more than {limit}")
            time.sleep(next(pauses))
        return seen
