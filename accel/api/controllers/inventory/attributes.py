"""/v2/attributes: the keys and values of deployables."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, GetJsonSchemaHandler, GetPydanticSchema

from accel.api import replies, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import (
    MAX_ID,
    Body,
    Name,
    PageQuery,
    RowId,
    Text,
    Uuid,
    canonical_uuid,
)
from accel.ledger.inventory import attributes


def _validate_id_or_uuid(text: str) -> str:
    is_id = text.isascii() and text.isdecimal() and 0 < int(text) <= MAX_ID
    return text if is_id else canonical_uuid(text)


class NewAttribute(Body):
    deployable_id: Annotated[
        Name,
        AfterValidator(_validate_id_or_uuid),
        BeforeValidator(
            lambda v: str(v) if type(v) is int else v,
            json_schema_input_type=RowId | Uuid | Annotated[str, Field(pattern="^[0-9]+$")],
        ),
    ]
    key: Name
    value: Text


def _unwrap_attribute(body: object) -> object:
    """Return the inner object of {"attribute": {...}}, and any other body as it is."""
    return body["attribute"] if isinstance(body, dict) and [*body] == ["attribute"] else body


def _describe_both_forms(schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
    """Return the JSON schema of an attribute, bare or wrapped as openstacksdk sends it."""
    # pydantic 2.11 leaves a dangling reference for a model in `json_schema_input_type`.
    bare = handler(schema)
    wrapped = {"type": "object", "properties": {"attribute": bare}, "required": ["attribute"]}
    return {"anyOf": [bare, {**wrapped, "additionalProperties": False}]}


AttributeBody = Annotated[
    NewAttribute,
    BeforeValidator(_unwrap_attribute),
    GetPydanticSchema(get_pydantic_json_schema=_describe_both_forms),
]


class AttributeQuery(PageQuery):
    deployable_id: RowId | None = None
    key: Text | None = None


class AttributesController:
    @route("GET", "/v2/attributes", "cyborg:attribute:get_all")
    def get_all(self, ctx: RequestContext, query: AttributeQuery) -> replies.AttributeList:
        page = ctx.ledger.read(
            attributes.list_attributes, query.paging(), query.deployable_id, query.key
        )
        shown = [views.show_attribute(ctx, each) for each in page.items]
        return {"attributes": shown, **ctx.next_link(page)}

    @route("GET", "/v2/attributes/{uuid}", "cyborg:attribute:get_one")
    def get_one(self, ctx: RequestContext, uuid: Uuid) -> replies.Attribute:
        return views.show_attribute(ctx, ctx.ledger.read(attributes.get, uuid))

    @route("POST", "/v2/attributes", "cyborg:attribute:create", 201)
    def create(self, ctx: RequestContext, body: AttributeBody) -> replies.Attribute:
        """Add an attribute to a deployable.

        `deployable_id` is its id or its UUID. A key that starts with `trait` adds its value to the
        traits of every offer. The key `mode` names an offer or a mode, and may be repeated: a
        deployable that has any serves only those.
        """
        named = body.deployable_id
        deployable = int(named) if named.isdecimal() else named
        made = ctx.ledger.write(attributes.create, deployable, body.key, body.value)
        return views.show_attribute(ctx, made)

    @route("DELETE", "/v2/attributes/{uuid}", "cyborg:attribute:delete", 204)
    def delete(self, ctx: RequestContext, uuid: Uuid) -> None:
        """Delete an attribute.

        One that the driver reports cannot be deleted, and gives 409.
        """
        ctx.ledger.write(attributes.delete, uuid)
