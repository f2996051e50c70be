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
STARTUP_TIMEOUT = 60
"""Seconds for the kernel to bring a controller or its namespaces up."""
POLL_BACKOFF = Backoff(first=0.01, longest=5.0)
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
    """The state of a drive's latest sanitize. `status` is the NVMe log's code."""

    status: int
    unwritten: bool
    """True if nothing has been written since the last sanitize."""


def why_media_shared(function: pci.Function) -> str | None:
    """Return a message if the drive's subsystem has other controllers, which an erase would hit."""
    host = function.host
    own = host.names(f"{function.path}/nvme")
    for subsystem in host.glob("/sys/class/nvme-subsystem", "*"):
        members = {name for name in host.names(subsystem) if re.fullmatch("nvme[0-9]+", name)}
        if members & {*own} and (others := sorted(members - {*own})):
            return f"{function.address} shares its media with {', '.join(others)}"
    return None


def live_controller(function: pci.Function) -> str | None:
    """Return the name of the function's NVMe controller, such as nvme0, if it is live."""
    host, path = function.host, f"{function.path}/nvme"
    return next(
        (n for n in host.names(path) if host.read_optional(f"{path}/{n}/state") == "live"), None
    )


def read_serial(function: pci.Function) -> str | None:
    """Return the drive's serial, or None unless it is live on the host's nvme driver."""
    controller = live_controller(function)
    return controller and function.host.read(f"{function.path}/nvme/{controller}/serial").strip()


def require_serial(function: pci.Function, expected: str | None) -> None:
    """Raise Replaced if the drive shows a serial other than `expected`."""
    found = read_serial(function)
    if expected and found is not None and found != expected:
        raise Replaced(
            f"{function.address} is now the drive with serial {found!r}, "
            f"not {expected!r}, which was handed out"
        )


class DriveEraser:
    """Reads and erases one NVMe drive, within `timeout` seconds of being constructed.

    `may_share` allows a drive that says that it may have other ports or controllers.
    """

    def __init__(
        self, function: pci.Function, timeout: float, policy: ErasePolicy, *, may_share: bool
    ) -> None:
        self._policy, self._may_share = policy, may_share
        self._function, self._host, self._timeout = function, function.host, timeout
        self._deadline = time.monotonic() + timeout
        self._controller = live_controller(function) or ""

    def start(self) -> None:
        """Bind the function to the host's nvme driver, and wait until its controller is live."""
        if not self._host.exists(f"/sys/bus/pci/drivers/{HOST_DRIVER}"):
            self._host.run("modprobe", [HOST_DRIVER])
        self._function.bind(HOST_DRIVER)
        self._controller = self._poll(
            "starting its controller", lambda: live_controller(self._function), STARTUP_TIMEOUT
        )

    def why_not_erasable(self) -> str | None:
        """Return why the drive cannot be erased as the policy asks, or without harming others.

        The controller must be live. sysfs shows no controller that a guest or another host has, so
        the drive is asked too.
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
        """Return the drive's serial and write counter. The controller must be live."""
        found = read_serial(self._function)
        if found is None:
            raise DriverError(f"the controller of {self._function.address} is not live")
        return DriveReading(found, int(self._nvme_json("smart-log")["host_write_commands"]))

    def run(self, expected_serial: str | None) -> None:
        """Check the drive's serial, and erase it by the strongest method that the policy allows."""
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
        """Run NVMe Sanitize with these arguments and wait, unless the drive is still clean."""
        # A sanitize that an earlier attempt started continues through resets and reboots.
        log = self._poll("sanitizing", self._log_if_finished)
        if log.status in SUCCEEDED and log.unwritten:
            return
        vfio_groups.require_unused_by_host(self._function)
        self._nvme("sanitize", *action)
        ran = self._sanitize_log().status == RUNNING
        log = self._poll("sanitizing", self._log_if_finished)
        # The log may still describe a sanitize from before the last owner.
        if log.status not in SUCCEEDED or not (ran or log.unwritten):
            why = f"its log shows status {log.status}, and data may be left"
            raise DriverError(f"sanitizing {self._function.address} failed: {why}")

    def _erase_namespaces(
        self, erase: Callable[[int, str, float], None], verb: str, *, erases_all: bool
    ) -> None:
        """Call `erase` on each attached namespace, and check that its first block has changed.

        `erases_all` says that one call also erases capacity outside the attached namespaces. `verb`
        is for the error's message.
        """
        attached = self._namespaces()
        if not attached:
            raise DriverError(f"{self._function.address} has no attached namespace; create one")
        if not erases_all and (why := self._why_capacity_hidden(attached)):
            raise DriverError(f"{self._function.address} cannot be erased: {why}")
        self._poll(
            "finding its namespaces", lambda: attached <= self._disks().keys(), STARTUP_TIMEOUT
        )
        disks = self._disks()
        before = {number: self._first_block(disks[number]) for number in attached}
        for number in sorted(attached):
            vfio_groups.require_unused_by_host(self._function)
            erase(number, disks[number], max(1.0, self._deadline - time.monotonic()))
            if len(set(before[number])) > 1 and self._first_block(disks[number]) == before[number]:
                raise DriverError(f"{disks[number]} still has its data after it was {verb}")

    def _why_capacity_hidden(self, attached: set[int]) -> str | None:
        """Return a message if some capacity is in no attached namespace, or None.

        The next owner could attach a namespace that the last one detached, or deleted.
        """
        if not self._identity["oacs"] & OACS_NAMESPACES:
            return None
        if hidden := self._namespaces("--all") - attached:
            return f"namespace {min(hidden)} is detached; attach it"
        if spare := int(self._identity["unvmcap"]):
            return f"{spare} bytes are in no namespace; create and attach one that has them"
        return None

    def _format(self, number: int, _disk: str, seconds: float) -> None:
        """Format one namespace with a secure erase, cryptographic if the drive can."""
        erase = f"--ses={2 if self._identity['fna'] & FNA_CRYPTO else 1}"
        limit = f"--timeout={seconds * 1000:.0f}"
        self._nvme("format", f"--namespace-id={number}", erase, "--force", limit, timeout=seconds)

    def _zero(self, _number: int, disk: str, seconds: float) -> None:
        """Fill a disk with zeroes. The kernel uses Write Zeroes, or else writes them itself."""
        output = self._host.run("blkdiscard", ["--zeroout", f"/dev/{disk}"], timeout=seconds)
        if output.status:
            raise DriverError(f"writing zeroes to {disk} failed: {output.complaint()}")

    def _namespaces(self, *options: str) -> set[int]:
        """Return the ids of the attached namespaces, or of all with `--all`."""
        listed = self._nvme("list-ns", *options)
        return {int(each, 16) for each in re.findall(r"\]:\s*(0x[0-9a-f]+)", listed)}

    def _disks(self) -> dict[int, str]:
        """Return the drive's disks by namespace id, which a disk's name does not give."""
        disks = usage.disks(self._function)
        return {int(self._host.read_optional(f"{usage.BLOCK}/{d}/nsid") or 0): d for d in disks}

    def _first_block(self, disk: str) -> str:
        """Return a disk's first 512 bytes, or "" on an error, as an unwritten block may give."""
        output = self._host.run("nvme", ["read", f"/dev/{disk}", "--data-size=512"])
        return "" if output.status else output.stdout

    def _sanitize_log(self) -> SanitizeLog:
        """Read the drive's sanitize log, or raise DriverError if it cannot be parsed."""
        try:
            (page,) = self._nvme_json("sanitize-log").values()
            # The status reads "(2) Sanitize in Progress." In 2.7 and 2.8 its key varies too.
            texts = map(str, dict(page["sstat"]).values())
            (status,) = (found[1] for text in texts if (found := re.match(r"\((\d)\)", text)))
            return SanitizeLog(int(status), bool(page["sstat"]["global_erased"]))
        except (LookupError, TypeError, ValueError) as error:
            raise DriverError(f"nvme-cli's sanitize log has an unknown shape: {error!r}") from None

    def _log_if_finished(self) -> SanitizeLog | None:
        """Return the sanitize log, or None while a sanitize is running."""
        log = self._sanitize_log()
        return None if log.status == RUNNING else log

    def _nvme_json(self, command: str) -> Any:
        return json.loads(self._nvme(command, "--output-format=json"), strict=False)

    def _nvme(self, command: str, *options: str, timeout: float = 60) -> str:
        """Run an nvme-cli command on the controller and return its output, or raise DriverError."""
        command = self._command_names.get(command, command)
        arguments = [*command.split(), f"/dev/{self._controller}", *options]
        output = self._host.run("nvme", arguments, timeout=timeout)
        if output.status:
            address = self._function.address
            raise DriverError(f"nvme {command} failed on {address}: {output.complaint()}")
        return output.stdout

    @cached_property
    def _identity(self) -> Any:
        """The controller's `id-ctrl` data."""
        return self._nvme_json("id-ctrl")

    @cached_property
    def _command_names(self) -> dict[str, str]:
        """The commands that the installed nvme-cli has renamed, by their old names."""
        output = self._host.run("nvme", ["version"])
        if not (major := re.match(r"nvme version (\d+)", output.stdout)):
            raise DriverError(f"nvme-cli did not give its version: {output.complaint()}")
        return NAMES_IN_3 if int(major[1]) >= 3 else {}

    def _poll(self, what: str, check: Callable[[], T | None], timeout: float | None = None) -> T:
        """Call `check` until it returns something true, and return that.

        Raise DriverError after `timeout` seconds, or by default at the deadline of the whole erase.
        """
        if timeout:
            deadline, limit = time.monotonic() + timeout, f"{timeout:g} s"
        else:
            deadline, limit = self._deadline, f"[nvme] cleanup_timeout ({self._timeout:g} s)"
        pauses = POLL_BACKOFF.delays()
        while not (seen := check()):
            if time.monotonic() >= deadline:
                raise DriverError(f"{self._function.address}: {what} took more than {limit}")
            time.sleep(next(pauses))
        return seen
