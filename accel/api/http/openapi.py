"""The OpenAPI document, made from the route table and the request models."""

import re
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from accel.api import microversions, policy
from accel.api.context import Json
from accel.api.http.routing import JSON, MAX_BODY, Route

DESCRIPTION = f"""\
accel manages accelerators from discovery to release, and serves the API of OpenStack Cyborg.

A body is JSON in UTF-8, of {MAX_BODY} bytes at most. Unknown fields and query parameters are \
refused. A request that fits its schema may still get 400 for a rule that spans several values. \
The manual's page on the API describes the fields of the records."""

SUCCESSES = {
    200: "Done.",
    201: "Created.",
    202: "Stored, and under way. Read the record to learn how it ends.",
    204: "Done.",
}
REFUSALS = {
    400: "A field, parameter or header is bad or unknown; the message names it.",
    401: "There is no valid token.",
    403: "Policy forbids it, or it needs a service token.",
    404: "A record or bitstream does not exist, or is another project's.",
    406: "The microversion is bad, or too low for the request.",
    409: "The state of a record or of the devices forbids it, or it failed on the host.",
    413: "The body or the headers are too large.",
    423: "The instance's requests are still binding.",
    429: "Too many requests are waiting already.",
    500: "A fault in accel. Its log has the cause, under the request's id.",
    503: "accel is overloaded, or something that it needs is unreachable.",
}
ERROR = {
    "type": "object",
    "required": ["error_message", "code", "reasons"],
    "properties": {
        "error_message": {
            "description": "A string that itself holds JSON; its `faultstring` is the message.",
            "type": "string",
            "contentMediaType": "application/json",
        },
        "code": {"description": "Stable, and so the thing to match on.", "type": "string"},
        "reasons": {
            "description": "Why a bind was refused, or failed.",
            "type": "array",
            "items": {"type": "string"},
        },
    },
}
KEYSTONES_ERROR = {
    "description": "As Keystone's middleware words it.",
    "type": "object",
    "required": ["error"],
}
RETRY_AFTER = {
    "description": "Seconds to let pass before asking again.",
    "schema": {"type": "integer", "minimum": 1},
}
VERSION = {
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
    "token": ({"X-Auth-Token": "The service's one secret, which has every role."}, {}),
    "noauth": (
        {"X-Roles": "Roles, between commas.", "X-Project-Id": "The caller's project."},
        {"X-Service-Roles": "`service` stands for a service token."},
    ),
}


class _Schemas(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        """Pydantic's own would allow the keys that do not match a pattern."""
        made = super().dict_schema(schema)
        for pattern, values in made.pop("patternProperties", {}).items():
            made["additionalProperties"] = values
            made["propertyNames"] = {**made.get("propertyNames", {}), "pattern": pattern}
        return made


def build_document(routes: Sequence[Route], strategy: str) -> Json:
    bodies, shared = TypeAdapter.json_schemas(
        [(n, "validation", r.models["body"]) for n, r in enumerate(routes) if "body" in r.models],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Schemas,
    )
    needed, optional = CREDENTIALS[strategy]
    ways = [needed, needed | optional] if optional else [needed]
    paths: dict[str, Json] = {}
    for number, route in enumerate(routes):
        operation = _operation(route)
        if body := bodies.get((number, "validation")):
            operation["requestBody"] = {"required": True, **_content(body)}
        paths.setdefault(route.path, {})[route.method.lower()] = operation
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
            "schemas": {**shared.get("$defs", {}), "Error": ERROR},
            "parameters": {"version": VERSION},
            "responses": {str(status): _refusal(status, strategy) for status in REFUSALS},
            "securitySchemes": {
                header: {"type": "apiKey", "in": "header", "name": header, "description": meaning}
                for header, meaning in (needed | optional).items()
            },
        },
    }


def _operation(route: Route) -> Json:
    parameters = list(_parameters(route))
    waits = any(parameter["name"] == "wait" for parameter in parameters)
    statuses = {route.status, *route.also, 400, 406, 413, 500, 503}
    if route.rule:
        statuses |= {401, 403}
    if route.method != "GET":
        statuses |= {404, 409, 202} if waits else {404, 409}
    elif waits:
        statuses.add(429)
    if "{" in route.path:
        statuses.add(404)
    words = re.findall(r"\w+", route.path.removeprefix("/v2/").replace("{", "by/"))
    operation = {
        "operationId": "_".join([route.method.lower(), *(words or ["root"])]),
        "tags": [words[0] if route.rule else "discovery"],
        "summary": route.summary or policy.RULES[str(route.rule)][2],
        "parameters": [*parameters, {"$ref": "#/components/parameters/version"}],
        "responses": {str(status): _response(route, status) for status in sorted(statuses)},
    }
    if not route.rule:
        return operation | {"security": []}
    return operation | {"description": f"The policy rule is `{route.rule}`."}


def _parameters(route: Route) -> Iterator[Json]:
    for name in re.findall(r"\{(\w+)\}", route.path):
        schema = {"minLength": 1, **route.models[name].json_schema(schema_generator=_Schemas)}
        yield {"name": name, "in": "path", "required": True, "schema": schema}
    if "query" not in route.models:
        return
    query = route.models["query"].json_schema(schema_generator=_Schemas)
    for name, field in query["properties"].items():
        schema = _plain(field, query.get("$defs", {}))
        parameter = {"name": name, "in": "query", "required": name in query.get("required", ())}
        if "description" in schema:
            parameter["description"] = schema.pop("description")
        yield parameter | {"schema": schema}


def _plain(schema: Json, definitions: Json) -> Json:
    """Without references, and without null, which a URL cannot spell."""
    schema = {key: value for key, value in schema.items() if value is not None}
    if "$ref" in schema:
        schema |= definitions[schema.pop("$ref").rpartition("/")[2]]
    if "items" in schema:
        schema["items"] = _plain(schema["items"], definitions)
    choices = [_plain(c, definitions) for c in schema.pop("anyOf", ()) if c != {"type": "null"}]
    if len(choices) > 1:
        return schema | {"anyOf": choices}
    return choices[0] | schema if choices else schema


def _response(route: Route, status: int) -> Json:
    if status in REFUSALS:
        return {"$ref": f"#/components/responses/{status}"}
    response: Json = {"description": SUCCESSES[status]}
    if status == 202:
        response["headers"] = {"Retry-After": RETRY_AFTER}
    if route.media != JSON:
        return response | {"content": {route.media: {"schema": {"type": "string"}}}}
    return response | _content({"type": "object"}) if route.has_reply else response


def _refusal(status: int, strategy: str) -> Json:
    schema: Json = {"$ref": "#/components/schemas/Error"}
    if strategy == "keystone" and status in (401, 503):
        schema = {"anyOf": [schema, KEYSTONES_ERROR]}
    headers = {"headers": {"Retry-After": RETRY_AFTER}} if status in (429, 503) else {}
    return {"description": REFUSALS[status], **headers, **_content(schema)}


def _content(schema: Json) -> Json:
    return {"content": {JSON: {"schema": schema}}}
