"""Checks the contents of a GBS file before it is loaded."""

import json
import struct
from pathlib import Path

from accel.drivers.contract.driver import Unsuitable
from accel.model.hardware import Image

METADATA_OFFSET = 20
CLOCKS = ("clock-frequency-high", "clock-frequency-low")

# How a signed payload begins: magic, length, content type and subtype.
BLOCK_0 = struct.Struct("<IIBB")
BLOCK_0_MAGIC = 0xB6EAFD19
REGION_UPDATE = (2, 0)


def require_region_image(image: Image, file: Path) -> None:
    """Raise Unsuitable unless the file is a GBS for a region, and no flash or key update.

    A GBS header can be put on anything, and a card acts on the blocks that follow it.
    """
    if image.format != "gbs":
        raise Unsuitable(f"bitstream {image.id} is not a GBS file")
    with file.open("rb") as data:
        data.seek(image.payload_offset)
        magic, _, *content = BLOCK_0.unpack(data.read(BLOCK_0.size).ljust(BLOCK_0.size, b"\0"))
    if magic == BLOCK_0_MAGIC and tuple(content) != REGION_UPDATE:
        raise Unsuitable(
            f"bitstream {image.id} holds an update of the card's flash or keys, "
            "and only a region's image may be loaded"
        )


def sets_user_clocks(image: Image, file: Path) -> bool:
    """Return whether the GBS file's metadata asks for user clock frequencies."""
    with file.open("rb") as data:
        afu = json.loads(data.read(image.payload_offset)[METADATA_OFFSET:])["afu-image"]
    return any(afu.get(name) for name in CLOCKS)
