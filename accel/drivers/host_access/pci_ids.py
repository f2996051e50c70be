"""Looks up products' names in `pci.ids`, the list that `lspci` uses."""

import functools
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

FILES = (
    Path("/usr/share/misc/pci.ids"),  # Debian and Ubuntu
    Path("/usr/share/hwdata/pci.ids"),  # Fedora, RHEL and Arch
    Path("/usr/share/pci.ids"),  # SUSE
)

LEGAL_FORM = re.compile(
    r",? (Co|Corp|Corporation|Electronics|GmbH|Inc|LLC|Limited|Ltd|Technolog(y|ies))\b.*"
)
BRACKETED = re.compile(r".*\[(.+)\]")

# NVIDIA, AMD's GPUs and Mellanox are listed as "chip [product]", and so are Intel's GPUs.
# In other entries the brackets hold a code name, or a remark.
CHIP_FIRST = ("10de", "1002", "15b3")


def product_name(vendor: str, product: str, files: Sequence[Path] = FILES) -> str | None:
    """Return a product's marketing name, such as "NVIDIA H100 SXM5 80GB", if it is listed.

    The ids are lower-case hex without 0x.
    """
    for file in files:
        with suppress(OSError):
            if name := _look_up(file, file.stat().st_mtime_ns, vendor, product):
                return name
    return None


@functools.lru_cache(1024)
def _look_up(file: Path, _modified: int, vendor: str, product: str) -> str | None:
    """Return a product's name from one `pci.ids` file, or None.

    `_modified` is only part of the cache's key, so that `update-pciids` needs no restart.
    """
    # A vendor's line is followed by its products' lines, which are indented, and by comments.
    pattern = rf"^{re.escape(vendor)} +(.+)\n(?:(?:[\t#].*)?\n)*?\t{re.escape(product)} +(.+)"
    found = re.search(pattern, file.read_text("utf-8-sig", "replace"), re.MULTILINE)
    if not found:
        return None
    brand, name = _brand(found[1].strip()), found[2].strip()
    if (inner := BRACKETED.fullmatch(name)) and (vendor in CHIP_FIRST or " GPU " in inner[1]):
        name = inner[1]
    return name if name.lower().startswith(brand.lower()) else f"{brand} {name}"


def _brand(company: str) -> str:
    """Return a short name: NVIDIA for "NVIDIA Corporation", and AMD for "... Inc. [AMD/ATI]"."""
    if short := BRACKETED.fullmatch(company):
        return short[1].partition("/")[0]
    return LEGAL_FORM.sub("", company)
