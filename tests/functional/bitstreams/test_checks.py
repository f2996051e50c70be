"""What reaches a card, judged by the card; and what /v2/bitstreams says."""

import os
from contextlib import closing
from dataclasses import replace

import pytest

from accel.bitstreams import local_file, signatures
from accel.bitstreams.cache import Cache
from accel.bitstreams.directory import Directory
from accel.bitstreams.rules import Rules
from accel.errors import Invalid, Unavailable
from accel.model.profiles import ImageQuery
from accel.openstack import glance_upload
from accel.sim import xclbins
from accel.sim.bitstreams import build, function_id
from tests.support.api import function
from tests.support.hardware import PAC
from tests.support.images import GlanceStandIn, command, flip_last_byte, new_key, stored

AES = build("aes", body=b"logic")


@pytest.fixture
def trust(tmp_path):
    return tmp_path / "trust"


@pytest.fixture
def key(tmp_path, trust):
    return new_key(tmp_path / "operator", trust)


@pytest.fixture
def rig(open_rig, trust, key):
    with open_rig(f"[bitstreams]\ntrust_store = {trust}\nmax_size_mb = 1\n") as rig:
        yield rig


def refusal(rig, group=None):
    reply = rig.api.try_bind(group or function("aes"))
    rig.settle()
    assert (reply.status, rig.api.all("vans")) == (400, []), reply.body
    assert not any(rig.hardware["one"].fpga(each).loads for each in (PAC, "0000:07:00.0"))
    return reply.fault


def reboot(rig, config=""):
    """The API keeps its configuration."""
    rig.stop_agent()
    rig.config.write_text(rig.config.read_text() + config)
    with rig.hardware["one"].machine() as machine:
        machine.reboot()
    rig.start_agent()


def test_a_wrong_signature_is_refused_at_once_though_none_is_required(rig, tmp_path, key):
    file = stored(rig.bitstreams / "aes.gbs", AES, key)
    signature = signatures.path_for(file)

    flip_last_byte(file)
    assert "not the file that was signed" in refusal(rig)
    assert "not the file" in refusal(rig, {"resources:FPGA": "1", "accel:bitstream_id": "aes"})
    command("sign", file, "--key", new_key(tmp_path / "stranger"))
    assert "not from a trusted key" in refusal(rig)
    signature.write_bytes(b"")
    assert "not in the form" in refusal(rig)
    signature.unlink()
    signature.symlink_to("gone")
    assert "cannot be read" in refusal(rig)

    signature.unlink()
    command("sign", file, "--key", key)
    rig.bind(function("aes"), on=PAC)
    assert rig.hardware["one"].fpga().function == function_id("aes")


def test_a_signature_can_be_required(open_rig, trust, key):
    with open_rig(f"[bitstreams]\ntrust_store = {trust}\nrequire_signature = true\n") as rig:
        stored(rig.bitstreams / "aes.gbs", AES)
        assert "is unsigned" in refusal(rig)
        stored(rig.bitstreams / "signed.gbs", build("aes", body=b"other"), key)
        assert rig.van(rig.bind(function("aes")))["bitstream"]["id"] == "signed"


def test_an_oversized_image_is_refused_unread(rig):
    os.truncate(stored(rig.bitstreams / "aes.gbs", AES), 1 << 31)
    assert "has 2147483648 bytes, and [bitstreams] max_size_mb allows 1048576" in refusal(rig)


def test_a_byte_flipped_after_the_request_never_reaches_the_card(rig, api, hardware, key):
    """Known fault: a byte of a signed bitstream changes. It never reaches the card."""
    file = stored(rig.bitstreams / "aes.gbs", AES, key)
    started = api.try_bind(function("aes"), deployable_uuid=api.deployable(PAC)["uuid"])
    flip_last_byte(file)
    rig.settle()

    assert (api.binding(started.json)["state"], hardware.loads()) == ("BindFailed", 0)


def test_the_agent_goes_by_its_own_rules(rig, tmp_path, hardware, key):
    stored(rig.bitstreams / "aes.gbs", AES, key)
    new_key(tmp_path / "other", tmp_path / "own")
    reboot(rig, f"trust_store = {tmp_path / 'own'}\nrequire_signature = true\n")

    for name, says in {"aes": "not from a trusted key", "gzip": "is unsigned"}.items():
        assert says in rig.bind(function(name), on=PAC, expect="BindFailed")["fault"]
    assert hardware.loads() == 0


def test_a_cached_copy_is_not_loaded_once_its_key_is_withdrawn(rig, hardware, trust, key):
    stored(rig.bitstreams / "aes.gbs", AES, key)
    binding = rig.bind(function("aes"), on=PAC)

    (trust / "operator.pem").rename(trust / "operator.withdrawn")
    reboot(rig)
    assert "not from a trusted key" in rig.van(binding)["fault"]
    assert hardware.loads() == 1

    (trust / "operator.withdrawn").rename(trust / "operator.pem")
    rig.advance(4)
    assert (rig.van(binding)["state"], hardware.loads()) == ("Ready", 2)


def test_a_damaged_copy_is_fetched_again_and_never_loaded(rig, hardware, key):
    file = stored(rig.bitstreams / "aes.gbs", AES, key)
    binding = rig.bind(function("aes"), on=PAC)
    (copy,) = (rig.directory / "agents/one/cache").iterdir()

    flip_last_byte(copy)
    file.unlink()
    reboot(rig)
    assert hardware.loads() == 1

    file.write_bytes(AES)
    rig.advance(4)
    assert (rig.van(binding)["state"], hardware.loads(), copy.read_bytes()) == ("Ready", 2, AES)


@pytest.mark.parametrize("lie", [{"payload_offset": 21}, {"interface": "x"}, {"contexts": 4}])
def test_the_agent_reads_the_header_itself(tmp_path, lie):
    source = Directory(stored(tmp_path / "aes.gbs", AES).parent)
    (image,) = source.find(ImageQuery("bitstream_id", "aes"))
    cache = Cache(tmp_path / "cache", source, 1 << 20)
    cache.fetch(image)

    with pytest.raises(Invalid, match=f"differs from the request in {next(iter(lie))}"):
        cache.get(replace(image, **lie))


def test_a_bad_file_in_the_trust_store_is_named_and_harms_no_other_key(tmp_path, trust, key):
    (trust / "junk.pem").write_text("junk")
    stored(tmp_path / "ours.gbs", AES, key)
    stored(tmp_path / "theirs.gbs", AES, new_key(tmp_path / "stranger"))

    ours, theirs = Directory(tmp_path, Rules(trust_store=trust)).listing(None)
    assert ours.image.signature
    assert "junk.pem holds no public key" in theirs.fault
    assert "trust_store is not set" in next(Directory(tmp_path).listing(None)).fault


def test_the_list_is_paged_and_says_why_a_file_is_unusable(rig, api, key):
    stored(rig.bitstreams / "aes.gbs", AES, key)
    stored(rig.bitstreams / "aes.xclbin", xclbins.build("vadd"))
    stored(rig.bitstreams / "cut ü&.gbs", AES[:50])
    whole = api.all("bitstreams")

    page = api.get("/v2/bitstreams?limit=1")
    paged = page["bitstreams"]
    while "next" in page:
        page = api.get(page["next"])
        paged += page["bitstreams"]

    assert paged == whole
    assert [(each["function_name"], each["format"], each["signed"]) for each in whole[:3]] == [
        ("aes", "gbs", True),
        ("vadd", "xclbin", False),
        (None, None, False),
    ]
    assert [each["id"] for each in whole if each["fault"]] == ["cut ü&"]
    assert "ends before its payload" in whole[2]["fault"]
    for marker in ("glance:x", "7", "directory:%00"):
        assert "marker" in api.expect(400, "GET", f"/v2/bitstreams?marker={marker}").fault


def test_a_header_is_read_from_glance_whatever_its_store_does_with_ranges(open_rig, tmp_path):
    file = stored(tmp_path / "vadd.xclbin", xclbins.build("vadd", body=bytes(1 << 20)))
    with closing(GlanceStandIn(tmp_path)) as glance, open_rig(glance.config, hosts=()) as rig:
        with local_file.open_file(file, lambda pieces, *_: pieces) as found:
            new = local_file.check_file(found, None, Rules())
            glance.full = True
            with pytest.raises(Unavailable, match="media is full"):
                glance_upload.upload(glance.adapter(), new, public=True)
            glance.full = False
            image, _ = glance_upload.upload(glance.adapter(), new, public=True)

        for glance.ranges, requests in {"honoured": 2, "ignored": 1, "refused": 2}.items():
            glance.downloads.clear()
            (listed,) = rig.api.all("bitstreams")
            assert (listed["function_name"], listed["interface"]) == ("vadd", new.image.interface)
            assert len(glance.downloads) == requests

        glance.ranges = "ignored"
        os.truncate(tmp_path / image, 1000)
        assert "broke off" in rig.api.all("bitstreams")[0]["fault"]
