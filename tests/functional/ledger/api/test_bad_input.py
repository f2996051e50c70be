"""A caller's mistake gets a 4xx that names the field, and stores nothing."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.api.app import ROUTES
from tests.support.api import ARQS

UUID = "5107a6c2-0000-4000-8000-000000000000"
PROFILES, BINDINGS, ATTRIBUTES = "/v2/device_profiles", "/v2/bindings", "/v2/attributes"
ONE = {"resources:FPGA": "1"}


def profile(says, **fields):
    return "POST", PROFILES, [{"name": "p", "groups": [ONE], **fields}], 400, says


def group(says, keys):
    return profile(says, groups=[keys])


def binding(says, status=400, **fields):
    body = {"instance_uuid": UUID, "device_profile_name": "known", **fields}
    return "POST", BINDINGS, body, status, says


def patch(says, *operations, status=400):
    keys = ("op", "path", "value")
    return (
        "PATCH",
        ARQS,
        {UUID: [dict(zip(keys, o, strict=False)) for o in operations]},
        status,
        says,
    )


def get(path, says, status=400):
    return "GET", path, None, status, says


HOST, PROVIDER = ("add", "/hostname", "one"), ("add", "/device_rp_uuid", UUID)
CASES = [
    ("POST", PROFILES, b"", 400, "not JSON"),
    ("POST", PROFILES, b"[{", 400, "not JSON"),
    ("POST", PROFILES, b"[" * 100_000, 400, "not JSON"),
    ("POST", PROFILES, "[]".encode("utf-16"), 400, "UTF-8"),
    ("POST", PROFILES, b'[{"name": "\\ud800"}]', 400, "not JSON"),
    ("POST", PROFILES, b"[NaN]", 400, "not JSON"),
    ("POST", PROFILES, b" " * (1024 * 1024 + 1), 413, "limit"),
    ("POST", PROFILES, {"name": "p", "groups": [ONE]}, 400, "body"),
    ("POST", PROFILES, [], 400, "body"),
    ("POST", PROFILES, [{"name": "a", "groups": [ONE]}] * 2, 400, "body"),
    ("POST", PROFILES, [{"name": "p"}], 400, "groups"),
    *(profile("name", name=name) for name in ("", "a" * 256, "a b", "a\n", "é", 7, None)),
    profile("description", description="a\0b"),
    profile("description", description="a" * 256),
    profile("uuid", uuid="nonsense"),
    profile("colour", colour="red"),
    *(profile("groups", groups=groups) for groups in ([], [{}], [ONE] * 65, "x", [[]], None)),
    profile("256 units in all", groups=[{"resources:FPGA": "200"}] * 2),
    *(
        group("resources:FPGA", {"resources:FPGA": amount})
        for amount in (
            "0",
            "-1",
            0,
            -1,
            "257",
            "9" * 200,
            "1.5",
            1.5,
            True,
            "",
            "x",
            "٣",
            " 01 ",
            None,
        )
    ),
    group("needs an amount", {"trait:CUSTOM_A": "required"}),
    group("resources:VCPU", {"resources:VCPU": "1"}),
    group("CUSTOM_bad name", {"resources:CUSTOM_bad name": "1"}),
    group("trait:OWNER_CYBORG", {**ONE, "trait:OWNER_CYBORG": "required"}),
    group("'required' or 'forbidden'", {**ONE, "trait:CUSTOM_A": "maybe"}),
    group("accel:colour", {**ONE, "accel:colour": "red"}),
    group("accel:attach_target", {**ONE, "accel:attach_target": "host"}),
    group("keep one", {**ONE, "accel:bitstream_id": "a", "accel:function_id": "b"}),
    ("DELETE", PROFILES, None, 400, "value"),
    ("DELETE", f"{PROFILES}/", None, 400, "value"),
    ("PUT", f"{PROFILES}/known", {}, 405, "DELETE, GET"),
    ("POST", ARQS, {}, 400, "device_profile_name"),
    ("POST", ARQS, {"device_profile_name": ""}, 404, "not found"),
    ("POST", ARQS, {"device_profile_name": "known "}, 404, "not found"),
    ("POST", ARQS, {"device_profile_name": "a\0"}, 400, "device_profile_name"),
    ("PATCH", ARQS, {}, 400, "body"),
    ("PATCH", ARQS, {"nonsense": []}, 400, "nonsense"),
    patch("op", ("replace", "/hostname", "one")),
    patch("path", ("add", "/state", "Bound")),
    patch("/instance_uuid", HOST, PROVIDER),
    patch("/instance_uuid", HOST, PROVIDER, ("add", "/instance_uuid", "nonsense")),
    patch("twice", HOST, HOST),
    patch("together", ("remove", "/project_id")),
    patch("/hostname", ("add", "/hostname", "one.a b"), PROVIDER, ("add", "/instance_uuid", UUID)),
    patch("not both", HOST, ("remove", "/instance_uuid")),
    patch(UUID, HOST, PROVIDER, ("add", "/instance_uuid", UUID), status=404),
    ("DELETE", ARQS, None, 400, "arqs or instance"),
    ("DELETE", f"{ARQS}?arqs={UUID}&instance={UUID}", None, 400, "arqs or instance"),
    ("DELETE", f"{ARQS}?arqs=a,b", None, 400, "arqs[0]"),
    binding("instance_uuid", instance_uuid="nonsense"),
    binding("numa_node", numa_node=-1),
    binding("numa_node", numa_node="0"),
    binding("deployable_uuid", 404, deployable_uuid=UUID),
    binding("absent", 404, device_profile_name="absent"),
    ("DELETE", BINDINGS, None, 400, "instance"),
    ("POST", ATTRIBUTES, {"deployable_id": 10**30, "key": "k", "value": "v"}, 400, "deployable_id"),
    ("POST", ATTRIBUTES, {"deployable_id": 999, "key": "k", "value": "v"}, 404, "deployable_id"),
    ("POST", ATTRIBUTES, {"deployable_id": 1, "key": "trait", "value": "x y"}, 400, "value"),
    ("POST", ATTRIBUTES, {"deployable_id": 1, "key": "rc", "value": "VGPU"}, 400, "key"),
    ("PATCH", f"/v2/deployables/{UUID}/program", [{"op": "replace"}], 400, "path"),
    *(get(f"{BINDINGS}/{UUID}?wait={wait}", "wait") for wait in ("-1", "301", "nan", "soon")),
    *(get(f"{ARQS}?limit={limit}", "limit") for limit in ("0", "1001", "x", "1&limit=2")),
    *(get(f"{ARQS}?marker={marker}", "marker") for marker in ("x", "9" * 30, UUID)),
    get(f"/v2/history?marker={UUID}", "marker"),
    get(f"{ARQS}?instance=nonsense", "instance"),
    get(f"{ARQS}?bind_state=bound", "bind_state"),
    get(f"{ARQS}?colour=red", "colour"),
    get(f"{ARQS}/nonsense", "uuid"),
    get("/v2/vans?state=Sleeping", "state"),
    get("/v2/devices/nonsense", "nonsense", 404),
    get("/v2/devices?hostname=%00", "hostname"),
    get("/v2/devices?hostname=%ff", "UTF-8"),
    get("/v2/devices/%ff", "UTF-8"),
    get("/v2/devices?filters.field=name", "filters.value"),
    get("/v2/devices?filters.field=colour&filters.value=red", "colour"),
    get("/v2/devices?sort_key=fault", "sort_key"),
    get("/v2/absent", "no route", 404),
]


@pytest.fixture(scope="module")
def rig(open_rig):
    with open_rig() as rig:
        rig.api.expect(201, "POST", PROFILES, [{"name": "known", "groups": [ONE]}])
        yield rig


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "says"),
    CASES,
    ids=[f"{number}-{case[-1]}" for number, case in enumerate(CASES)],
)
def test_a_mistake_is_named(rig, method, path, body, status, says):
    """Known fault: a malformed body. The answer is a 4xx that names the field."""
    before = rig.dump()

    reply = rig.api.expect(status, method, path, body)

    assert says in reply.fault
    assert not any(word in reply.fault for word in ("Traceback", "SELECT", "pydantic"))
    assert rig.dump() == before


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [
        *(
            ("OpenStack-API-Version", f"accelerator {v}", 406)
            for v in ("2.4", "1.9", "x", "2", "2.1 x")
        ),
        ("OpenStack-API-Version", "accelerator", 406),
        ("X-Project-Id", "p" * 256, 400),
        ("X-Project-Id", "caf\xe9", 400),
    ],
)
def test_a_bad_header_is_named(rig, name, value, status):
    assert name in rig.api.expect(status, "GET", ARQS, headers={name: value}).fault


def test_a_body_may_have_a_byte_order_mark_and_any_content_type(rig):
    body = '\ufeff{"device_profile_name":\r\n"known"}'.encode()
    for kind in (
        "application/x-www-form-urlencoded",
        "multipart/form-data",
        "text/plain; charset=x",
    ):
        rig.api.expect(201, "POST", ARQS, body, {"Content-Type": kind, "Accept": "text/html"})


WORDS = "name groups uuid op path value add key deployable_id device_profile_name instance_uuid"
ATOMS = st.sampled_from([*WORDS.split(), "known", "resources:FPGA", UUID]) | st.text(max_size=5)
JSON = st.recursive(
    ATOMS | st.integers() | st.none() | st.booleans(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(ATOMS, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(route=st.sampled_from([r for r in ROUTES if "body" in r.validators]), body=JSON)
def test_no_body_causes_a_server_error(rig, route, body):
    assert rig.api.send(route.method, re.sub(r"\{\w+\}", UUID, route.path), body).status < 500
