"""Checks replies against the OpenAPI document, more strictly than a client should.

The document lets an object have further fields, so that later releases can add some. Here a field
that it does not declare is an error, and so is an attach handle in another type's shape.
"""

import functools
import json
import re

import jsonschema_rs

from accel.api.app import ROUTES
from accel.api.http import openapi

HANDLE_SHAPES = {
    "PCI": "PciInfo",
    "TEST_PCI": "PciInfo",
    "MDEV": "MdevInfo",
    "DEVICE_NODE": "DeviceNodeInfo",
    "CPUSET": "CpusetInfo",
}
HANDLE_FIELDS = {"Van": ("type", "info"), "Arq": ("attach_handle_type", "attach_handle_info")}
PATHS = {route.path: re.compile(re.sub(r"\{\w+\}", "[^/]+", route.path)) for route in ROUTES}


def check_reply(method, url, status, body):
    """Assert that the document has this status for the request, and a schema that the body fits."""
    given = "/" + url.partition("?")[0].strip("/")
    path = next((path for path, pattern in PATHS.items() if pattern.fullmatch(given)), None)
    operation = _strict_document()["paths"].get(path, {}).get(method.lower())
    if operation is None:  # No such route, or HEAD.
        return
    where = f"{method} {path} answered {status}"
    assert str(status) in operation["responses"], f"{where}, which is undocumented: {body!r:.300}"
    content = _response(path, method, status).get("content")
    if not content:
        assert not body, f"{where} with an undocumented body"
    elif "application/json" in content and body.startswith(b"{"):
        errors = _validator(path, method, status).iter_errors(json.loads(body))
        faults = [f"{error.instance_path}: {error.message:.500}" for error in errors]
        assert not faults, f"{where} with a body that does not fit its schema: {faults}"
    elif list(content) == ["application/json"]:
        assert status == 503, f"{where} with no JSON object"  # Keystone's may be plain text.


@functools.cache
def _strict_document():
    document = openapi.build_document(ROUTES, "keystone")
    schemas = document["components"]["schemas"]
    for schema in schemas.values():
        if "properties" in schema:
            schema["additionalProperties"] = False
    for name, (type_field, info_field) in HANDLE_FIELDS.items():
        schemas[name]["allOf"] = [
            {
                "if": {"properties": {type_field: {"const": handle_type}}},
                "then": {"properties": {info_field: {"$ref": f"#/components/schemas/{shape}"}}},
            }
            for handle_type, shape in HANDLE_SHAPES.items()
        ]
    return document


def _response(path, method, status):
    document = _strict_document()
    response = document["paths"][path][method.lower()]["responses"][str(status)]
    return document["components"]["responses"][str(status)] if "$ref" in response else response


@functools.cache
def _validator(path, method, status):
    schema = _response(path, method, status)["content"]["application/json"]["schema"]
    whole = {**schema, "components": _strict_document()["components"]}
    return jsonschema_rs.Draft202012Validator(whole, validate_formats=True)
