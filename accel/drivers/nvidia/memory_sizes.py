"""The memory of data-centre GPUs by PCI id, for a card that has never been on NVIDIA's driver."""

PRODUCTS_BY_GB = {
    8: ("1bb3",),  # P4
    16: ("1eb8", "25b6", "24b0"),  # T4; A2, and each GPU of an A16; RTX A4000
    24: ("1b38", "20b7", "2231", "2236", "2237", "27b8"),  # P40, A30, RTX A5000, A10, A10G, L4
    40: ("20b0", "20b1", "20f1"),  # A100
    48: ("2230", "2235", "26b1", "26b5", "26b9"),  # RTX A6000, A40, RTX 6000 Ada, L40, L40S
    80: ("20b2", "20b5", "2330", "2331"),  # A100, H100
    94: ("2321",),  # H100 NVL
    96: ("2bb5",),  # RTX PRO 6000
    141: ("2335", "233b"),  # H200, H200 NVL
    180: ("2901",),  # B200
}


def sold_memory_mb(product: str) -> int | None:
    """Return the size at which the product with this PCI id is sold, or None if it is unlisted."""
    return next((gb * 1024 for gb, products in PRODUCTS_BY_GB.items() if product in products), None)
