"""The types that request models are made of, with their limits."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from accel.model.records import Paging

MAX_PAGE = 1000
MAX_WAIT = 300
MAX_ID = 2**31 - 1


def canonical_uuid(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", text):
        raise ValueError(f"{text[:80]!r} is not a UUID")
    return text.lower()


def _text(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError("control characters are not allowed")
    return text


def _marker(text: str) -> str:
    return text if re.fullmatch(r"[0-9]{1,18}", text) else canonical_uuid(text)


def _split(value: object) -> object:
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list):
        return value
    return [name.strip() for part in parts for name in part.split(",") if name.strip()]


Uuid = Annotated[str, AfterValidator(canonical_uuid)]
Text = Annotated[str, Field(max_length=255), AfterValidator(_text)]
Name = Annotated[Text, Field(min_length=1)]
RowId = Annotated[int, Field(ge=1, le=MAX_ID)]
Wait = Annotated[float, Field(ge=0, le=MAX_WAIT, allow_inf_nan=False)]
CommaSeparated = BeforeValidator(_split)
Texts = Annotated[list[Text], Field(max_length=MAX_PAGE), CommaSeparated]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid")


class WaitQuery(Query):
    wait: Wait = 0


class PageQuery(Query):
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE)] = MAX_PAGE
    marker: Annotated[str, AfterValidator(_marker)] | None = None

    def paging(self) -> Paging:
        return Paging(self.limit, self.marker)


class FilterQuery(PageQuery):
    """Cyborg's `filters.field=F&filters.value=V` is another spelling of `F=V`."""

    sortable: ClassVar[tuple[str, ...]] = ()

    sort_key: str = "id"
    sort_dir: Literal["asc", "desc"] = "asc"
    uuid: Text | None = None
    name: Text | None = None
    hostname: Text | None = None
    board: Text | None = None
    instance_uuid: Uuid | None = None
    parent_uuid: Uuid | None = None
    root_uuid: Uuid | None = None
    availability: Text | None = None
    interface_type: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _unfold(cls, query: dict[str, Any]) -> dict[str, Any]:
        given = (query.pop(f"filters.{part}", []) for part in ("field", "value"))
        fields, values = ([each] if isinstance(each, str) else each for each in given)
        if len(fields) != len(values):
            raise ValueError("each filters.field needs one filters.value")
        return dict(zip(fields, values, strict=True)) | query

    @model_validator(mode="after")
    def _check_sort_key(self) -> Self:
        keys = ("id", "uuid", "created_at", *self.sortable)
        if self.sort_key not in keys:
            raise ValueError(f"sort_key must be one of {', '.join(keys)}")
        return self

    def paging(self) -> Paging:
        return Paging(self.limit, self.marker, self.sort_key, self.sort_dir == "desc")

    def filters(self) -> dict[str, str]:
        return self.model_dump(
            exclude={"limit", "marker", "sort_key", "sort_dir"}, exclude_none=True
        )
