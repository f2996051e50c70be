"""`accel bitstream` and signed images, with a real Glance and Keystone."""

import json

import pytest

from accel.bitstreams import signatures
from accel.sim import xclbins
from accel.sim.bitstreams import build, function_id
from tests.openstack.cloud import Accel
from tests.support.api import function, new_uuid
from tests.support.hardware import PAC
from tests.support.images import command, new_key, stored


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    return new_key(directory / "operator", directory / "trust")


@pytest.fixture(scope="module")
def accel(cloud, key, tmp_path_factory):
    config = f"[bitstreams]\ntrust_store = {key.parent / 'trust'}\nrequire_signature = true\n"
    with Accel(cloud, tmp_path_factory.mktemp("accel"), config + "max_size_mb = 2\n") as deployed:
        yield deployed


@pytest.fixture
def name(cloud):
    """The start of the names of this test's images."""
    prefix = f"b{new_uuid()[:8]}"
    yield prefix
    for image in images(cloud, prefix):
        cloud.admin.image.delete(f"/v2/images/{image['id']}")


def images(cloud, prefix):
    found = cloud.admin.image.get("/v2/images?limit=1000").json()["images"]
    return [image for image in found if (image["name"] or "").startswith(prefix)]


def add(user, file, *more, status=0):
    return command("add", file, "--format", "json", *more, env=user.env, status=status)


def test_add_sets_the_properties_and_leaves_no_second_image(cloud, tmp_path, key, name):
    member, file = cloud.as_user("demo-member"), stored(tmp_path / f"{name}.gbs", build(name))
    assert "403" in add(member, file, "--public", status=1)
    assert "ends before" in add(
        member, stored(tmp_path / f"{name}-cut", build(name)[:50]), status=1
    )
    assert images(cloud, name) == []

    first = add(member, file)
    command("sign", file, "--key", key)
    assert add(member, file) == first | {"created": False}
    other = stored(tmp_path / "other.gbs", build("other"))
    assert "a different image" in add(member, other, "--name", name, status=1)

    (image,) = images(cloud, name)
    assert (image["id"], image["status"], image["owner"]) == (
        first["id"],
        "active",
        member.project_id,
    )
    assert (image["accel:function_id"], image["accel:function_name"]) == (function_id(name), name)
    assert image["accel:signature"].split() == signatures.read_signature_file(file).split()


def test_an_upload_that_is_interrupted_leaves_no_image(cloud, tmp_path, name, monkeypatch):
    def progress(pieces, doing, _size):
        for piece in pieces:
            yield piece
            if doing == "Uploading":
                raise KeyboardInterrupt

    monkeypatch.setattr("accel.cli.commands.bitstream._progress", progress)
    file = stored(tmp_path / f"{name}.gbs", build(name, body=bytes(3 << 20)))
    assert "Aborted" in add(cloud.admin, file, status=130)
    assert images(cloud, name) == []


def test_only_the_signed_file_reaches_the_card(cloud, accel, tmp_path, key, name):
    data, hardware = build(name, body=b"logic"), accel.hardware["compute1"]
    file = stored(tmp_path / f"{name}.gbs", data, key)
    signed = {"accel:signature": signatures.read_signature_file(file)}
    region = accel.api.deployable(f"compute1_{PAC}")["uuid"]
    for says, (bad, properties) in {
        "not the file that was signed": (data[:-1] + b"d", signed),
        "is unsigned": (data, {}),
        "max_size_mb": (data + bytes(2 << 20), signed),
    }.items():
        image = cloud.upload(bad, name=f"{name}-bad", **{"accel:function_name": name}, **properties)
        group = {"resources:FPGA": "1", "accel:bitstream_id": image}
        reply = accel.api.try_bind(group, deployable_uuid=region)
        assert (reply.status, says in reply.fault) == (400, True), reply.fault
    assert hardware.loads() == 0

    add(cloud.admin, file, "--public")
    reply = accel.api.try_bind(function(name), deployable_uuid=region, wait=120)
    assert reply.status == 201, reply.body
    assert hardware.fpga().function == function_id(name)
    accel.api.release(reply.json)


def test_a_project_lists_what_it_may_use(cloud, accel, tmp_path, key, name):
    member, reader = cloud.as_user("demo-member"), cloud.as_user("demo-reader")
    far = xclbins.build("vadd", body=bytes(1 << 20))
    add(cloud.admin, stored(tmp_path / f"{name}-public.xclbin", far, key), "--public")
    add(cloud.admin, stored(tmp_path / f"{name}-admins.gbs", build("secret"), key))
    add(member, stored(tmp_path / f"{name}-own.gbs", build("own")))
    cloud.upload(b"a disk", member, name=f"{name}-disk")

    listed = command("list", "--format", "json", env=member.env)
    ours = {e["name"].removeprefix(name): e for e in listed if (e["name"] or "").startswith(name)}
    assert ours.keys() == {"-public", "-own"}
    assert (ours["-public"]["function_name"], ours["-public"]["signed"]) == ("vadd", True)
    assert "is unsigned" in ours["-own"]["fault"]

    api, paged = accel.api_as(member), []
    page = {"next": f"{accel.url}/v2/bitstreams?limit=1"}
    while "next" in page:
        page = api.get(page["next"].removeprefix(accel.url))
        paged += page["bitstreams"]
    assert paged == listed
    api.expect(400, "GET", f"/v2/bitstreams?marker=glance:{new_uuid()}")
    assert "secret" not in json.dumps(accel.api_as(reader).all("bitstreams"))
