"""Data-centre GPUs by PCI id, for a card that has never been on NVIDIA's driver.

The names are NVML's, so a card has the same one on either driver. `pci.ids` words some differently,
and a distribution's copy lacks recent cards. The sizes are those of NVIDIA's largest vGPU type
or MIG profile for the card, where it has any.
"""

from typing import NamedTuple


class Product(NamedTuple):
    name: str = ""
    memory_gb: int = 0

    @property
    def memory_mb(self) -> int | None:
        return self.memory_gb * 1024 or None


_BY_ID = {
    "1eb8": Product("Tesla T4", 16),
    "20b0": Product("NVIDIA A100-SXM4-40GB", 40),
    "20b2": Product("NVIDIA A100-SXM4-80GB", 80),
    "20b5": Product("NVIDIA A100 80GB PCIe", 80),
    "20b7": Product("NVIDIA A30", 24),
    "20bd": Product("NVIDIA A800-SXM4-40GB", 40),
    "20f1": Product("NVIDIA A100-PCIE-40GB", 40),
    "20f3": Product("NVIDIA A800-SXM4-80GB", 80),
    "20f5": Product("NVIDIA A800 80GB PCIe", 80),
    "2230": Product("NVIDIA RTX A6000", 48),
    "2231": Product("NVIDIA RTX A5000", 24),
    "2235": Product("NVIDIA A40", 48),
    "2236": Product("NVIDIA A10", 24),
    "2237": Product("NVIDIA A10G", 24),
    "2321": Product("NVIDIA H100 NVL", 94),
    "2322": Product("NVIDIA H800 PCIe", 80),
    "2324": Product("NVIDIA H800", 80),
    "2329": Product("NVIDIA H20", 96),
    "232c": Product("NVIDIA H20-3e", 141),
    "2330": Product("NVIDIA H100 80GB HBM3", 80),
    "2331": Product("NVIDIA H100 PCIe", 80),
    "2335": Product("NVIDIA H200", 141),
    "233a": Product("NVIDIA H800 NVL", 94),
    "233b": Product("NVIDIA H200 NVL", 141),
    "25b6": Product(memory_gb=16),  # Both the A2 and each GPU of an A16.
    "26b1": Product("NVIDIA RTX 6000 Ada Generation", 48),
    "26b5": Product("NVIDIA L40", 48),
    "26b9": Product("NVIDIA L40S", 48),
    "26ba": Product("NVIDIA L20", 48),
    "27b8": Product("NVIDIA L4", 24),
    "2901": Product("NVIDIA B200", 180),
    "2bb5": Product("NVIDIA RTX PRO 6000 Blackwell Server Edition", 96),
    "3182": Product("NVIDIA B300 SXM6 AC", 269),
}


def look_up(product_id: str) -> Product:
    """Return the product with this PCI id, or one with no name and no size."""
    return _BY_ID.get(product_id, Product())
