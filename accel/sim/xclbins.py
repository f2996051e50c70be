"""Bitstreams for simulated Alveo cards: real xclbin containers around a made-up payload."""

import struct
import uuid
from collections.abc import Mapping, Sequence

from accel.bitstreams import devicetree, xclbin

INTERFACE = "4cda0ba9ab64b59c535adadf2e0b1930"
VBNV = "xilinx_u250_gen3x16_xdma_shell_4_1"


def function_id(name: str) -> str:
    """Return the UUID of the simulated xclbin with this name."""
    return str(uuid.uuid5(uuid.UUID(INTERFACE), name))


def build(
    name: str,
    *,
    interfaces: Sequence[str] = (INTERFACE,),
    timestamp: int = 0,
    vbnv: str = VBNV,
    mode: int = 1,
    body: bytes = b"logic",
    extra: Mapping[int, bytes] | None = None,
    signature: bytes = b"",
) -> bytes:
    """Return an xclbin with two compute units of one kernel. `extra` adds or replaces sections."""
    units = [xclbin.IP.pack(1, f"{name}:{name}_{n}".encode()) for n in (1, 2)]
    sections = {0: body, xclbin.IP_LAYOUT: xclbin.IP_COUNT.pack(len(units)) + b"".join(units)}
    if interfaces:
        sections[xclbin.PARTITION_METADATA] = _partition_metadata(interfaces)
    sections |= extra or {}
    start, table, data = xclbin.HEADER.size + len(sections) * xclbin.SECTION.size, b"", b""
    for kind, section in sections.items():
        table += xclbin.SECTION.pack(kind, start + len(data), len(section))
        data += _padded(section, 8)
    size = start + len(data) + len(signature)
    shell = (bytes(16), vbnv.encode())
    identity = uuid.UUID(function_id(name)).bytes
    head = (xclbin.MAGIC, len(signature) or -1, size, timestamp, 0, 2, 16, mode)
    return xclbin.HEADER.pack(*head, *shell, identity, len(sections)) + table + data + signature


def _partition_metadata(interfaces: Sequence[str]) -> bytes:
    """Return the flattened device tree that lists the interfaces' UUIDs."""

    def node(name: str, *parts: bytes) -> bytes:
        begin = struct.pack(">I", devicetree.BEGIN_NODE) + _padded(f"{name}\0".encode(), 4)
        return begin + b"".join(parts) + struct.pack(">I", devicetree.END_NODE)

    def interface(value: str) -> bytes:
        data = f"{value}\0".encode()
        return struct.pack(">III", devicetree.PROPERTY, len(data), 0) + _padded(data, 4)

    children = (node(f"@{n}", interface(each)) for n, each in enumerate(interfaces))
    tree = node("", node("interfaces", *children)) + struct.pack(">I", devicetree.END)
    names, reserved = b"interface_uuid\0", bytes(16)
    start = devicetree.HEADER.size + len(reserved)
    offsets = (start + len(tree) + len(names), start, start + len(tree), devicetree.HEADER.size)
    header = devicetree.HEADER.pack(devicetree.MAGIC, *offsets, 17, 16, 0, len(names), len(tree))
    return header + reserved + tree + names


def _padded(data: bytes, multiple: int) -> bytes:
    return data + bytes(-len(data) % multiple)
