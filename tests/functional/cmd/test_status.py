"""accel-status upgrade check, without a cloud."""

import json
from contextlib import closing

import pytest

from tests.support.processes import run
from tests.support.stand_in import StandIn

SUCCESS, WARNING, FAILURE = range(3)


@pytest.fixture
def check(tmp_path):
    def checked(config="", *options, database=tmp_path / "accel.db"):
        file = tmp_path / "status.conf"
        file.write_text(f"[database]\nconnection = sqlite:///{database}\n{config}")
        done = run("accel-status", "--config-file", file, "upgrade", "check", *options)
        assert "Traceback" not in done.stderr
        return done

    return checked


def results(done):
    return {c["check"]: (c["result"], c["details"]) for c in json.loads(done.stdout)["checks"]}


def test_a_database_without_tables_fails_and_names_the_remedy(check):
    done = check("[api]\nauth_strategy = noauth\n")

    assert done.returncode == FAILURE
    assert done.stdout.count("Result: Failure") == 1
    assert "has no accel tables" in done.stdout
    assert "accel-manage" in done.stdout


def test_an_unknown_driver_fails_alone(check, rig):
    config = "[api]\nauth_strategy = noauth\n[agent]\nenabled_drivers = fake_driver, no_driver\n"

    done = check(config, "--json", database=rig.directory / "accel.db")

    assert done.returncode == FAILURE
    found = results(done)
    result, details = found.pop("Drivers")
    assert result == FAILURE
    assert "no_driver" in details
    assert found.pop("Configuration")[0] == WARNING
    assert {result for result, _ in found.values()} == {SUCCESS}


def test_a_sound_deployment_passes(check, rig):
    done = check("[api]\nauth_strategy = noauth\n", "--json", database=rig.directory / "accel.db")

    assert done.returncode == SUCCESS
    assert " ".join(results(done)) == (
        "Configuration Database Broker Drivers Drives FPGA memory Policy Bindings Placement Nova"
    )
    assert results(done)["Database"] == (SUCCESS, "4 deployables take binds.")


def test_a_disabled_device_and_missing_credentials_are_warnings(check, rig):
    gpu = rig.api.deployable("06:00.0")
    rig.api.expect(204, "POST", f"/v2/devices/{gpu['device_uuid']}/disable")

    done = check("", "--json", database=rig.directory / "accel.db")

    assert done.returncode == WARNING
    warned = {name: text for name, (result, text) in results(done).items() if result}
    assert list(warned) == ["Database", "Placement", "Nova"]
    assert warned["Database"].startswith(f"{gpu['name']}: its device is disabled")


def test_a_bad_option_fails_with_its_name(check):
    done = check("[api]\nport = many\n")

    assert done.returncode == FAILURE
    assert done.stderr.startswith("accel-status: [api] port")


def test_a_misspelt_option_is_a_warning_and_one_of_cyborgs_is_not(check, rig):
    def verdict(more):
        config = f"[api]\nauth_strategy = noauth\n{more}"
        done = check(config, "--json", database=rig.directory / "accel.db")
        return done.returncode, results(done)["Configuration"][1]

    status, details = verdict("prot = 1")
    assert status == WARNING
    assert details.endswith("status.conf:5) is ignored: there is no such option; is port meant?")
    assert verdict("api_paste_config = x") == (
        SUCCESS,
        "accel has no use for these options of Cyborg's: [api] api_paste_config.",
    )


def test_a_misspelt_policy_rule_is_a_warning(check, tmp_path):
    rules = '"ours": "role:ops"\n"cyborg:arq:create": "rule:ours"\n"cyborg:arq:delte": "!"\n'
    (tmp_path / "policy.yaml").write_text(rules)

    result, details = results(check("", "--json"))["Policy"]

    assert (result, details.count("is ignored")) == (WARNING, 1)
    assert details.endswith("is cyborg:arq:delete meant?")


def test_any_other_command_is_refused(tmp_path):
    (tmp_path / "empty.conf").touch()

    done = run("accel-status", "--config-file", tmp_path / "empty.conf", "upgrade", "now")

    assert (done.returncode, done.stdout) == (FAILURE, "")
    assert "upgrade check" in done.stderr


def test_a_nova_that_would_ignore_mdev_handles_fails(check, rig):
    # It names no microversion, so it is older than any that attaches them.
    with closing(StandIn(lambda _request: (200, {"flavors": []}))) as nova:
        done = check(nova.section("nova"), "--json", database=rig.directory / "accel.db")

    result, details = results(done)["Nova"]
    assert result == FAILURE
    assert "Nova before 34 attaches handles only if all of a server's are PCI" in details
