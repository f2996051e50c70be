"""The header of Intel's GBS container: a GUID, a length, JSON metadata, then the payload."""

import struct
import uuid
from typing import IO, Any

from pydantic import BaseModel, Field, JsonValue, ValidationError

from accel.errors import Invalid
from accel.model.hardware import Image

GUID = uuid.UUID("58656f6e-4650-4741-b747-425376303031").bytes
MAGIC_NUMBER = 0x1D1F8680
PREFIX = struct.Struct("<16sI")
MAX_METADATA = 8192  # OPAE's limit.
MAX_PAYLOAD = 2**32 - 4  # The ioctl takes a 32-bit size, and rounds it up to whole words.


class _Cluster(BaseModel):
    name: str = Field("", max_length=255, pattern=r"^[^\x00-\x1f]*$")
    contexts: int = Field(1, alias="total-contexts", ge=1, le=65535)
    function: uuid.UUID = Field(alias="accelerator-type-uuid")


class _Afu(BaseModel):
    interface: uuid.UUID = Field(alias="interface-uuid")
    clusters: list[_Cluster] = Field(alias="accelerator-clusters", min_length=1)
    magic: int | None = Field(None, alias="magic-no")
    clock_high: JsonValue = Field(None, alias="clock-frequency-high")


class _Metadata(BaseModel):
    afu: _Afu = Field(alias="afu-image")
    version: JsonValue = None
    platform: JsonValue = Field(None, alias="platform-name")


def read_header(file: IO[bytes], image_id: str, size: int, digest: str = "") -> Image:
    """Return the image that a GBS file's header describes. Raise Invalid if it is malformed."""
    metadata, offset = _parse(file, size, f"Bitstream {image_id!r}")
    cluster = metadata.afu.clusters[0]
    return Image(
        id=image_id,
        digest=digest,
        size=size,
        interface=str(metadata.afu.interface),
        function_id=str(cluster.function),
        function_name=cluster.name,
        contexts=cluster.contexts,
        payload_offset=offset,
    )


def describe(file: IO[bytes], size: int) -> dict[str, Any]:
    """Return a GBS file's header fields, for display."""
    metadata, offset = _parse(file, size, "This")
    afu = metadata.afu
    return {
        "metadata_length": offset - PREFIX.size,
        "payload_length": size - offset,
        "version": metadata.version,
        "magic_no": afu.magic,
        "interface_uuid": str(afu.interface),
        "afu_uuid": str(afu.clusters[0].function),
        "name": afu.clusters[0].name,
        "platform_name": metadata.platform,
        "clock_high": afu.clock_high,
    }


def _parse(file: IO[bytes], size: int, subject: str) -> tuple[_Metadata, int]:
    """Return the metadata and the payload's offset. `subject` begins the message of an error."""

    def bad(why: str) -> Invalid:
        return Invalid(f"{subject} is not a usable GBS file: {why}.")

    prefix = file.read(PREFIX.size)
    if len(prefix) < PREFIX.size or not prefix.startswith(GUID):
        raise bad("it does not start with the GBS GUID")
    length = PREFIX.unpack(prefix)[1]
    if length > MAX_METADATA:
        raise bad(f"it claims {length} bytes of metadata, and the limit is {MAX_METADATA}")
    offset = PREFIX.size + length
    if size <= offset:
        raise bad("it ends before its payload")
    if size - offset > MAX_PAYLOAD:
        raise bad("its payload is larger than 4 GiB")
    try:
        metadata = _Metadata.model_validate_json(file.read(length))
    except ValidationError as error:
        first = error.errors()[0]
        raise bad(f"{'.'.join(map(str, first['loc'])) or 'metadata'}: {first['msg']}") from None
    if metadata.afu.magic not in (None, MAGIC_NUMBER):
        raise bad(f"its magic-no is {metadata.afu.magic}, not {MAGIC_NUMBER}")
    return metadata, offset
