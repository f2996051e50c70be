"""What a region keeps between owners, and regions that the operator programs."""

import shutil
from dataclasses import replace

import pytest

from accel.bitstreams.directory import Directory
from accel.errors import BadConfiguration
from accel.model.messages import Apply, Report
from accel.sim import bitstreams
from accel.sim.cards.intel_fpga import Fpga
from accel.sim.machine import Machine
from tests.functional.ledger.agent.test_combined_faults import damage_journal
from tests.support.api import function
from tests.support.hardware import OFS, PAC

ANY = {"resources:FPGA": "1", "trait:CUSTOM_FPGA_INTEL": "required"}
SECRET, BLANK, FIXED, GZIP = map(bitstreams.function_id, ("secret", "blank", "fixed", "gzip"))
MANAGER = {"X-Roles": "manager", "X-Project-Id": "another"}
PREPROGRAMMED = "[intel_fpga]\npreprogrammed = 05:00.0\n"


def by_id(function_id):
    return {"resources:FPGA": "1", "accel:function_id": function_id}


@pytest.fixture
def rig(open_rig, monkeypatch):
    """One region, and a bitstream that is described as Glance describes a private image."""
    find = Directory.find
    monkeypatch.setattr(
        Directory,
        "find",
        lambda *given: tuple(replace(i, public=i.id != "secret") for i in find(*given)),
    )
    with open_rig(hosts=()) as rig:
        rig.start_agent(machine=Machine(fpgas=[Fpga(address=PAC, total_vfs=1, function=FIXED)]))
        (rig.bitstreams / "secret.gbs").write_bytes(bitstreams.build("secret", 4))
        yield rig


def restart(rig, config=""):
    rig.stop_agent()
    rig.config.write_text(rig.config.read_text() + config)
    rig.start_agent()


def use_blank(rig):
    (rig.directory / "blank.gbs").write_bytes(bitstreams.build("blank"))
    restart(rig, f"[agent]\nblank_bitstreams = {rig.directory}/blank.gbs\n")


def assert_concealed(rig):
    manager = rig.api.with_headers(MANAGER)
    seen = str([manager.all(name) for name in ("deployables", "devices", "attributes", "hosts")])
    refused = rig.api.try_bind(ANY)
    assert refused.status == 409
    for word in ("secret", SECRET, SECRET.replace("-", "").upper()):
        assert word not in seen + refused.fault
    return refused.fault


def test_a_private_bitstream_is_neither_shown_nor_handed_on(rig, api, hardware):
    binding = rig.bind(function("secret"))
    assert_concealed(rig)
    assert api.deployable(PAC)["bitstream_id"] == "secret"

    rig.release(binding)
    assert "holds a private bitstream" in assert_concealed(rig)

    rig.release(rig.bind(function("secret")))
    assert hardware.loads() == 1
    rig.release(rig.bind(function("gzip")))
    assert rig.bind(ANY)["vans"][0]["details"] == {"function_id": GZIP}


@pytest.mark.parametrize("event", ["journal lost", "journal lost in use", "failed overwrite"])
def test_a_private_bitstream_is_not_forgotten(rig, hardware, event):
    binding = rig.bind(function("secret"))
    if event != "journal lost in use":
        rig.release(binding)
    if event == "failed overwrite":
        with hardware.fault("/dev/dfl-fme.*", "fail"):
            rig.bind(function("gzip"), expect="BindFailed")
    else:
        rig.stop_agent()
        shutil.rmtree(rig.directory / "agents/one/journal")
        rig.start_agent()
    if event == "journal lost in use":
        rig.release(binding)
    rig.advance(60, step=30)

    assert hardware.fpga().function == SECRET
    assert "holds a private bitstream" in assert_concealed(rig)


def test_the_agent_refuses_what_the_ledger_allowed_before_it_knew(rig, api, hardware):
    first = api.try_bind(function("secret")).json
    rig.lose = lambda message: type(message).__name__ == "Report"
    rig.settle()
    api.release(first)
    second = api.try_bind(ANY).json
    rig.lose = lambda message: False
    rig.settle()

    assert hardware.fpga().function == SECRET
    assert "holds a private bitstream" in api.binding(second)["fault"]


def test_the_blank_follows_a_release_and_comes_before_the_next_owner(rig, api, hardware):
    use_blank(rig)
    (rig.directory / "blank.gbs").unlink()
    rig.release(rig.bind(function("gzip")))
    assert hardware.fpga().function == BLANK

    api.release(rig.bind(function("secret")))
    assert rig.bind(ANY)["vans"][0]["details"] == {"function_id": BLANK}


def test_a_blank_that_is_configured_later_replaces_what_was_left(rig):
    rig.release(rig.bind(function("secret")))
    use_blank(rig)
    assert rig.bind(ANY)["vans"][0]["details"] == {"function_id": BLANK}


def test_a_shared_region_is_blanked_only_after_its_last_unit(rig, hardware):
    with hardware.machine() as machine:
        machine.fpgas.append(Fpga(address=OFS))
    use_blank(rig)
    first, second = (rig.bind(function("secret"), on=OFS) for _ in range(2))

    rig.release(first)
    assert hardware.fpga(OFS).function == SECRET
    rig.release(second)
    assert hardware.fpga(OFS).function == BLANK


def test_a_blanking_that_fails_quarantines_the_region_until_it_works(rig, api, hardware):
    use_blank(rig)
    binding = rig.bind(function("secret"))
    with hardware.fault("/dev/dfl-fme.*", "fail"):
        rig.release(binding)
        assert rig.van(binding)["state"] == "Quarantined"
        assert_concealed(rig)

    rig.advance(4)
    assert (rig.van(binding)["state"], hardware.fpga().function) == ("Released", BLANK)


def test_what_an_admin_programs_is_not_blanked(rig, api, hardware):
    use_blank(rig)
    patch = [{"op": "replace", "path": "/program", "value": [{"image_uuid": "simulated-gzip"}]}]
    with pytest.MonkeyPatch.context() as waiting:
        waiting.setattr("accel.api.context.time.sleep", lambda _: rig.settle())
        api.expect(200, "PATCH", f"/v2/deployables/{api.deployable(PAC)['uuid']}/program", patch)

    assert (api.all("vans"), hardware.fpga().function) == ([], GZIP)


@pytest.mark.parametrize(
    ("names", "says"),
    [(["absent"], "No such file"), (["junk"], "does not start"), (["secret"] * 2, "second blank")],
)
def test_a_bad_blank_stops_the_agent_with_the_reason(rig, names, says):
    (rig.bitstreams / "junk.gbs").write_text("junk")
    paths = ", ".join(f"{rig.bitstreams}/{name}.gbs" for name in names)
    with pytest.raises(BadConfiguration, match=f"blank_bitstreams.*{says}"):
        restart(rig, f"[agent]\nblank_bitstreams = {paths}\n")
    rig._stacks.pop("one").close()


def test_a_preprogrammed_region_serves_its_function_and_is_never_programmed(rig, api, hardware):
    assert api.try_bind(by_id(FIXED)).status == 404
    use_blank(rig)
    restart(rig, PREPROGRAMMED)

    for group in (by_id(FIXED.replace("-", "").upper()), ANY):
        binding = rig.bind(group)
        assert binding["vans"][0]["details"] == {"function_id": FIXED}
        rig.release(binding)
    for group in (function("gzip"), by_id(GZIP)):
        assert f"pre-programmed, and serves only function {FIXED}" in api.try_bind(group).fault
    assert api.try_bind(by_id(BLANK)).status == 404
    assert (hardware.loads(), hardware.fpga().port_resets) == (0, 2)


def test_a_preprogrammed_region_that_changes_serves_no_claim_on_the_old_function(
    rig, api, hardware
):
    restart(rig, PREPROGRAMMED)
    with hardware.machine() as machine:
        machine.fpgas[0].function = GZIP
    assert "function has changed" in rig.bind(by_id(FIXED), expect="BindFailed")["fault"]

    binding = rig.bind(by_id(GZIP))
    with hardware.machine() as machine:
        machine.reboot()
    restart(rig)
    assert (rig.van(binding)["state"], hardware.loads()) == ("Lost", 0)
    assert "shows no function" in api.deployable(PAC)["unavailable"]


def test_declaring_a_region_preprogrammed_does_not_publish_a_private_bitstream(rig, hardware):
    rig.release(rig.bind(function("secret")))
    restart(rig, PREPROGRAMMED)
    assert_concealed(rig)

    with hardware.machine() as machine:
        machine.fpgas[0].function = FIXED
    rig.advance(60, step=30)
    rig.bind(by_id(FIXED))


def test_a_card_on_the_out_of_tree_driver_is_listed_and_refused(rig, api, hardware):
    with hardware.machine() as machine:
        machine.fpgas[0].driver = "intel-fpga-pci"
    rig.advance(60, step=30)

    assert api.free(PAC) == {"region": 0}
    assert "out-of-tree intel-fpga driver" in api.try_bind(function("gzip")).fault


@pytest.mark.parametrize("mishap", ["lost journal", "failed second load"])
def test_declaring_a_card_preprogrammed_does_not_publish_a_tenants_bitstream(
    rig, hardware, monkeypatch, mishap
):
    rig.release(rig.bind(function("secret")))
    if mishap == "lost journal":
        rig.stop_agent()
        shutil.rmtree(rig.directory / "agents/one/journal")
        rig.start_agent()
    else:
        find = Directory.find
        monkeypatch.setattr(
            Directory, "find", lambda *a: tuple(replace(i, public=False) for i in find(*a))
        )
        with hardware.fault("/dev/dfl-fme.*", "fail"):
            rig.bind(function("gzip"), expect="BindFailed")
    rig.advance(60, step=30)

    restart(rig, PREPROGRAMMED)

    assert rig.api.try_bind(ANY).status == 409


def test_a_private_bitstream_whose_report_and_journal_are_lost_is_not_handed_on(rig, api, hardware):
    with rig.losing(Report):
        binding = api.try_bind(function("secret")).json
        rig.settle()
    assert hardware.fpga().function == SECRET
    with rig.losing(Apply):
        rig.release(binding)

    damage_journal(rig)
    rig.advance(20)

    assert "holds a private bitstream" in assert_concealed(rig)
