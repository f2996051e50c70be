"""Reads a flattened device tree, as chapter 5 of the Devicetree Specification lays it out."""

import struct
from collections.abc import Iterator

MAGIC = 0xD00DFEED
HEADER = struct.Struct(">10I")
BEGIN_NODE, END_NODE, PROPERTY, NOP, END = 1, 2, 3, 4, 9


def child_values(blob: bytes, parent: bytes, name: bytes) -> list[bytes]:
    """Return the property `name` of each child of the top-level node `parent`.

    A child that lacks it gives empty bytes. Raise ValueError if the tree is damaged.
    """
    values: list[bytes] = []
    try:
        for path, key, value in _walk(blob):
            if len(path) == 3 and path[1] == parent:
                if key is None:
                    values.append(b"")
                elif blob.startswith(name + b"\0", key):
                    values[-1] = value
    except (struct.error, IndexError):
        raise ValueError("it breaks off") from None
    return values


def _walk(blob: bytes) -> Iterator[tuple[list[bytes], int | None, bytes]]:
    """Yield (path, None, b"") for each node, and (path, name's offset, value) for each property."""
    magic, size, offset, names, *_ = HEADER.unpack_from(blob)
    if magic != MAGIC or size > len(blob):
        raise ValueError("it has no valid header")
    path: list[bytes] = []
    while (token := struct.unpack_from(">I", blob, offset)[0]) != END:
        offset += 4
        if token == BEGIN_NODE:
            path.append(blob[offset : blob.index(0, offset)])
            yield path, None, b""
            offset += len(path[-1]) + 1
        elif token == PROPERTY:
            length, key = struct.unpack_from(">II", blob, offset)
            yield path, names + key, blob[offset + 8 : offset + 8 + length]
            offset += 8 + length
        elif token == END_NODE:
            path.pop()
        elif token != NOP:
            raise ValueError(f"it has the unknown token {token}")
        offset += -offset % 4  # Tokens are aligned to four bytes.
