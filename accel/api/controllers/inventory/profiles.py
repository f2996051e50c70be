"""/v2/device_profiles: create, list and delete device profiles."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import BeforeValidator, Field, WithJsonSchema

from accel.api import replies, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.nova import profile_fetch
from accel.api.request_fields import TEXT, Body, PageQuery, Query, Text, Texts, Uuid, documented
from accel.errors import Invalid
from accel.ledger.inventory import profiles
from accel.model import profile_values
from accel.model.profiles import (
    ACCEL_KEYS,
    AFFINITY,
    ATTACH_TARGET,
    COUNT,
    CUSTOM_NAME,
    IMAGE_KEYS,
    MAX_GROUP_KEYS,
    MAX_GROUPS,
    MAX_UNITS,
    MIN_MEMORY,
    MODEL,
    STANDARD_CLASSES,
    AttachTarget,
)


def _number_as_text(value: object) -> object:
    """Take a JSON number for its text, as Cyborg's own examples write amounts so."""
    if isinstance(value, list):
        raise ValueError('a value is one string, such as "H100,A100" for several models')
    return str(value) if type(value) is int else value


def _in_any_case(words: Iterable[str]) -> str:
    """Return a pattern for the words in any letter case. JSON Schema has no flag for that."""
    spelt = ("".join(f"[{c.upper()}{c.lower()}]" for c in word) for word in words)
    return f"^({'|'.join(spelt)})$"


GroupValue = Annotated[Text, BeforeValidator(_number_as_text)]
GroupKey = Annotated[str, Field(max_length=300)]
AMOUNT_KEY = f"resources:({'|'.join(STANDARD_CLASSES)}|{CUSTOM_NAME.pattern})"
TRAIT_KEY = f"trait:{CUSTOM_NAME.pattern}"
ACCEL_KEY = "|".join(ACCEL_KEYS)
# The rules of parse_groups, for the OpenAPI document.
GROUP_SCHEMA = {
    "title": "ProfileGroup",
    "description": (
        f"It needs an amount. A profile may ask for {MAX_UNITS} units in all, and have "
        f"{MAX_GROUPS} groups when each card and each copy counts as one."
    ),
    "type": "object",
    "minProperties": 1,
    "maxProperties": MAX_GROUP_KEYS,
    "properties": {
        **{
            f"accel:{key}": {
                "type": ["string", "integer"],
                "minLength": 1,
                "maxLength": 255,
                "pattern": TEXT,
            }
            for key in IMAGE_KEYS
        },
        ATTACH_TARGET: {"type": "string", "pattern": _in_any_case(AttachTarget)},
        COUNT: {
            "description": "The group, so many times.",
            "type": ["string", "integer"],
            "pattern": "^[1-9][0-9]?$",
            "minimum": 1,
            "maximum": MAX_GROUPS,
        },
        MODEL: {
            "description": "Names such as `H100,A100`, of which the first is preferred.",
            "type": ["string", "integer"],
            "minLength": 1,
            "maxLength": 255,
            "pattern": TEXT,
        },
        MIN_MEMORY: {
            "description": "The least memory of each unit, by the size at which it is sold.",
            "type": "string",
            "pattern": f"^{profile_values.MEMORY.pattern}$",
        },
        AFFINITY: {
            "description": "`nvlink`, `switch` or `numa`: what the groups that have it share.",
            "type": "string",
            "pattern": _in_any_case(profile_values.Affinity),
        },
    },
    "patternProperties": {
        f"^{AMOUNT_KEY}$": {
            "type": ["string", "integer"],
            "pattern": "^[1-9][0-9]{0,2}$",
            "minimum": 1,
            "maximum": MAX_UNITS,
        },
        f"^{TRAIT_KEY}$": {"enum": ["required", "forbidden"]},
    },
    # Client generators ignore patternProperties. With `additionalProperties: false` in place of
    # these two, they would leave no way to give an amount.
    "propertyNames": {"pattern": f"^({AMOUNT_KEY}|{TRAIT_KEY}|{ACCEL_KEY})$"},
    "additionalProperties": {"type": ["string", "integer"]},
    "examples": [
        {"resources:FPGA": "1", "accel:function_name": "gzip"},
        {"resources:PGPU": "4", MODEL: "H100,A100", AFFINITY: "nvlink"},
    ],
}
Group = Annotated[dict[GroupKey, GroupValue], WithJsonSchema(GROUP_SCHEMA)]


class ProfileFields(Body):
    name: Annotated[str, Field(min_length=1, max_length=255, pattern=r"^[A-Za-z0-9_-]+$")]
    groups: Annotated[list[Group], Field(max_length=MAX_GROUPS), documented(minItems=1)]
    description: Annotated[str, Field(max_length=255, pattern=r"^[^\x00]*$")] | None = None


class NewProfile(ProfileFields):
    uuid: Uuid | None = None


class ProfileQuery(PageQuery):
    name: Texts | None = None


class DeleteQuery(Query):
    value: Texts | None = None


class ProfilesController:
    @route("GET", "/v2/device_profiles", "cyborg:device_profile:get_all", also=[409])
    def get_all(self, ctx: RequestContext, query: ProfileQuery) -> replies.ProfileList:
        """List device profiles.

        Profiles are shown as they were stored, with one exception. With Placement, a call with a
        service token and one `name` is taken for Nova's fetch before it schedules a server. That
        call may wait for a card to change its type, gets the groups rewritten for Placement, and
        gives 409 if the project is over its quota.
        """
        page = ctx.ledger.read(profiles.list_profiles, query.paging(), query.name)
        if query.name and len(query.name) == len(page.items) == 1:
            page.items[0] = profile_fetch.prepare_profile_for_nova(ctx, page.items[0])
        shown = [views.show_profile(ctx, each) for each in page.items]
        return {"device_profiles": shown, **ctx.next_link(page)}

    # Cyborg takes a name only from 2.2 on, though its own client sends one at 2.0.
    @route("GET", "/v2/device_profiles/{key}", "cyborg:device_profile:get_one")
    def get_one(self, ctx: RequestContext, key: Text) -> replies.WrappedProfile:
        """Show a device profile, by name or UUID.

        A name works at every microversion.
        """
        return {"device_profile": views.show_profile(ctx, ctx.ledger.read(profiles.get, key))}

    @route("POST", "/v2/device_profiles", "cyborg:device_profile:create", 201)
    def create(
        self,
        ctx: RequestContext,
        body: Annotated[list[NewProfile], Field(min_length=1, max_length=1)],
    ) -> replies.Profile:
        """Create a device profile.

        The body is a list of exactly one. A group with a bad key, or that no hardware could ever
        meet, gives 400. A name or UUID that is taken gives 409.
        """
        (new,) = body
        made = ctx.ledger.write(profiles.create, new.name, new.groups, new.description, new.uuid)
        return views.show_profile(ctx, made)

    @route("DELETE", "/v2/device_profiles", "cyborg:device_profile:delete", 204)
    def delete_many(self, ctx: RequestContext, query: DeleteQuery) -> None:
        """Delete the device profiles that `value` names.

        It deletes all or none. The reply is 409 while an accelerator request uses one.
        """
        if not query.value:
            raise Invalid(
                "value: name the device profiles to delete, in the path or as ?value=a,b."
            )
        ctx.ledger.write(profiles.delete, query.value)

    @route("DELETE", "/v2/device_profiles/{key}", "cyborg:device_profile:delete", 204)
    def delete(self, ctx: RequestContext, key: Text) -> None:
        """Delete a device profile, by name or UUID."""
        ctx.ledger.write(profiles.delete, [key])
