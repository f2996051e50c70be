"""The field types and base classes that request models are made of, with their limits."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    PlainValidator,
    model_validator,
)
from pydantic_core import CoreSchema

from accel.model.records import Paging
from accel.model.sharing import quota

MAX_PAGE = 1000
MAX_WAIT = 300
MAX_HANDLE_TYPES = 16
MAX_DURATION = quota.MAX_DURATION
MAX_ID = 2**31 - 1
UUID = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
TEXT = r"^[^\x00-\x1f\x7f]*$"
ROW_ID = r"[0-9]{1,18}"
MATCHES_NOTHING = "Accepted because Cyborg has it. It matches nothing."


def documented(**keywords: Any) -> Any:
    """Add JSON Schema keywords to a field in the OpenAPI document, without enforcing them.

    A validator enforces them instead, because it gives the better message.
    """
    return Field(json_schema_extra=keywords)


def canonical_uuid(text: str) -> str:
    """Return a UUID in lower case, or raise ValueError if it is none."""
    if not re.fullmatch(UUID, text):
        raise ValueError(f"{text[:80]!r} is not a UUID")
    return text.lower()


def _reject_control_characters(text: str) -> str:
    if not re.fullmatch(TEXT, text):
        raise ValueError("control characters are not allowed")
    return text


def _validate_project(name: str) -> str:
    """Refuse a name that could pass for another.

    MariaDB ignores trailing spaces, and in a quota's URL dots and %2F have a meaning.
    """
    if name != name.strip() or name in (".", "..") or "%2F" in name:
        raise ValueError("it must not begin or end with a space, be . or .., or contain %2F")
    return name


def _validate_marker(text: str) -> str:
    """Accept a page marker, which is a row's id or a record's UUID."""
    return text if re.fullmatch(ROW_ID, text) else canonical_uuid(text)


def _parse_time(text: object) -> datetime:
    """Return an ISO 8601 date or time as naive UTC. Without an offset, it is in UTC already."""
    try:
        time = datetime.fromisoformat(cast(str, text))
        return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f"{text!r:.80} is not a date such as 2026-03-01, or a time such as "
            "2026-03-01T08:00:00Z; in a URL, write an offset's + as %2B"
        ) from None


def _split_on_commas(value: object) -> object:
    """Turn a parameter, given once or repeated, into the list of its comma-separated items."""
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list):
        return value
    return [name.strip() for part in parts for name in part.split(",") if name.strip()]


Uuid = Annotated[
    str, AfterValidator(canonical_uuid), documented(format="uuid", pattern=f"^{UUID}$")
]
Text = Annotated[
    str, Field(max_length=255), AfterValidator(_reject_control_characters), documented(pattern=TEXT)
]
Name = Annotated[
    str,
    Field(min_length=1, max_length=255),
    AfterValidator(_reject_control_characters),
    documented(pattern=TEXT),
]
ProjectId = Annotated[Name, AfterValidator(_validate_project)]
Time = Annotated[datetime, PlainValidator(_parse_time, json_schema_input_type=str)]
RowId = Annotated[int, Field(ge=1, le=MAX_ID)]
Duration = Annotated[int, Field(ge=1, le=MAX_DURATION, description="In seconds.")]
Wait = Annotated[
    float,
    Field(
        ge=0, le=MAX_WAIT, allow_inf_nan=False, description="Seconds to wait for the work to end."
    ),
]
Marker = Annotated[
    str, AfterValidator(_validate_marker), documented(pattern=f"^({ROW_ID}|{UUID})$")
]
CommaSeparated = BeforeValidator(_split_on_commas)
Texts = Annotated[list[Text], Field(max_length=MAX_PAGE), CommaSeparated]
HandleTypes = Annotated[
    list[Name],
    Field(
        min_length=1,
        max_length=MAX_HANDLE_TYPES,
        description="The types of handle that the consumer can use.",
    ),
]


class Body(BaseModel):
    model_config = ConfigDict(defer_build=True, extra="forbid", strict=True)


class Query(BaseModel):
    model_config = ConfigDict(defer_build=True, extra="forbid")


class WaitQuery(Query):
    wait: Wait = 0


class PageQuery(Query):
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE, description="The size of a page.")] = MAX_PAGE
    marker: Marker | None = Field(
        None, description="Where to go on, as the last page's `next` has it."
    )

    def paging(self) -> Paging:
        """Return the page that the query asks for, in the ledger's terms."""
        return Paging(self.limit, self.marker)


class FilterQuery(PageQuery):
    """A page with Cyborg's filters. `filters.field=F&filters.value=V` is the same as `F=V`."""

    sortable: ClassVar[tuple[str, ...]] = ()

    sort_key: str = "id"
    sort_dir: Literal["asc", "desc"] = "asc"
    uuid: Text | None = None
    name: Text | None = Field(None, description="A deployable's name.")
    hostname: Text | None = None
    board: Text | None = Field(None, description="The device's model.")
    instance_uuid: Uuid | None = None
    parent_uuid: Uuid | None = Field(None, description=MATCHES_NOTHING)
    root_uuid: Uuid | None = Field(None, description=MATCHES_NOTHING)
    availability: Text | None = Field(None, description=MATCHES_NOTHING)
    interface_type: Text | None = Field(None, description=MATCHES_NOTHING)

    @classmethod
    def __get_pydantic_json_schema__(cls, core: CoreSchema, handler: GetJsonSchemaHandler) -> Any:
        """Add the sort keys and the `filters.*` pair to the OpenAPI document."""
        schema = handler(core)
        fields = handler.resolve_ref_schema(schema)["properties"]
        names = sorted(fields.keys() - {"filters.field", "filters.value"})
        fields["sort_key"]["enum"] = list(cls._sort_keys())
        fields["filters.field"] = {"type": "array", "items": {"type": "string", "enum": names}}
        fields["filters.value"] = {
            "description": "One for each `filters.field`: the pair is another spelling of `F=V`.",
            "type": "array",
            "items": {"type": "string"},
        }
        return schema

    @classmethod
    def _sort_keys(cls) -> tuple[str, ...]:
        return ("id", "uuid", "created_at", *cls.sortable)

    @model_validator(mode="before")
    @classmethod
    def _merge_cyborg_filters(cls, query: dict[str, Any]) -> dict[str, Any]:
        """Turn each pair of `filters.field` and `filters.value` into an ordinary parameter."""
        given = (query.pop(f"filters.{part}", []) for part in ("field", "value"))
        fields, values = ([each] if isinstance(each, str) else each for each in given)
        if len(fields) != len(values):
            raise ValueError("each filters.field needs one filters.value")
        return dict(zip(fields, values, strict=True)) | query

    @model_validator(mode="after")
    def _check_sort_key(self) -> Self:
        keys = self._sort_keys()
        if self.sort_key not in keys:
            raise ValueError(f"sort_key must be one of {', '.join(keys)}")
        return self

    def paging(self) -> Paging:
        return Paging(self.limit, self.marker, self.sort_key, self.sort_dir == "desc")

    def filters(self) -> dict[str, str]:
        """Return the filters that were given, by name."""
        return self.model_dump(
            exclude={"limit", "marker", "sort_key", "sort_dir"}, exclude_none=True
        )
