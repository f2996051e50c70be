"""Builds the OpenAPI document from the route table and the models of requests and replies."""

import re
from collections.abc import Iterator, Sequence
from importlib import metadata
from types import NoneType
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from accel.api import microversions, policy, replies
from accel.api.http.routing import JSON, MAX_BODY, Route

Json = dict[str, Any]
Schemas = dict[object, Json]
"""JSON schemas: a reply's by its type, and a request body's by its method and path."""

DESCRIPTION = f"""\
accel manages accelerators from discovery to release, and serves the API of OpenStack Cyborg.

A body is JSON in UTF-8, of {MAX_BODY} bytes at most. Unknown fields and query parameters are \
refused. A request that fits its schema may still get 400 for a rule that spans several values. \
Later releases may add fields to any reply. Times are ISO 8601 in UTC, and durations are whole \
seconds.

Once a bind or a programming is stored, the reply is a success or `bind_failed`. If the database \
is lost before the result can be read, the reply is 202, with no more than the record's `uuid`. \
A busy or stopping process ends a `wait` early, so always check the state in the reply."""

SUCCESSES = {
    200: "Done.",
    201: "Created.",
    202: "Stored, and in progress. Read the record to learn how it ends.",
    204: "Done.",
}
ERRORS = {
    400: "`invalid`: a field, parameter or header is bad or unknown; the message names it.",
    401: "`unauthorized`: there is no valid token.",
    403: "`forbidden`: policy forbids it, or it needs a service token.",
    404: "`not_found`: a route, record or bitstream does not exist, or is another project's. "
    "`refused`: a PATCH of accelerator requests found no room on the deployable.",
    406: "`not_acceptable`: the microversion is bad, or too low for the request.",
    409: "`conflict`: a name is taken, a record's state forbids the change, or the instance is "
    "another project's. `attached`: a guest has the VAN, so detach it first. "
    "`refused`: no device can serve the request now, and nothing was stored. "
    "`over_quota`: the project's quota forbids it, and nothing was stored. "
    "`needs_force`: an apply would change a profile that Nova may read again. "
    "`queue_full`: the project has as many queued bindings as it may. "
    "`bind_failed`: the claim was made and then failed on the host, or Nova's lookup found a "
    "request without a device. `released`: a binding with that `uuid` has been released.",
    413: "`too_large`: the body or the headers are too large.",
    423: "`unresolved`: the instance's requests are still binding.",
    429: "`too_many_waiting`: the read would have had to wait, and too many do already.",
    500: "`internal`: a fault in accel, or a change that a constraint of the database forbids. "
    "The log has the cause, under the request's id.",
    503: "`unavailable`: the database, the bitstream directory or another service is unreachable, "
    "or contention is high, so try again. `overloaded`: the queue of requests is full or the "
    "service is stopping, and nothing was done. `unconfirmed`: the database was lost during the "
    "commit, so look whether the change is stored before you repeat it.",
}
# The errors that Keystone's middleware may send in place of accel's.
KEYSTONE_ERRORS = {401: replies.KeystoneUnauthorized, 503: replies.KeystoneUnavailable}
RETRY_AFTER = {
    "description": "Seconds to let pass before asking again.",
    "schema": {"type": "integer", "minimum": 1},
}
VERSION_PARAMETER = {
    "name": microversions.HEADER,
    "in": "header",
    "description": f"The microversion; {microversions.MINIMUM} by default. "
    "The service's name may be left out.",
    "schema": {
        "type": "string",
        "pattern": f"^({microversions.SERVICE} )?(2\\.[0-{microversions.MAXIMUM.minor}]|latest)$",
    },
}
# By strategy: the headers that a caller needs, and then the one for a service token.
CREDENTIALS = {
    "keystone": (
        {"X-Auth-Token": "A Keystone token, scoped to a project."},
        {"X-Service-Token": "A service's own token, needed to bind or release Nova's requests."},
    ),
    "token": (
        {"X-Auth-Token": "A project's token, or the token file's secret, which has every role."},
        {"X-Service-Token": "A token with the role `service`. The token file's secret needs none."},
    ),
    "noauth": (
        {"X-Roles": "Roles, between commas.", "X-Project-Id": "The caller's project."},
        {"X-Service-Roles": "`service` stands for a service token."},
    ),
}


class _SchemaGenerator(GenerateJsonSchema):
    """Pydantic's JSON schema generator, without field titles and strict about dict keys."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        """Describe a dict so that keys must match its pattern; pydantic's would allow others."""
        made = super().dict_schema(schema)
        for pattern, values in made.pop("patternProperties", {}).items():
            made["additionalProperties"] = values
            made["propertyNames"] = {**made.get("propertyNames", {}), "pattern": pattern}
        return made


def build_document(routes: Sequence[Route], strategy: str) -> replies.OpenApiDocument:
    """Describe the routes, with the credentials that the named auth strategy takes."""
    schemas, definitions = _build_schemas(routes, strategy)
    needed, optional = CREDENTIALS[strategy]
    ways = [needed, needed | optional] if optional else [needed]
    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _describe_route(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "accel",
            "version": metadata.version("accel"),
            "description": DESCRIPTION,
        },
        "security": [{header: [] for header in way} for way in ways],
        "paths": paths,
        "components": {
            "schemas": definitions,
            "parameters": {"version": VERSION_PARAMETER},
            "responses": {str(status): _describe_error(status, schemas) for status in ERRORS},
            "securitySchemes": {
                header: {"type": "apiKey", "in": "header", "name": header, "description": meaning}
                for header, meaning in (needed | optional).items()
            },
        },
    }


def _build_schemas(routes: Sequence[Route], strategy: str) -> tuple[Schemas, Json]:
    """Return the JSON schema of every body and reply, and the definitions that they refer to."""
    reply_types = [replies.Error, replies.Accepted]
    if strategy == "keystone":
        reply_types += KEYSTONE_ERRORS.values()
    reply_types += [route.reply_type for route in routes if _has_json_reply(route)]
    models: dict[object, TypeAdapter[Any]] = {
        reply_type: TypeAdapter(reply_type) for reply_type in dict.fromkeys(reply_types)
    }
    for route in routes:
        if "body" in route.validators:
            models[route.method, route.path] = route.validators["body"]
    schemas, shared = TypeAdapter.json_schemas(
        [(key, "validation", model) for key, model in models.items()],
        ref_template="#/components/schemas/{model}",
        schema_generator=_SchemaGenerator,
    )
    return {key: schema for (key, _mode), schema in schemas.items()}, shared["$defs"]


def _has_json_reply(route: Route) -> bool:
    return route.media == JSON and route.reply_type is not NoneType


def _describe_route(route: Route, schemas: Schemas) -> Json:
    """Return a route's Operation Object."""
    parameters = list(_describe_parameters(route))
    waits = any(parameter["name"] == "wait" for parameter in parameters)
    words = re.findall(r"\w+", route.path.removeprefix("/v2/").replace("{", "by/"))
    operation: Json = {
        "operationId": "_".join([route.method.lower(), *(words or ["root"])]),
        "tags": [words[0] if route.rule else "discovery"],
        "summary": route.summary or policy.RULES[str(route.rule)][2],
        "parameters": [*parameters, {"$ref": "#/components/parameters/version"}],
        "responses": {
            str(status): _describe_response(route, status, schemas)
            for status in _list_statuses(route, waits=waits)
        },
    }
    policy_note = f"The policy rule is `{route.rule}`." if route.rule else "It needs no token."
    operation["description"] = f"{route.description}\n\n{policy_note}".lstrip()
    if not route.rule:
        operation["security"] = []
    if body := schemas.get((route.method, route.path)):
        operation["requestBody"] = {"required": route.requires_body, **_json_content(body)}
    return operation


def _list_statuses(route: Route, *, waits: bool) -> list[int]:
    """Return every status that a route can answer with. `waits` is whether it takes `wait`."""
    statuses = {route.status, *route.extra_statuses, 400, 406, 413, 500, 503}
    if route.rule:
        statuses |= {401, 403}
    if route.method != "GET":
        statuses |= {404, 409, 202} if waits else {404, 409}
    elif waits:
        statuses.add(429)
    if "{" in route.path:
        statuses.add(404)
    return sorted(statuses)


def _describe_parameters(route: Route) -> Iterator[Json]:
    """Yield a Parameter Object for each parameter of the route's path and query."""
    for name in re.findall(r"\{(\w+)\}", route.path):
        schema = {
            "minLength": 1,
            **route.validators[name].json_schema(schema_generator=_SchemaGenerator),
        }
        yield {"name": name, "in": "path", "required": True, "schema": schema}
    if "query" not in route.validators:
        return
    query = route.validators["query"].json_schema(schema_generator=_SchemaGenerator)
    for name, field in query["properties"].items():
        schema = _inline_for_url(field, query.get("$defs", {}))
        parameter = {"name": name, "in": "query", "required": name in query.get("required", ())}
        if "description" in schema:
            parameter["description"] = schema.pop("description")
        yield parameter | {"schema": schema}


def _inline_for_url(schema: Json, definitions: Json) -> Json:
    """Return a schema with its references inlined, and without null, which a URL cannot hold."""
    schema = {key: value for key, value in schema.items() if value is not None}
    if "$ref" in schema:
        schema |= definitions[schema.pop("$ref").rpartition("/")[2]]
    if "items" in schema:
        schema["items"] = _inline_for_url(schema["items"], definitions)
    choices = [
        _inline_for_url(c, definitions) for c in schema.pop("anyOf", ()) if c != {"type": "null"}
    ]
    if len(choices) > 1:
        return schema | {"anyOf": choices}
    return choices[0] | schema if choices else schema


def _describe_response(route: Route, status: int, schemas: Schemas) -> Json:
    if status in ERRORS:
        return {"$ref": f"#/components/responses/{status}"}
    response: Json = {"description": SUCCESSES[status]}
    if status == 202:
        response["headers"] = {"Retry-After": RETRY_AFTER}
    if route.media != JSON:
        return response | {"content": {route.media: {"schema": {"type": "string"}}}}
    if route.reply_type is NoneType:
        return response
    schema = schemas[route.reply_type]
    if status == 202 and route.status != 202:  # It waits: see RequestContext.accepted_reply.
        schema = {"anyOf": [schema, schemas[replies.Accepted]]}
    response |= _json_content(schema)
    if route.other_media:
        response["content"][route.other_media] = {"schema": {"type": "string"}}
    return response


def _describe_error(status: int, schemas: Schemas) -> Json:
    schema = schemas[replies.Error]
    if keystone_schema := schemas.get(KEYSTONE_ERRORS.get(status)):
        schema = {"anyOf": [schema, keystone_schema]}
    headers = {"headers": {"Retry-After": RETRY_AFTER}} if status in (429, 503) else {}
    return {"description": ERRORS[status], **headers, **_json_content(schema)}


def _json_content(schema: Json) -> Json:
    return {"content": {JSON: {"schema": schema}}}
