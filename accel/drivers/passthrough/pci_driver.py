"""`pci_driver`: offers any PCI function that the operator lists in `[pci] device_spec`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from oslo_config import cfg

from accel.drivers.contract.driver import trait
from accel.drivers.host_access import pci
from accel.drivers.passthrough import allowlist, nvme_erase, options
from accel.drivers.passthrough.base import OfferSpec, PassthroughDriver
from accel.drivers.passthrough.candidates import PciCandidate
from accel.model.hardware import Device, Unit

VENDORS = {
    "102b": "MATROX",
    "10de": "NVIDIA",
    "10ee": "XILINX",
    "19e5": "HUAWEI",
    "1bd4": "INSPUR",
    "8086": "INTEL",
}


class PciDriver(PassthroughDriver):
    options: ClassVar = {
        "pci": [
            cfg.MultiOpt(
                "device_spec",
                item_type=allowlist.AllowlistType(),
                default=[],
                help="The functions that pci_driver offers, in the syntax of Nova's option: a "
                "JSON object, or a list of them. The first entry that matches applies. An entry "
                "needs vendor_id or product_id (hex, or *), address or devname. address is "
                "[[[domain]:]bus]:][slot][.[function]], where a field may be *, or an object of "
                "regular expressions for those fields. devname is a network interface, which a "
                "function on VFIO lacks, so list by address whatever is handed out itself. A PF's "
                "address or devname matches its VFs too. physical_network goes into the handle, "
                "for Nova's ports. With managed set to no, the function's driver is never changed. "
                "A storage controller is offered only with keep_data set to yes: this driver "
                "erases nothing, so each owner gets what the last one left. Nova's other tags have "
                "no effect, and board_info lists them as ignored_tags.",
            ),
            cfg.MultiOpt(
                "passthrough_whitelist",
                item_type=allowlist.AllowlistType(),
                default=[],
                help="Cyborg's name for device_spec. The entries of both count.",
            ),
            *options.SHARED,
        ]
    }
    device_type = "PCI"
    allow_list = "[pci] device_spec"

    def offer_spec(self, candidate: PciCandidate) -> OfferSpec | None:
        lines = [*self.conf.pci.device_spec, *self.conf.pci.passthrough_whitelist]
        entry = allowlist.first_match(lines, candidate)
        if entry is None:
            return None
        network = entry.tag("physical_network")
        traits = ["OWNER_CYBORG", trait("pci_product_id", candidate.product)]
        traits += [trait("pci", VENDORS[candidate.vendor])] if candidate.vendor in VENDORS else []
        traits += [trait(network)] if network else []
        ignored = tuple(tag for tag in entry.tags if tag not in allowlist.TAGS)
        return OfferSpec(
            "CUSTOM_PCI", tuple(traits), network, entry.managed, ignored, entry.keep_data
        )

    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        """Describe the device, with an NVMe drive's serial to tell it from others of its model."""
        device = super().inspect(address, ours, last)
        if serial := nvme_erase.read_serial(pci.Function(self.host, address)):
            return replace(device, board_info={**device.board_info, "hardware_id": serial})
        return device

    def offers_vfs(self, card: PciCandidate) -> bool:
        """Return True if `num_vfs` names the card. Other VFs are devices, as they are in Cyborg."""
        return bool(options.num_vfs(self.conf, card.address))

    def type_of(self, card: PciCandidate) -> str:
        return "GPU" if card.pci_class.startswith(pci.DISPLAY_CLASS) else self.device_type
