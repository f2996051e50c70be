"""AMD's xclbin container: a fixed header, a table of sections, the sections, then a signature.

A description takes at most four reads: the header, the table and two small sections.
"""

import struct
import uuid
from dataclasses import dataclass
from typing import IO, Any

from accel.bitstreams import devicetree
from accel.errors import Invalid
from accel.model.devices import fpga_interfaces
from accel.model.hardware import Image

MAGIC = b"xclbin2\0"
HEADER = struct.Struct("<8si292xQ8xQHBBH2x16s64s16s16xI4x")
SECTION = struct.Struct("<I20xQQ")
IP_COUNT = struct.Struct("<i4x")
IP = struct.Struct("<I12x64s")
IP_LAYOUT, PARTITION_METADATA = 8, 20
FIRMWARE = {12: "MCS", 13: "BMC", 24: "FLASH"}
COMPUTE_UNITS = (1, 7)  # In the fabric, and on the card's processor.
LOGIC = (0, 18, 19)  # A bitstream, a PDI and a partial PDI.
FLAT, EMULATION = 0, (4, 5, 6)
MAX_SIZE = 2**32
MAX_SECTIONS = 65536  # XRT's limit.
MAX_METADATA = 1 << 20
MAX_INTERFACES = 4


class _Damaged(Exception):
    """The file is malformed or unusable. The message says how."""


@dataclass(frozen=True)
class _Contents:
    """What is read from an xclbin's header and metadata sections."""

    signature_length: int
    version: list[int]
    mode: int
    id: uuid.UUID
    interface: uuid.UUID
    timestamp: int
    vbnv: str
    sections: list[tuple[int, int, int]]
    """The kind, offset and length of each."""
    compute_units: list[str] | None
    partition_interfaces: list[uuid.UUID]

    def required_interface(self) -> str:
        """Return the interface that a card must offer to load the file.

        XRT reports success for a flat or logic-free file and programs nothing, so such a file also
        needs its logic to be preloaded.
        """
        programs = self.mode != FLAT and any(kind in LOGIC for kind, _, _ in self.sections)
        return self.shell_name() if programs else f"{self.shell_name()} {fpga_interfaces.PRELOADED}"

    def shell_name(self) -> str:
        """Return the most exact name that the file has for the shell that it was built for."""
        if self.partition_interfaces:
            return fpga_interfaces.from_uuids(self.partition_interfaces)
        # Before 2023 the header's interface field held the id of a ROM, which has a timestamp.
        if self.timestamp:
            return fpga_interfaces.from_timestamp(self.timestamp)
        if self.interface.int:
            return fpga_interfaces.from_uuids([self.interface])
        return fpga_interfaces.from_platform_name(self.vbnv) if self.vbnv else "unknown"


def read_header(file: IO[bytes], image_id: str, size: int, digest: str = "") -> Image:
    """Return the image that an xclbin describes. Raise Invalid if no card should load it."""
    try:
        found = _parse(file, size)
        if found.mode in EMULATION:
            raise _Damaged("it was built for emulation, not for a card")
        if not found.id.int:
            raise _Damaged("its UUID is null")
        for kind, _, _ in found.sections:
            if kind in FIRMWARE:
                raise _Damaged(f"it holds firmware for the card's flash ({FIRMWARE[kind]})")
    except _Damaged as why:
        raise Invalid(f"Bitstream {image_id!r} is not a usable xclbin file: {why}.") from None
    return Image(
        id=image_id,
        digest=digest,
        size=size,
        interface=found.required_interface(),
        function_id=str(found.id),
        function_name=found.compute_units[0].partition(":")[0] if found.compute_units else "",
        format="xclbin",
    )


def describe(file: IO[bytes], size: int) -> dict[str, Any]:
    """Return a well-formed xclbin's header fields for display, even if no card can load it."""
    try:
        found = _parse(file, size)
    except _Damaged as why:
        raise Invalid(f"This is not a usable xclbin file: {why}.") from None
    return {
        "signature_length": found.signature_length,
        "version": found.version,
        "mode": found.mode,
        "uuid": str(found.id),
        "interface_uuid": found.interface.hex,
        "vbnv": found.vbnv,
        "sections": [list(section) for section in found.sections],
        "compute_units": found.compute_units,
    }


def _parse(file: IO[bytes], size: int) -> _Contents:
    """Read and check the header, the section table and the metadata. Raise _Damaged if bad."""
    fields = HEADER.unpack(_read_exactly(file, 0, HEADER.size, "header"))
    magic, signature, length, timestamp, patch, major, minor, mode = fields[:8]
    interface, vbnv, identity, count = fields[8:]
    if magic != MAGIC:
        raise _Damaged("it does not start with 'xclbin2'")
    if size > MAX_SIZE:
        raise _Damaged("it is larger than 4 GiB")
    if length != size:
        how = "truncated" if size < length else "too long"
        raise _Damaged(f"it is {how}, with {size} bytes where its header says {length}")
    if not -1 <= signature <= size - HEADER.size:
        raise _Damaged(f"it claims a signature of {signature} bytes")
    sections = _read_section_table(file, count, size - max(signature, 0))
    layout = _read_section(file, sections, IP_LAYOUT, "IP_LAYOUT")
    tree = _read_section(file, sections, PARTITION_METADATA, "PARTITION_METADATA")
    return _Contents(
        signature_length=signature,
        version=[major, minor, patch],
        mode=mode,
        id=uuid.UUID(bytes=identity),
        interface=uuid.UUID(bytes=interface),
        timestamp=timestamp,
        vbnv=_decode_text(vbnv, "platform name"),
        sections=sections,
        compute_units=None if layout is None else _parse_compute_units(layout),
        partition_interfaces=[] if tree is None else _parse_interface_uuids(tree),
    )


def _read_section_table(file: IO[bytes], count: int, end: int) -> list[tuple[int, int, int]]:
    """Return each section's kind, offset and length. All must lie before the offset `end`."""
    start = HEADER.size + count * SECTION.size
    if count > MAX_SECTIONS or start > end:
        raise _Damaged(f"it claims {count} sections, which is more than it can hold")
    table = _read_exactly(file, HEADER.size, count * SECTION.size, "table of sections")
    sections = list(SECTION.iter_unpack(table))
    for number, (_, offset, length) in enumerate(sections):
        if offset + length > end or (length and offset < start):
            raise _Damaged(f"section {number} lies outside the space for sections")
    return sections


def _read_section(
    file: IO[bytes], sections: list[tuple[int, int, int]], kind: int, name: str
) -> bytes | None:
    """Return the bytes of the first section of a kind, which is the one that XRT reads."""
    for found, offset, length in sections:
        if found == kind:
            if length > MAX_METADATA:
                raise _Damaged(f"its {name} has {length} bytes, and the limit is {MAX_METADATA}")
            return _read_exactly(file, offset, length, name)
    return None


def _parse_compute_units(layout: bytes) -> list[str]:
    """Return the names of the compute units in an IP_LAYOUT section."""
    count = IP_COUNT.unpack_from(layout)[0] if len(layout) >= IP_COUNT.size else -1
    entries = layout[IP_COUNT.size :]
    if not 0 <= count <= len(entries) // IP.size:
        raise _Damaged("its IP_LAYOUT does not hold the entries that it claims")
    return [
        _decode_text(name, "compute unit's name")
        for kind, name in IP.iter_unpack(entries[: count * IP.size])
        if kind in COMPUTE_UNITS
    ]


def _parse_interface_uuids(tree: bytes) -> list[uuid.UUID]:
    """Return the shell interfaces that a PARTITION_METADATA section names."""
    try:
        values = set(devicetree.child_values(tree, b"interfaces", b"interface_uuid"))
        if len(values) > MAX_INTERFACES:
            raise ValueError(f"it names more than {MAX_INTERFACES} interfaces")
        return [uuid.UUID(_decode_text(value, "interface UUID")) for value in values]
    except ValueError as error:
        raise _Damaged(f"its PARTITION_METADATA is damaged ({error})") from None


def _decode_text(field: bytes, what: str) -> str:
    """Return a NUL-terminated field as text. Raise _Damaged unless it is printable ASCII."""
    text = field.partition(b"\0")[0].decode("latin-1")
    if not (text.isascii() and text.isprintable()):
        raise _Damaged(f"its {what} is not text")
    return text


def _read_exactly(file: IO[bytes], offset: int, length: int, what: str) -> bytes:
    file.seek(offset)
    data = file.read(length)
    if len(data) < length:
        raise _Damaged(f"it is truncated within its {what}")
    return data
