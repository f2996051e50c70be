"""The drivers that only match PCI ids: Intel QAT, AMD MxGPU, Huawei Ascend and Inspur FPGA."""

from typing import ClassVar

from accel.drivers.contract.driver import trait
from accel.drivers.passthrough.base import OfferSpec, PassthroughDriver
from accel.drivers.passthrough.candidates import QAT_PRODUCTS, QAT_VENDOR, PciCandidate

ACCELERATOR_CLASS = "1200"
DENY_LIST_OFF = "/sys/module/vfio_pci/parameters/disable_denylist"


class SriovDriver(PassthroughDriver):
    """The base class of drivers that offer a known card as its VFs, or whole if it has none."""

    vendor: ClassVar[str]
    products: ClassVar[tuple[str, ...]]
    """The PFs' device ids."""

    def offers_vfs(self, card: PciCandidate) -> bool:
        return card.vendor == self.vendor and card.product in self.products and card.pf is None

    def is_supported(self, candidate: PciCandidate) -> bool:
        """Return whether the function is one of the driver's products, or a VF of one."""
        return self.offers_vfs(
            PciCandidate.at(self.host, candidate.pf) if candidate.pf else candidate
        )


class QatDriver(SriovDriver):
    """`intel_qat_driver`: Intel's QuickAssist crypto and compression cards."""

    device_type = "QAT"
    vendor, vendor_prefix = QAT_VENDOR, "0x"
    denied = ("0435", "0443", "19e2", "19e3", "37c8", "37c9")
    """DH895xCC, C3xxx and C62x are not safe with untrusted guests, so vfio-pci refuses them."""
    products = QAT_PRODUCTS

    def offer_spec(self, candidate: PciCandidate) -> OfferSpec | None:
        return OfferSpec("CUSTOM_QAT") if self.is_supported(candidate) else None

    def why_refused(self, candidate: PciCandidate) -> str | None:
        denied = candidate.product in self.denied and not candidate.function.on_vfio()
        if denied and self.host.read_optional(DENY_LIST_OFF) == "N":
            return f"vfio-pci refuses 8086:{candidate.product} unless it has disable_denylist=1"
        return None


class MxGpuDriver(SriovDriver):
    """`amd_mxgpu_driver`: the VFs of AMD's SR-IOV GPUs."""

    device_type = "GPU"
    vendor = "1002"
    products = (
        "6860",  # MI25
        "6929",  # S7150
        "73a1",  # V620
        "740f",  # MI210
        "7460",  # V710
        "74a1",  # MI300X
        "74a2",  # MI308X
        "74a5",  # MI325X
        "74a8",  # MI308X HF
        "74a9",  # MI300X HF
        "75a0",  # MI350X
        "75a3",  # MI355X
        "75a8",  # MI350P
    )

    def offer_spec(self, candidate: PciCandidate) -> OfferSpec | None:
        traits = ("OWNER_CYBORG", trait("amd_mxgpu"), trait("amd", candidate.product))
        return OfferSpec("VGPU", traits) if self.is_supported(candidate) else None

    def why_refused(self, candidate: PciCandidate) -> str | None:
        if candidate.pf and candidate.function.exists():
            return None
        return "it has no VFs; AMD's gim module enables them when it is loaded"


class AscendDriver(PassthroughDriver):
    """`huawei_ascend_driver`: Huawei's Ascend AI chips."""

    device_type = "AICHIP"
    products = ("d100", "d500", "d801", "d802", "d803", "d806")

    def offer_spec(self, candidate: PciCandidate) -> OfferSpec | None:
        if candidate.vendor != "19e5" or candidate.product not in self.products:
            return None
        traits = (trait("aichip_huawei"), trait("aichip_product_id", candidate.product))
        return OfferSpec("CUSTOM_AICHIP", traits)


class InspurFpgaDriver(PassthroughDriver):
    """`inspur_fpga_driver`: Inspur's FPGAs, passed through whole."""

    device_type = "FPGA"

    def offer_spec(self, candidate: PciCandidate) -> OfferSpec | None:
        # Inspur's SSDs have the same vendor id.
        if candidate.vendor != "1bd4" or not candidate.pci_class.startswith(ACCELERATOR_CLASS):
            return None
        return OfferSpec(
            "FPGA", (trait("fpga_inspur"), trait("fpga_product_id", candidate.product))
        )
