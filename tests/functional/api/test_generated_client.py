"""A client that openapi-python-client makes from /openapi.json works against `accel serve`."""

import importlib
import uuid
from datetime import datetime

import pytest

from tests.support.api import eventually, function, vgpu
from tests.support.processes import Serve, run


@pytest.fixture
def serve(tmp_path):
    serve = Serve(tmp_path / "serve", "--simulate")
    yield serve
    serve.kill()


def generate(document, directory):
    (directory / "openapi.json").write_bytes(document)
    (directory / "config.yaml").write_text("post_hooks: []\n")  # They only format the code.
    done = run(
        *("python", "-m", "openapi_python_client", "generate", "--fail-on-warning"),
        *("--path", directory / "openapi.json", "--config", directory / "config.yaml"),
        *("--meta", "none", "--output-path", directory / "generated"),
    )
    assert done.returncode == 0, done.stdout + done.stderr


def call(operation, *arguments, **keywords):
    module = importlib.import_module(f"generated.api.{operation}")
    return module.sync_detailed(*arguments, **keywords)


def test_it_creates_a_profile_binds_reads_typed_vans_and_releases(serve, tmp_path, monkeypatch):
    generate(serve.api.expect(200, "GET", "/openapi.json").body, tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    models = importlib.import_module("generated.models")
    client = importlib.import_module("generated").AuthenticatedClient(
        serve.api.target,
        token=serve.env["ACCEL_TOKEN"],
        auth_header_name="X-Auth-Token",
        prefix="",
        raise_on_unexpected_status=True,
    )
    eventually(lambda: len(serve.api.all("devices")) == 3)
    wanted = [vgpu("simgpu-small"), function("gzip")]
    instance = uuid.uuid4()

    with client:
        groups = [models.NewProfileProfileGroup.from_dict(group) for group in wanted]
        body = [models.NewProfile(name="both", groups=groups)]
        profile = call("device_profiles.post_device_profiles", client=client, body=body).parsed
        assert [group.to_dict() for group in profile.groups] == wanted

        body = models.NewBinding(instance_uuid=instance, device_profile_name=profile.name)
        binding = call("bindings.post_bindings", client=client, body=body, wait=120).parsed
        assert binding.state is models.BindingState.BOUND

        gpu, fpga = (
            call("vans.get_vans_by_uuid", van.uuid, client=client).parsed for van in binding.vans
        )
        assert (gpu.state, gpu.instance_uuid) == (models.VanState.READY, instance)
        assert isinstance(gpu.created_at, datetime)
        assert isinstance(gpu.info, models.MdevInfo)
        assert (gpu.type_, gpu.info.asked_type) == ("MDEV", "simgpu-small")
        assert isinstance(fpga.info, models.PciInfo)
        assert (fpga.type_, fpga.info.bus, fpga.bitstream.function_name) == ("PCI", "5e", "gzip")

        released = call("bindings.delete_bindings_by_uuid", binding.uuid, client=client)
        assert released.status_code == 204
        error = call("bindings.get_bindings_by_uuid", binding.uuid, client=client).parsed
        assert isinstance(error, models.Error)
        assert error.code == "not_found"
        eventually(lambda: call("vans.get_vans", client=client).parsed.vans == [])
