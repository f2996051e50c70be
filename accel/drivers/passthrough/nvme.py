"""The drivers that offer NVMe controllers, and erase them between owners."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar

from oslo_config import cfg

from accel.drivers.contract.driver import InUse, Unsuitable, trait
from accel.drivers.contract.storage import DriveReading, StorageDriver
from accel.drivers.host_access import pci, usage
from accel.drivers.passthrough import allowlist, nvme_erase, options, vfio_groups
from accel.drivers.passthrough.base import OfferSpec, PassthroughDriver
from accel.drivers.passthrough.candidates import PciCandidate
from accel.drivers.passthrough.nvme_erase_policy import TAGS, ErasePolicy
from accel.model.handles import Handle
from accel.model.hardware import Device, Unit

NVME_CLASS = "0108"
SCAN_TIMEOUT = 10
CLEANUP_TIMEOUT = cfg.IntOpt(
    "cleanup_timeout",
    default=900,
    min=1,
    max=7 * 24 * 3600,
    help="Seconds that erasing a drive may take. After that it is quarantined until an erase "
    "has succeeded.",
)
ALLOW_SHARED_MEDIA = cfg.ListOpt(
    "allow_shared_media",
    item_type=pci.AddressType(),
    default=[],
    help="Controllers to offer and erase although their drive says that it may have other ports "
    "or controllers. An erase destroys the data of whoever uses those.",
)


class NvmeAllowlistType(allowlist.AllowlistType):
    """The oslo.config type of a `[nvme] device_spec` line."""

    def __call__(self, value: object) -> str:
        for entry in allowlist.parse(str(value)):
            ErasePolicy.of(entry)
            if entry.keep_data:
                raise ValueError("nvme_driver always erases; keep_data is for [pci] device_spec")
        return str(value)


class ErasingDriver(PassthroughDriver, StorageDriver):
    """The base class of the passthrough drivers that erase an NVMe drive at each release."""

    options: ClassVar = {"pci": options.SHARED, "nvme": [CLEANUP_TIMEOUT, ALLOW_SHARED_MEDIA]}

    def why_refused(self, candidate: PciCandidate) -> str | None:
        """Return why the drive could not be erased safely between owners, or None."""
        if (spec := self.offer_spec(candidate)) and not spec.managed:
            return "erasing it needs the nvme driver, which managed=no forbids; remove that tag"
        if candidate.pf:
            return f"{candidate.address} is a VF, and erasing it would reach its PF's other users"
        if self.host.can_probe() and not self.host.has_tool("nvme"):
            return "it could not be erased between owners; install nvme-cli"
        if self.host.can_probe() and nvme_erase.live_controller(candidate.function):
            return self._eraser(candidate.function).why_not_erasable()
        return nvme_erase.why_media_shared(candidate.function)

    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        device = super().inspect(address, ours, last)
        info = {**device.board_info, **self.policy(address)._asdict()}
        if serial := nvme_erase.read_serial(pci.Function(self.host, address)):
            info["serial"] = serial
        return replace(device, board_info=info)

    def cleaning_time(self) -> float:
        return float(self.conf.nvme.cleanup_timeout)

    def require_same_device(self, function: pci.Function, unit: Unit) -> None:
        super().require_same_device(function, unit)
        serial = unit.handle.details.get("serial") if unit.handle else None
        nvme_erase.require_serial(function, serial)

    def check_before_bind(self, function: pci.Function, unit: Unit) -> Mapping[str, str]:
        """Check that the drive is the unit's and can be erased, and return its serial.

        The serial shows only on the host's driver, so the drive is bound to that for a moment.
        """
        serial = unit.handle.details.get("serial") if unit.handle else None
        try:
            vfio_groups.require_closed(function)
        except InUse:  # A guest has it already.
            return {"serial": serial} if serial else {}
        vfio_groups.require_unused_by_host(function)
        with self._on_host_driver(function) as eraser:
            nvme_erase.require_serial(function, serial)
            serial = nvme_erase.read_serial(function)
            if not unit.handle and (why := eraser.why_not_erasable()):
                raise Unsuitable(f"it could not be erased between owners: {why}")
        return {"serial": serial} if serial else {}

    def erase(self, function: pci.Function, handle: Handle) -> None:
        self._eraser(function).run(handle.details.get("serial"))

    def read_if_live(self, drive: str) -> DriveReading | None:
        function = pci.Function(self.host, drive)
        return self._eraser(function).read_drive() if nvme_erase.live_controller(function) else None

    def read(self, drive: str) -> DriveReading:
        function = pci.Function(self.host, drive)
        vfio_groups.require_closed(function)
        with self._on_host_driver(function) as eraser:
            return eraser.read_drive()

    def erase_idle(self, drive: str, serial: str) -> DriveReading:
        function = pci.Function(self.host, drive)
        vfio_groups.require_closed(function)
        vfio_groups.require_unused_by_host(function)
        function.require_unused()
        with self._on_host_driver(function) as eraser:
            eraser.run(serial)
            return eraser.read_drive()

    def policy(self, address: str) -> ErasePolicy:
        """Return the erase policy for the drive at an address."""
        return ErasePolicy()

    @contextmanager
    def _on_host_driver(self, function: pci.Function) -> Iterator[nvme_erase.DriveEraser]:
        """Bind the drive to the nvme driver for the block, and then to the driver that it had."""
        before, eraser = function.driver(), self._eraser(function)
        try:
            eraser.start()
            yield eraser
        finally:
            if function.driver() != before:
                _wait_for_disk_scanners(function)
            if before:
                function.bind(before)
            else:
                function.unbind()

    def _eraser(self, function: pci.Function) -> nvme_erase.DriveEraser:
        may_share = function.address in self.conf.nvme.allow_shared_media
        policy = self.policy(function.address)
        return nvme_erase.DriveEraser(function, self.cleaning_time(), policy, may_share=may_share)


def _wait_for_disk_scanners(function: pci.Function) -> None:
    """Wait a little for multipathd, LVM and udisks, which briefly open each new drive."""
    deadline = time.monotonic() + SCAN_TIMEOUT
    while usage.why_held(function.host, [function]) and time.monotonic() < deadline:
        time.sleep(0.2)


class NvmeDriver(ErasingDriver):
    """`nvme_driver`: offers the controllers in `[nvme] device_spec`."""

    options: ClassVar = {
        "pci": options.SHARED,
        "nvme": [
            cfg.MultiOpt(
                "device_spec",
                item_type=NvmeAllowlistType(),
                default=[],
                help="The controllers that nvme_driver offers, and erases after each owner, in "
                "the syntax of [pci] device_spec. An entry may also have clear_action (auto, "
                "sanitize or zero) and clear_strategy (auto, crypto or block), both auto by "
                "default. sanitize allows only a sanitize by crypto or block erase, and zero only "
                "writing zeroes. crypto allows only a crypto erase, and block a block erase or "
                "zeroes. A drive that has no allowed method is not offered.",
            ),
            CLEANUP_TIMEOUT,
            ALLOW_SHARED_MEDIA,
        ],
    }
    device_type = "NVME"
    allow_list = "[nvme] device_spec"

    def offer_spec(self, candidate: PciCandidate) -> OfferSpec | None:
        listed = allowlist.first_match(self.conf.nvme.device_spec, candidate)
        if not (listed and candidate.pci_class.startswith(NVME_CLASS)):
            return None
        return OfferSpec(
            trait("nvme", candidate.vendor, candidate.product),
            ("OWNER_CYBORG",),
            managed=listed.managed,
            ignored_tags=tuple(t for t in listed.tags if t not in ("managed", *TAGS)),
        )

    def policy(self, address: str) -> ErasePolicy:
        drive = PciCandidate.at(self.host, address)
        listed = allowlist.first_match(self.conf.nvme.device_spec, drive)
        return ErasePolicy.of(listed) if listed else ErasePolicy()


class InspurSsdDriver(ErasingDriver):
    """`inspur_nvme_ssd_driver`: offers all of Inspur's NVMe controllers."""

    device_type = "SSD"

    def offer_spec(self, candidate: PciCandidate) -> OfferSpec | None:
        if candidate.vendor != "1bd4" or not candidate.pci_class.startswith(NVME_CLASS):
            return None
        return OfferSpec(
            "CUSTOM_SSD", (trait("ssd_inspur"), trait("ssd_product_id", candidate.product))
        )
