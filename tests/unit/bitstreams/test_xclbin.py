import contextlib
import io
import json
import struct
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.bitstreams import formats, xclbin
from accel.errors import Invalid
from accel.sim.xclbins import INTERFACE, build, function_id

GOOD = build("vadd")
OTHER = "0" * 31 + "1"
seeded = settings(derandomize=True, database=None, deadline=None)


class Metered(io.BytesIO):
    """Notes how much is asked for, which is what a real file would allocate."""

    reads = asked = 0

    def read(self, size):
        self.reads += 1
        self.asked += size
        return super().read(size)


def header(data):
    return formats.read_header(io.BytesIO(data), "image", len(data))


def patched(at, layout, value, data=GOOD):
    field = struct.pack(layout, value)
    return data[:at] + field + data[at + len(field) :]


def test_the_header_gives_the_uuid_and_the_kernel():
    image = header(build("vadd", signature=b"signed"))
    assert (image.format, image.function_id, image.function_name) == (
        "xclbin",
        function_id("vadd"),
        "vadd",
    )


@pytest.mark.parametrize(
    ("data", "interface"),
    [
        (build("a", timestamp=7), str(uuid.UUID(INTERFACE))),
        (build("a", interfaces=[INTERFACE, OTHER]), f"{uuid.UUID(OTHER)} {uuid.UUID(INTERFACE)}"),
        (build("a", interfaces=[], timestamp=7), "timestamp:7"),
        (patched(351, "B", 1, build("a", interfaces=[])), str(uuid.UUID(OTHER))),
        (build("a", interfaces=[], vbnv="xilinx:u200:xdma:1.0"), "name:xilinx_u200_xdma_1_0"),
        (build("a", interfaces=[], vbnv=""), "unknown"),
        (build("a", mode=0), f"{uuid.UUID(INTERFACE)} logic:preloaded"),
        (patched(456, "<I", 4), f"{uuid.UUID(INTERFACE)} logic:preloaded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_shell_is_named_as_exactly_as_the_file_allows(data, interface):
    assert header(data).interface == interface


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (GOOD[:100], "truncated within its header"),
        (GOOD[:-1], "truncated, with"),
        (GOOD + b"x", "too long"),
        (patched(8, "<i", 2**31 - 1), "claims a signature"),
        (patched(448, "<I", 2**32 - 1), "claims 4294967295 sections"),
        (patched(456 + 24, "<Q", 2**64 - 1), "section 0 lies outside"),
        (patched(456 + 24, "<Q", 8), "section 0 lies outside"),
        (patched(416, "16s", b""), "UUID is null"),
        (build("a", vbnv="\x1b[2J"), "platform name is not text"),
        (build("a", extra={8: struct.pack("<i4x", 2**31 - 1)}), "IP_LAYOUT does not hold"),
        (build("a", extra={8: bytes(2**20 + 1)}), "the limit is 1048576"),
        (build("a", extra={20: bytes(64)}), "PARTITION_METADATA is damaged"),
        (build("a", interfaces=["nonsense"]), "PARTITION_METADATA is damaged"),
        (build("a", extra={12: b"firmware"}), "for the card's flash"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_reason(data, says):
    with pytest.raises(Invalid, match=says):
        header(data)


@pytest.mark.parametrize("mode", [4, 5, 6])
def test_an_emulation_build_is_described_but_not_loaded(mode):
    data = build("vadd", mode=mode)
    assert xclbin.describe(io.BytesIO(data), len(data))["mode"] == mode
    with pytest.raises(Invalid, match="built for emulation"):
        header(data)


def test_a_huge_file_costs_no_more_than_a_small_one():
    file = Metered(patched(304, "<Q", 2**30))
    assert xclbin.read_header(file, "image", 2**30).size == 2**30
    assert file.reads <= 4
    assert file.asked < len(GOOD)
    with pytest.raises(Invalid, match="larger than 4 GiB"):
        xclbin.read_header(io.BytesIO(patched(304, "<Q", 2**33)), "image", 2**33)


@seeded
@given(st.from_regex(r"[a-z_]{1,20}", fullmatch=True), st.binary(), st.binary(), st.uuids())
def test_what_is_built_is_read_back(name, body, signature, interface):
    data = build(name, body=body, signature=signature, interfaces=[interface.hex])
    found = json.loads(json.dumps(xclbin.describe(io.BytesIO(data), len(data))))
    _, offset, length = found["sections"][0]
    assert data[offset : offset + length] == body
    assert found["compute_units"] == [f"{name}:{name}_1", f"{name}:{name}_2"]
    assert header(data).interface == str(interface)


@settings(seeded, max_examples=300)
@given(st.dictionaries(st.sampled_from(range(300, len(GOOD))), st.integers(0, 255), max_size=4))
def test_any_damage_gives_a_header_or_a_refusal_at_a_bounded_cost(damage):
    file = Metered(bytes(damage.get(at, byte) for at, byte in enumerate(GOOD)))
    with contextlib.suppress(Invalid):
        assert xclbin.read_header(file, "image", len(GOOD)).function_name.isprintable()
    assert file.reads <= 4
    assert file.asked <= 3 * len(GOOD)


@seeded
@given(st.integers(0, len(GOOD) - 1))
def test_any_truncation_is_refused(length):
    with pytest.raises(Invalid, match="truncated"):
        xclbin.describe(io.BytesIO(GOOD[:length]), length)
