"""`accel bitstream inspect`, `sign` and `add`."""

import base64
import errno
import hashlib
import os
import signal
from contextlib import closing

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.bitstreams import directory_add, local_file, signatures
from accel.bitstreams.directory import Directory
from accel.bitstreams.rules import Rules
from accel.errors import Conflict, Invalid, Unavailable
from accel.model.profiles import ImageQuery
from accel.openstack import glance_upload
from accel.sim import xclbins
from accel.sim.bitstreams import build, function_id
from tests.support import heap
from tests.support.images import GlanceStandIn, command, flip_last_byte, new_key, stored

GOOD = build("aes", body=b"logic")


@pytest.fixture
def file(tmp_path):
    return stored(tmp_path / "aes.gbs", GOOD)


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_inspect_goes_by_the_content_and_not_the_name(tmp_path):
    shown = command("inspect", stored(tmp_path / "a.xclbin", GOOD), "--format", "json")
    assert shown["afu_uuid"] == function_id("aes")
    assert (shown["payload_length"], shown["sha256"]) == (37, hashlib.sha256(GOOD).hexdigest())

    said = command("inspect", stored(tmp_path / "b.bin", xclbins.build("vadd", mode=4)))
    assert "vadd:vadd_1" in said
    assert "built for emulation" in said


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda path: None, "No such file"),
        (os.mkdir, "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.touch(), "does not start as"),
        (lambda path: path.write_bytes(GOOD[:60]), "ends before its payload"),
        (lambda path: path.write_bytes(GOOD.replace(b"488605312", b"488605313")), "magic-no"),
        (lambda path: path.write_bytes(xclbins.build("vadd")[:-1]), "truncated"),
    ],
)
def test_every_command_refuses_a_bad_file_and_stores_nothing(tmp_path, store, make, says):
    make(bad := tmp_path / "bad.gbs")

    assert says in command("inspect", bad, status=1)
    assert says in command("sign", bad, "--key", new_key(tmp_path / "key"), status=1)
    assert says in command("add", bad, "--directory", store, status=1)
    assert not contents(store)
    assert not signatures.path_for(bad).exists()


@pytest.mark.parametrize("name", ["../up", "a/b", ".hidden", "", "a b", "a\n", "x" * 300, "-a"])
def test_a_name_cannot_be_a_path(file, store, name):
    assert "cannot name" in command("add", file, f"--name={name}", "--directory", store, status=1)
    assert not contents(store)


def test_add_can_be_repeated_and_never_replaces_another_file(tmp_path, file, store):
    def add(path, *more, status=0):
        return command("add", path, "--directory", store, "--format", "json", *more, status=status)

    assert [add(file)["created"], add(file)["created"]] == [True, False]
    for other in (build("aes", body=b"other"), xclbins.build("vadd")):
        path = stored(tmp_path / "other", other)
        assert "a different file" in add(path, "--name", "aes.gbs", status=1)
    assert contents(store) == {"aes.gbs": GOOD}

    command("sign", file, "--key", new_key(tmp_path / "key"))
    add(file)
    add(path)
    modes = {path.name: path.stat().st_mode & 0o777 for path in store.iterdir()}
    assert modes == dict.fromkeys(["aes.gbs", "aes.gbs.sig", "other.xclbin"], 0o644)


def test_add_applies_the_services_configuration(tmp_path, file, store):
    trusted = new_key(tmp_path / "trusted", tmp_path / "trust")
    config = tmp_path / "accel.conf"
    config.write_text(
        f"[bitstreams]\ndirectory = {store}\ntrust_store = {tmp_path / 'trust'}\n"
        "require_signature = true\nmax_size_mb = 1\n"
    )
    add = ("add", file, "--config-file", config)

    assert "is unsigned" in command(*add, status=1)
    command("sign", file, "--key", new_key(tmp_path / "stranger"))
    assert "not from a trusted key" in command(*add, status=1)
    command("sign", file, "--key", trusted)
    flip_last_byte(file)
    assert "not the file that was signed" in command(*add, status=1)
    os.truncate(file, 1 << 31)
    assert "max_size_mb" in command(*add, status=1)
    assert not contents(store)

    file.write_bytes(GOOD)
    assert "signed" in command(*add)


def test_add_does_not_guess_where_a_service_keeps_its_files(tmp_path, file):
    env = {"XDG_STATE_HOME": str(tmp_path)}
    assert "--directory" in command("add", file, status=2, env=env | {"ACCEL_URL": "http://api"})
    assert "OS_AUTH_URL" in command("add", file, "--glance", status=2, env=env)
    command("add", file, env=env)
    assert contents(tmp_path / "accel/bitstreams") == {"aes.gbs": GOOD}


def fill_the_disk(_file):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def interrupt(_file):
    raise KeyboardInterrupt


def add_with_mishap(file, mishap, add):
    """It happens once the file has been checked."""

    def progress(pieces, doing, _size):
        if doing != "Reading":
            mishap(file)
        yield from pieces

    with local_file.open_file(file, progress) as found:
        add(local_file.check_file(found, None, Rules()))


@pytest.mark.parametrize(
    ("mishap", "error"),
    [(fill_the_disk, Unavailable), (interrupt, KeyboardInterrupt), (flip_last_byte, Invalid)],
)
def test_a_failed_add_leaves_nothing_in_either_store(tmp_path, store, mishap, error):
    file = stored(tmp_path / "aes.gbs", build("aes", body=bytes(1 << 17)))
    with pytest.raises(error):
        add_with_mishap(file, mishap, lambda new: directory_add.add(store, new))
    assert not contents(store)

    with closing(GlanceStandIn(tmp_path)) as glance, pytest.raises(error):
        add_with_mishap(
            file, mishap, lambda new: glance_upload.upload(glance.adapter(), new, public=True)
        )
    assert not glance.records


def test_sigterm_leaves_nothing(file, store, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _descriptor: signal.raise_signal(signal.SIGTERM))
    assert "Aborted" in command("add", file, "--directory", store, status=130)
    assert not contents(store)


def test_the_loser_of_a_race_for_a_name_changes_nothing(tmp_path, store):
    file = stored(tmp_path / "aes.gbs", GOOD, new_key(tmp_path / "key"))
    with pytest.raises(Conflict):
        add_with_mishap(
            file,
            lambda _: stored(store / "aes.gbs", b"won"),
            lambda new: directory_add.add(store, new),
        )
    assert contents(store) == {"aes.gbs": b"won"}


@pytest.mark.parametrize("kind", ["rsa", "ecdsa", "ed25519"])
def test_a_signature_from_another_tool_is_accepted(tmp_path, file, kind):
    digest = hashlib.sha256(GOOD)
    if kind == "rsa":
        key = rsa.generate_private_key(65537, 2048)
        made = key.sign(GOOD, padding.PKCS1v15(), hashes.SHA256())
    elif kind == "ecdsa":
        key = ec.generate_private_key(ec.SECP384R1())
        made = key.sign(GOOD, ec.ECDSA(hashes.SHA256()))
    else:
        key = ed25519.Ed25519PrivateKey.generate()
        made = key.sign(digest.digest())
    private = new_key(tmp_path / "key", tmp_path / "trust", key)
    source = Directory(tmp_path, Rules(None, tmp_path / "trust", require_signature=True))
    made = base64.b64encode(made).decode()

    signatures.path_for(file).write_text(f"\ufeff{digest.hexdigest()}:{made}\r\n")
    assert source.find(ImageQuery("bitstream_id", "aes"))[0].signature == made
    command("sign", file, "--key", private)
    assert source.find(ImageQuery("bitstream_id", "aes"))[0].signature


def test_sign_asks_for_a_passphrase_and_refuses_unfit_keys(tmp_path, file):
    locked = new_key(tmp_path / "locked", tmp_path / "trust", passphrase=b"secret")
    weak = new_key(tmp_path / "weak", key=rsa.generate_private_key(65537, 1024))

    assert "2048 bits" in command("sign", file, "--key", weak, status=1)
    public = tmp_path / "trust/locked.pem"
    assert "not a private key" in command("sign", file, "--key", public, status=1)
    assert "passphrase is wrong" in command("sign", file, "--key", locked, input="x\n", status=1)
    assert not signatures.path_for(file).exists()
    command("sign", file, "--key", locked, env={"ACCEL_KEY_PASSPHRASE": "secret"})


KEY = ed25519.Ed25519PrivateKey.from_private_bytes(bytes(32))
DIGEST = hashlib.sha256(GOOD).hexdigest()
TEXT = signatures.sign(KEY, [DIGEST])


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.integers(0, len(TEXT)),
    st.lists(st.sampled_from("0aZ+/=: \né"), max_size=3).map("".join),
    st.integers(0, 3),
)
def test_no_damage_makes_a_signature_absent_or_another_one_valid(at, damage, cut):
    try:
        found = signatures.select_signature(TEXT[:at] + damage + TEXT[at + cut :], "aes", DIGEST)
    except Invalid:
        return
    assert found
    if signatures.is_signed_by(KEY.public_key(), DIGEST, found):
        assert base64.b64decode(found) == KEY.sign(bytes.fromhex(DIGEST))


@pytest.mark.parametrize("store", ["directory", "glance"])
def test_no_step_holds_the_image_in_memory(tmp_path, store):
    peaks = heap.peaks(tmp_path, store, 8 << 20)
    assert max(peaks.values()) < 6e6, peaks
