"""/openapi.json is valid, and says what the API does."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import NoneType
from unittest.mock import Mock

import jsonschema
import pytest
import webob
from openapi_spec_validator import validate
from typing_extensions import is_typeddict

from accel.api.app import ROUTES
from accel.api.controllers.root import RootController
from accel.api.http import openapi
from tests.support.api import ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.reply_schemas import check_reply

PROFILES = "/v2/device_profiles"
UUID = "5107A6C2-0000-4000-8000-000000000000"


@pytest.fixture(scope="module")
def rig(open_rig):
    with open_rig() as rig:
        yield rig


@pytest.fixture(scope="module")
def document(rig):
    return rig.api.with_headers({}).get("/openapi.json")


def fits(document, schema, value):
    whole = {**schema, "components": document["components"]}
    return jsonschema.Draft202012Validator(whole).is_valid(value)


def test_it_is_valid_and_describes_every_route(document):
    validate(document)
    operations = {
        (method.upper(), path): operation
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }
    assert operations.keys() == {(route.method, route.path) for route in ROUTES}
    assert all(operation["summary"] for operation in operations.values())
    assert document["servers"] == [{"url": "http://localhost"}]
    assert {"201", "202", "409"} <= operations["POST", "/v2/bindings"]["responses"].keys()
    assert "429" in operations["GET", "/v2/bindings/{uuid}"]["responses"]


def test_an_operation_is_described_by_its_docstring_and_its_rule(document):
    operation = document["paths"]["/v2/bindings/{uuid}/extend"]["post"]

    assert operation["summary"].startswith("Add to a binding's lease")
    assert operation["description"].split("\n\n") == [
        "A repeated call adds `duration` again. A binding without a lease gives 409.",
        "The policy rule is `accel:binding:extend`.",
    ]


def test_it_is_built_once_even_for_concurrent_first_requests(monkeypatch):
    build = Mock(side_effect=lambda *_: time.sleep(0.1) or {})
    monkeypatch.setattr(openapi, "build_document", build)
    controller, ctx = RootController(list), Mock(path_values={}, **{"query.mixed": dict})

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(controller.openapi_document, [ctx] * 8))

    assert build.call_count == 1


def test_every_route_declares_its_reply():
    for route in ROUTES:
        if route.media != "application/json":
            assert route.reply_type is webob.Response, route.path
        elif route.reply_type is NoneType:
            assert route.status in (202, 204), route.path
        else:
            assert is_typeddict(route.reply_type), route.path


def find_untyped(document, schema, where):
    """Yield the places in a schema at which it says nothing of a value, or of an object's."""
    if not isinstance(schema, dict):
        yield where
    elif "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        yield from find_untyped(document, document["components"]["schemas"][name], name)
    elif "anyOf" in schema:
        for choice in schema["anyOf"]:
            yield from find_untyped(document, choice, where)
    elif schema.get("properties"):
        for name, field in schema["properties"].items():
            yield from find_untyped(document, field, f"{where}.{name}")
    elif schema.get("type") == "object":
        yield from find_untyped(document, schema.get("additionalProperties"), where)
    elif schema.get("type") == "array":
        yield from find_untyped(document, schema.get("items"), where)
    elif "type" not in schema:
        yield where


def test_every_field_of_every_reply_has_a_type():
    document = openapi.build_document(ROUTES, "keystone")
    responses = [*document["components"]["responses"].items()]
    for path, operations in document["paths"].items():
        for operation in operations.values():
            responses += [(path, response) for response in operation["responses"].values()]

    untyped = {
        place
        for where, response in responses
        for content in response.get("content", {}).values()
        for place in find_untyped(document, content["schema"], where)
    }

    # OpenAPI's own specification describes these two.
    assert untyped == {"OpenApiDocument.paths", "OpenApiDocument.components"}
    # Pydantic would tell two models of one name apart by their modules' paths.
    assert [name for name in document["components"]["schemas"] if "__" in name] == []


def test_the_suites_notice_a_reply_that_departs_from_its_schema(rig):
    binding = rig.bind(vgpu("simgpu-small"))
    rig.release(binding)
    (van,) = binding["vans"]

    def check(body, status=200):
        check_reply("GET", f"/v2/vans/{van['uuid']}", status, json.dumps(body).encode())

    check(van)
    for wrong in [
        van | {"colour": "red"},
        van | {"links": [van["links"][0] | {"colour": "red"}]},
        van | {"slot": "0"},
        van | {"created_at": "yesterday"},
        van | {"type": "CPUSET"},
        {name: value for name, value in van.items() if name != "fault"},
    ]:
        with pytest.raises(AssertionError, match="does not fit"):
            check(wrong)
    with pytest.raises(AssertionError, match="undocumented"):
        check(van, 201)


@pytest.mark.parametrize(
    ("strategy", "headers"),
    [
        ("keystone", [["X-Auth-Token"], ["X-Auth-Token", "X-Service-Token"]]),
        ("token", [["X-Auth-Token"], ["X-Auth-Token", "X-Service-Token"]]),
    ],
)
def test_it_names_the_credentials_of_the_strategy(strategy, headers):
    made = openapi.build_document(ROUTES, strategy)
    assert [list(way) for way in made["security"]] == headers
    assert made["paths"]["/healthcheck"]["get"]["security"] == []
    assert "security" not in made["paths"]["/v2/devices"]["get"]


def profile(**fields):
    return "POST", PROFILES, [{"name": new_uuid(), "groups": [function("gzip")], **fields}]


def binding(**fields):
    return "POST", "/v2/bindings", {"instance_uuid": UUID, "device_profile_name": "p", **fields}


def attribute(**fields):
    return "POST", "/v2/attributes", {"deployable_id": 1, "key": "k", "value": "", **fields}


OPERATIONS = bind_patch({"hostname": "one", "rp_uuid": UUID}, UUID)
BODIES = [
    *(profile(name=name) for name in ("a" * 255, "a" * 256, "a b", "")),
    *(profile(description=text) for text in (None, "a\nb", "a\0b")),
    *(profile(groups=[function("gzip")] * count) for count in (0, 64, 65)),
    *(profile(groups=[{"resources:FPGA": n}]) for n in (0, 256, 257, "256", "0", "x")),
    *(profile(groups=[{"resources:FPGA": 1, key: "required"}]) for key in ("trait:CUSTOM_A", "a")),
    *(binding(numa_node=node) for node in (-1, 0, 65535, 65536, "0", None)),
    *(binding(uuid=uuid) for uuid in (UUID, UUID.replace("-", ""))),
    *(binding(hostname=name) for name in ("", "é" * 255, "é" * 256, "a\tb")),
    binding(colour="red"),
    *(attribute(deployable_id=named) for named in (0, "1", UUID, 2**31 - 1, 2**31, "x", True)),
    ("POST", "/v2/attributes", {"attribute": attribute()[2]}),
    *(("PATCH", ARQS, body) for body in ({}, {UUID: OPERATIONS}, {"x": OPERATIONS}, {UUID: []})),
]


def test_a_body_fits_its_schema_just_when_the_api_takes_it(api, document):
    for method, path, body in BODIES:
        content = document["paths"][path][method.lower()]["requestBody"]["content"]
        taken = api.send(method, path, body).status != 400
        assert fits(document, content["application/json"]["schema"], body) == taken, body


def test_a_parameter_fits_its_schema_just_when_the_api_takes_it(api, document):
    for path, name, values in [
        ("/v2/bindings", "wait", (-1, 0.5, 300, 301)),
        ("/v2/bindings", "limit", (0, 1, 1000, 1001)),
        ("/v2/bindings", "marker", ("9" * 18, "9" * 19, "x")),
        ("/v2/devices", "sort_key", ("vendor", "name")),
        ("/v2/deployables", "sort_key", ("vendor", "name")),
    ]:
        parameters = document["paths"][path]["get"]["parameters"]
        (schema,) = [each["schema"] for each in parameters if each.get("name") == name]
        for value in values:
            taken = api.send("GET", f"{path}?{name}={value}").status != 400
            assert fits(document, schema, value) == taken, (name, value)


def test_a_filter_that_names_nothing_gets_a_status_that_it_describes(api, document):
    for path, methods in document["paths"].items():
        operation = methods.get("get", {"parameters": []})
        for name in {"hostname", "instance"} & {p.get("name") for p in operation["parameters"]}:
            reply = api.send("GET", f"{path.format(uuid=UUID)}?{name}={UUID}")
            assert str(reply.status) in operation["responses"], (path, name)


def test_an_error_has_the_shape_that_it_describes(api, document):
    refusal = api.try_bind({"resources:VGPU": "99"})
    content = document["components"]["responses"][str(refusal.status)]["content"]
    assert fits(document, content["application/json"]["schema"], refusal.json)
    assert not fits(document, content["application/json"]["schema"], {"code": "refused"})
