"""An agent that is given no drivers must not publish fake FPGAs, on which servers would start."""

import json
from contextlib import ExitStack

import pytest
from oslo_config import cfg

from accel.cmd import agent, all_in_one, status
from accel.errors import BadConfiguration
from accel.rpc.local import LocalTransport
from accel.sim import machine
from accel.sim.host import SimulatedHost
from tests.support.processes import run

PLACEMENT = "[placement]\nauth_type = none\nendpoint_override = http://placement.invalid\n"


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """The simulated cards stand for this machine's own."""

    def configured(text="", cards=machine.default):
        host = SimulatedHost(tmp_path / "machine.json", cards())
        monkeypatch.setattr(agent, "_real_host", lambda _stack: host)
        (tmp_path / "accel.conf").write_text(text)
        conf = cfg.ConfigOpts()
        all_in_one.configure(conf, tmp_path / "state", [tmp_path / "accel.conf"], port=0)
        return conf

    return configured


@pytest.mark.parametrize(
    ("cards", "advice"),
    [
        (machine.default, "These drivers see cards here: intel_fpga_driver, mdev_driver;"),
        (machine.Machine, "No driver sees a card here"),
    ],
)
def test_the_agent_stops_and_names_the_drivers_that_see_cards(configure, cards, advice):
    with ExitStack() as stack, pytest.raises(BadConfiguration) as raised:
        agent.build(configure(cards=cards), stack, LocalTransport())

    assert "[agent] enabled_drivers" in str(raised.value)
    assert advice in str(raised.value)


def test_serve_has_no_fake_devices_for_placement_either(configure):
    with (
        pytest.raises(BadConfiguration, match="it is not set"),
        all_in_one.serve(configure(PLACEMENT)),
    ):
        pass


@pytest.mark.parametrize(
    ("drivers", "code", "step"), [("fake_driver", 1, True), ("fake_driver, mdev_driver", 0, False)]
)
def test_the_upgrade_check_names_hosts_with_fake_fpgas(open_rig, drivers, code, step):
    with open_rig(f"enabled_drivers = {drivers}\n", hosts=("left", "right")) as rig:
        file = rig.directory / "status.conf"
        file.write_text(f"[database]\nconnection = {rig.ledger.database.engine.url}\n")
        done = run("accel-status", "--config-file", file, "upgrade", "check", "--json")

    (found,) = (c for c in json.loads(done.stdout)["checks"] if c["check"] == "Drivers")
    assert "fake FPGAs, which no guest can use: left, right." in (found["details"] or "")
    assert (found["result"], "check left, right" in found["details"]) == (code, step)


def test_the_upgrade_check_leaves_out_no_host_whose_agent_would_not_start():
    drivers = {f"host-{number:02}": ["fake_driver"] for number in range(30)}

    assert f"check {', '.join(drivers)}." in status.check_fake_devices(drivers).details
