"""The base of all replies, the fields that many have, and errors."""

from collections.abc import Sequence
from typing import Annotated, NotRequired

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12.

Uuid = Annotated[str, Field(json_schema_extra={"format": "uuid"})]
Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
Fault = Annotated[str | None, Field(description="What is wrong, or null.")]
MemoryMb = Annotated[int | None, Field(description="In MiB. Null if the driver does not know.")]
ProductName = Annotated[str | None, Field(description="What the vendor calls the device.")]
PciPath = Annotated[
    Sequence[str],
    Field(description="The device's root complex, and each bridge down to it. Empty off PCI."),
]
DisplayName = Annotated[str, Field(description="The offer's name for people; not for requests.")]
Position = Annotated[str | None, Field(description="The unit's place, such as `vf0`.")]
Unavailable = Annotated[str | None, Field(description="Why it takes no binds, or null.")]
Scheduler = Annotated[str | None, Field(description="`nova`, `kubernetes` or null.")]
TotalUnits = Annotated[int, Field(description="How many units fit when the deployable is idle.")]
FreeUnits = Annotated[int, Field(description="How many units can be bound now.")]


@with_config(ConfigDict(use_attribute_docstrings=True))
class Reply(TypedDict):
    """The base of all replies. A field that subclasses inherit is described with `Field`."""


class Link(Reply):
    href: str
    rel: str


class RecordMetadata(Reply):
    created_at: Time
    updated_at: Time | None
    links: list[Link]


class Record(RecordMetadata):
    uuid: Uuid


class Paged(Reply):
    next: NotRequired[Annotated[str, Field(description="The URL of the next page, if any.")]]


class Accepted(Reply):
    """The change is stored, but the database was lost before the result could be read."""

    uuid: Uuid


class Error(Reply):
    error_message: Annotated[str, Field(json_schema_extra={"contentMediaType": "application/json"})]
    """A string that itself holds JSON; its `faultstring` is the message."""
    code: str
    """Stable, and so the thing to match on."""
    reasons: Sequence[str]
    """Why a bind was refused, or failed."""


class KeystoneErrorDetail(Reply):
    code: int
    title: str
    message: str


class KeystoneUnauthorized(Reply):
    """The 401 of Keystone's middleware."""

    error: KeystoneErrorDetail


class KeystoneUnavailable(Reply):
    """The 503 of Keystone's middleware."""

    code: str
    title: str
    message: str
