import hashlib
import io
import os
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.bitstreams import gbs
from accel.bitstreams.cache import Cache
from accel.bitstreams.directory import Directory
from accel.errors import Invalid, NotFound
from accel.model.profiles import ImageQuery
from accel.sim.bitstreams import build, function_id

GOOD = build("gzip", 4, body=b"payload")
UUID = "d5ca2f11-3108-4426-a11c-a959987565df"


def header(data):
    return gbs.read_header(io.BytesIO(data), "image", len(data))


def test_the_header_gives_the_function_and_where_the_payload_starts():
    image = header(GOOD)
    assert (image.function_id, image.function_name, image.contexts) == (
        function_id("gzip"),
        "gzip",
        4,
    )
    assert GOOD[image.payload_offset + 32 :] == b"payload"


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"", "GBS GUID"),
        (b"xclbin2\0" * 10, "GBS GUID"),
        (GOOD[:16] + struct.pack("<I", 2**32 - 1) + GOOD[20:], "the limit is 8192"),
        (GOOD[:100], "ends before its payload"),
        (GOOD.replace(b"interface-uuid", b"interface-uuxd"), "afu-image.interface-uuid"),
        (GOOD.replace(b'"total-contexts": 4', b'"total-contexts": 0'), "total-contexts"),
        (GOOD.replace(b"{", b"<", 1), "Invalid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_with_the_reason(data, says):
    with pytest.raises(Invalid, match=says):
        header(data)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, len(GOOD)), st.binary(max_size=4), st.integers(0, len(GOOD)))
def test_any_damage_gives_a_header_or_a_refusal(at, damage, length):
    data = (GOOD[:at] + damage + GOOD[at + len(damage) :])[: length + 200]
    try:
        image = header(data)
    except Invalid:
        return
    assert 20 < image.payload_offset < len(data)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bitstream_id", UUID),
        ("bitstream_id", UUID.upper()),
        ("bitstream_name", f"{UUID}.gbs"),
        ("function_id", function_id("gzip").replace("-", "").upper()),
        ("function_name", "gzip"),
    ],
)
def test_a_bitstream_is_found_however_it_is_named(tmp_path, key, value):
    (tmp_path / f"{UUID}.GBS").write_bytes(GOOD)
    (tmp_path / "._litter.gbs").write_bytes(b"not a bitstream")

    (image,) = Directory(tmp_path).find(ImageQuery(key, value))

    assert (image.id, image.digest) == (UUID, hashlib.sha256(GOOD).hexdigest())


def test_a_function_may_have_a_build_for_each_interface(tmp_path):
    (tmp_path / "a.gbs").write_bytes(GOOD)
    (tmp_path / "copy-of-a.gbs").write_bytes(GOOD)
    (tmp_path / "b.gbs").write_bytes(build("gzip", interface=UUID))
    assert [i.id for i in Directory(tmp_path).find(ImageQuery("function_name", "gzip"))] == [
        "a",
        "b",
    ]


def test_a_missing_function_mentions_the_files_that_could_not_be_read(tmp_path):
    (tmp_path / "cut.gbs").write_bytes(GOOD[:50])
    with pytest.raises(NotFound, match=r"unusable: cut\.gbs"):
        Directory(tmp_path).find(ImageQuery("function_name", "gzip"))
    with pytest.raises(Invalid, match="ends before its payload"):
        Directory(tmp_path).find(ImageQuery("bitstream_id", "cut"))


@pytest.mark.parametrize("used_at", [(0, 1, 2), (0, 2**32, 2)], ids=["", "by a clock far ahead"])
def test_the_cache_drops_the_least_used_copy_that_nothing_needs(tmp_path, used_at):
    source, images = Directory(tmp_path), []
    cache = Cache(tmp_path / "cache", source, max_bytes=2 * len(build("a")))
    for age, name in zip(used_at, "abc", strict=True):
        (tmp_path / f"{name}.gbs").write_bytes(build(name))
        images += source.find(ImageQuery("bitstream_id", name))
        cache.fetch(images[-1])
        os.utime(cache.get(images[-1]), (age, age))

    cache.trim(keep={images[0].digest})

    assert [cache.get(image) is not None for image in images] == [True, False, True]
