"""How each command ends when the service is down, or says no."""

import json
import os
import re
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from webob import Response

from accel.cli.exit_status import ExitStatus
from tests.support.api import new_uuid, vgpu
from tests.support.commands import invoke, leaf_commands
from tests.support.guests import Served
from tests.support.processes import BIN, ROOT
from tests.support.rig import Rig
from tests.support.stand_in import StandIn

UUID = "a1111111-1111-4111-8111-111111111111"  # It will do as any kind of name.
NEED_NO_SERVICE = {
    *("demo", "serve", "simulate", "discover", "reset-gpu", "completion"),
    *("bitstream inspect", "bitstream sign", "bitstream add"),
}
# What a command needs besides its required parameters.
FURTHER = {
    "profile create": "p --resource VGPU",
    "release": UUID,
    "device label": "--remove CUSTOM_A",
    "device pin": "--undo",
    "van program": "--function gzip",
    "attach": f"--instance {UUID}",
    "detach": f"--instance {UUID}",
}
# The required parameters for which a UUID will not do.
VALUES = {"role": "member", "duration": "1h", "settings": "cards=1"}


@pytest.fixture
def lines(tmp_path):
    """A line that runs each command that uses the service."""
    file = tmp_path / "site.yaml"
    file.write_text("quotas: {lab: {cards: 1}}")
    found, values = [], {**VALUES, "file": str(file)}
    for name, command in leaf_commands():
        words = [name, FURTHER.get(name, "")]
        for parameter in command.params:
            if parameter.required:
                words += [each for each in parameter.opts[:1] if each.startswith("-")]
                words.append(values.get(parameter.name, UUID))
            if "--hypervisor" in parameter.opts:
                words.append(f"--hypervisor cdi --connect {tmp_path}")
        if name not in NEED_NO_SERVICE:
            found.append(" ".join(words))
    assert len(found) > 15
    return found


@pytest.fixture
def nowhere():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def stand_in():
    with closing(StandIn(None)) as server:
        yield server


def keystone(url):
    names = ("USERNAME", "PASSWORD", "PROJECT_ID", "USER_DOMAIN_ID")
    return {"OS_AUTH_URL": f"{url}/v3", **{f"OS_{name}": "x" for name in names}}


def each_says(lines, env, status, *texts):
    for line in lines:
        said = invoke(line, status, env=env)
        assert all(str(text) in said for text in texts), (line, said)


def test_with_nothing_configured(lines, tmp_path):
    env = {"XDG_STATE_HOME": str(tmp_path)}
    each_says(lines, env, 5, "ACCEL_URL is not set", tmp_path / "accel", "Start one")


def test_with_the_address_of_a_serve_that_was_killed(lines, tmp_path, nowhere):
    (tmp_path / "accel").mkdir()
    (tmp_path / "accel/url").write_text(nowhere)
    env = {"XDG_STATE_HOME": str(tmp_path)}
    each_says(lines, env, 5, nowhere, tmp_path / "accel/url", "Start that again")


def test_with_nothing_at_accel_url(lines, nowhere):
    each_says(lines, {"ACCEL_URL": nowhere}, 5, nowhere, "from ACCEL_URL. Correct it")


@pytest.mark.parametrize("reply", [200, 404, 502])
def test_with_something_else_at_accel_url(lines, stand_in, reply):
    stand_in.answer = lambda request: (reply, {"errors": []})
    # A deletion expects no content, so it cannot tell.
    deletion = re.compile("delete|release|forget|revoke")
    lines = [each for each in lines if reply != 200 or not deletion.search(each)]
    each_says(lines, {"ACCEL_URL": stand_in.url}, 5, stand_in.url, "from ACCEL_URL. Correct it")


def test_with_a_wrong_token(lines, tmp_path):
    (tmp_path / "token").write_text("right")
    config = "[api]\nauth_strategy = token\n"
    with closing(Rig(tmp_path, config=config)) as rig, ExitStack() as stack:
        env = {"ACCEL_URL": Served(rig, stack).url}
        each_says(lines, {**env, "ACCEL_TOKEN": "wrong"}, 8, *env.values(), "Set ACCEL_TOKEN")
        each_says(lines[:1], env, 8, "wants a token")


def test_with_keystone_down(lines, nowhere):
    each_says(lines, keystone(nowhere), 5, f"Keystone at {nowhere}", "OS_AUTH_URL")


def test_with_a_wrong_password(lines, stand_in):
    stand_in.answer = lambda request: (401 if request.method == "POST" else 404, {})
    each_says(lines, keystone(stand_in.url), 8, f"Keystone at {stand_in.url}", "OS_* variables")


@pytest.mark.parametrize("reply", [401, 404])
def test_with_something_else_at_os_auth_url(stand_in, reply):
    stand_in.answer = lambda request: (reply, {})
    assert "is not Keystone" in invoke("van list", 5, env=keystone(stand_in.url))


def test_with_a_catalog_that_lacks_accel_or_names_a_dead_address(stand_in, nowhere):
    catalog = []
    token = {"expires_at": "2999-01-01T00:00:00Z", "methods": ["password"], "catalog": catalog}
    stand_in.answer = lambda request: Response(
        status=201 if request.method == "POST" else 404,
        json_body={"token": token},
        headerlist=[("X-Subject-Token", "issued")],
    )
    env = keystone(stand_in.url)
    assert "`accelerator` entry" in invoke("van list", 5, env=env)

    catalog.append({"type": "accelerator", "endpoints": [{"interface": "public", "url": nowhere}]})
    assert f"No answer from {nowhere}" in invoke("van list", 5, env=env)

    invoke("van list", 5, env={**env, "ACCEL_URL": stand_in.url})
    assert stand_in.requests[-1].headers["X-Auth-Token"] == "issued"


def test_with_variables_that_cannot_work(nowhere):
    assert "must start with http://" in invoke("van list", 1, env={"OS_AUTH_URL": "127.0.0.1"})
    for kind, says in ("none", "has no catalog"), ("pasword", "pasword could not be found"):
        assert says in invoke("van list", 1, env={**keystone(nowhere), "OS_AUTH_TYPE": kind})


def test_with_a_missing_ca_bundle(nowhere, tmp_path):
    env = {"ACCEL_URL": nowhere.replace("http", "https"), "OS_CACERT": f"{tmp_path}/absent"}
    assert env["OS_CACERT"] in invoke("van list", 1, env=env)


def test_with_a_certificate_that_no_known_authority_signed(tmp_path):
    key, nobody = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=nobody")
    valid = datetime(2000, 1, 1), datetime(2200, 1, 1)
    signed = x509.CertificateBuilder(nobody, nobody, key.public_key(), 1, *valid).sign(key, None)
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (tmp_path / "pem").write_bytes(secret + signed.public_bytes(Encoding.PEM))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "pem")
    with context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True) as server:
        server.settimeout(30)
        env = {"ACCEL_URL": f"https://127.0.0.1:{server.getsockname()[1]}"}
        with ThreadPoolExecutor() as pool:
            pool.submit(server.accept)
            assert "set OS_CACERT" in invoke("van list", 5, env=env)


def test_keystones_library_adds_nothing_to_the_message(nowhere):
    env = {**os.environ, **keystone(nowhere)}
    done = subprocess.run([BIN / "accel", "van", "list"], env=env, capture_output=True, text=True)
    assert done.stderr.startswith("Error: Keystone at")


def test_the_manual_lists_each_status():
    page = (ROOT / "docs/reference/cli.md").read_text()
    table = re.findall(r"^\| (\d+) \|", page, re.MULTILINE)
    assert list(map(int, table)) == [0, *ExitStatus]


def test_a_refusal_a_failure_and_a_busy_service_end_differently(rig, hardware):
    with ExitStack() as stack:
        served = Served(rig, stack)
        env = {"ACCEL_URL": served.url}
        served.client.create_profile("many", [vgpu("simgpu-large", 3)])
        served.client.create_profile("one", [vgpu("simgpu-large")])
        bind = f"bind --instance {new_uuid()} --uuid {UUID}"

        assert "`accel explain many`" in invoke(f"{bind} many", 6, env=env)
        assert "not found" in invoke(f"{bind} absent", 7, env=env)
        with hardware.fault("*/create", "fail"):
            assert f"accel release {UUID}" in invoke(f"{bind} one", 1, env=env)

        good = served.client.bind(new_uuid(), "one")
        (failed,) = invoke("binding list --failed --format json", env=env)
        assert (failed["uuid"], failed["state"]) == (UUID, "BindFailed")
        listed = invoke("binding list --host one", env=env)
        assert good.uuid in listed
        assert re.search(f"^{UUID}: .*Input/output error", listed, re.MULTILINE)
        assert UUID not in invoke(f"binding list --instance {good.instance_uuid}", env=env)
        assert "Input/output error" in invoke(f"binding show {UUID}", env=env)
        assert "Input/output error" in invoke(f"binding show {UUID} --wait 9", 1, env=env)
        assert good.vans[0].uuid in invoke(f"binding show {good.uuid} --wait 9", env=env)

        for code, is_in_doubt in ("overloaded", False), ("unconfirmed", True):
            body = {"code": code, "error_message": json.dumps({"faultstring": "Busy."})}
            served.intercept = lambda request, body=body: (503, body)
            said = invoke(f"{bind} one", 5, env=env)
            assert (f"accel binding show {UUID}" in said) == is_in_doubt
