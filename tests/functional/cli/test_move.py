"""`accel move`, the plan that `accel host drain` prints, and names in the place of UUIDs."""

import re
import shlex
from uuid import UUID

import pytest

from accel.cli.exit_status import ExitStatus
from accel.ledger.reporting.open_moves import OLD_AFTER
from tests.support import remedies
from tests.support.api import function, new_uuid, vgpu
from tests.support.commands import invoke
from tests.support.guests import open_site
from tests.support.hardware import GPU, OFS


@pytest.fixture(scope="module")
def shared_site(open_rig):
    with open_site(open_rig) as site:
        site.client.create_profile("small", [vgpu("simgpu-small")])
        yield site


@pytest.fixture
def site(shared_site):
    """The hosts one and two, open and empty."""
    yield shared_site
    for instance in {each.instance_uuid for each in shared_site.client.bindings()}:
        invoke(f"release --instance {instance} --force", env={"ACCEL_URL": shared_site.url})
    for host in ("one", "two"):
        shared_site.client.resume_host(host)


@pytest.fixture
def accel(site):
    return lambda line, status=0: invoke(shlex.split(line), status, env={"ACCEL_URL": site.url})


@pytest.fixture
def instance(accel):
    return accel(f"bind small --instance {new_uuid()} --host one --format json")["instance_uuid"]


def printed(output, containing):
    """Return the words after `accel` in the one printed command that has this text."""
    (line,) = (each for each in re.findall("accel ([^`#\n]*)", output) if containing in each)
    return line


def hosts_of(site, instance):
    return [each.hostname for each in site.client.bindings(instance)]


def test_the_printed_commands_move_a_guest_off_a_drained_host(site, accel):
    instance = site.define("web").uuid
    site.accel("attach web --profile two")

    steps = accel(printed(accel("host drain one --reason fans"), "move"))

    assert "moving from one to two" in steps
    listed = accel("binding list --moving --instance web")
    assert re.findall("Bound, moving .*? (?:one|two)", listed) == [
        "Bound, moving to two",
        "Bound, moving from one",
    ]
    assert "moving to two" in accel("fleet one")
    confirm = printed(accel("host drain one"), "--confirm")
    assert "accel detach" in accel("move web --confirm", 1)

    site.define("web", instance, host="two")
    for verb, host in (("detach web", "one"), ("attach web", "two")):
        site.accel(f"{printed(steps, verb)} --connect {site.machines[host].connection}")
    assert "has moved to two" in accel(confirm)
    assert (len(site.plugged("web")), len(site.plugged("web", "two"))) == (0, 2)
    assert "holds no units" in accel("host drain one")
    assert "no move under way" in accel(confirm)
    assert re.findall(r"move\.\w+", accel("history --instance web")) == [
        "move.started",
        "move.confirmed",
    ]


def test_an_old_move_is_a_problem_whose_commands_end_it(site, accel, instance, monkeypatch):
    def stale():
        (host,) = accel("fleet two --format json")
        return [each for each in host["problems"] if each["kind"] == "stale_move"]

    for flag, left in (("--revert", "one"), ("--confirm", "two")):
        accel(f"move {instance}")
        assert stale() == []
        with monkeypatch.context() as patch:
            patch.setattr("accel.ledger.reporting.open_moves.OLD_AFTER", -OLD_AFTER)
            remedies.run(site, *stale(), flag)
            assert (stale(), hosts_of(site, instance)) == ([], [left])


def test_a_failed_move_says_how_to_revert_it(site, accel, instance):
    with site.rig.hardware["two"].fault("*/create", "fail"):
        said = accel(f"move {instance}", 1)
    assert "is reverted" in accel(printed(said, "--revert"))
    assert hosts_of(site, instance) == ["one"]


def test_a_move_that_cannot_be_made_says_why_and_changes_nothing(site, accel, instance):
    accel("host drain two")
    for words, status, text in (
        (instance, ExitStatus.REFUSED, f"fits nowhere:\n  two_{GPU}: host two is drained"),
        (f"{instance} --to twoo", ExitStatus.NOT_FOUND, "Did you mean two?"),
        (f"{instance} --to one", 0, "is on one already"),
        (f"{instance} --to two --confirm", ExitStatus.USAGE, "only one of"),
        (f"{new_uuid()} --confirm", ExitStatus.NOT_FOUND, "holds no units"),
        ("nobody", 1, "nor the name of a guest"),
    ):
        assert text in accel(f"move {words}", status)
    assert f"{instance} cannot move: two_{GPU}: host two is drained" in accel("host drain one")
    assert hosts_of(site, instance) == ["one"]


def test_a_refusal_on_a_drained_host_tells_how_to_test_it(accel):
    accel("host drain one")
    bind = f"bind small --instance {new_uuid()} --host one"
    assert "--allow-drained" in accel(bind, ExitStatus.REFUSED)
    assert "is Bound on one" in accel(f"{bind} --allow-drained")


def test_a_card_is_named_as_tables_print_it(accel):
    for words in (f"two_{GPU}", f"{GPU.removeprefix('0000:')} --host two"):
        made = accel(f"bind small --instance {new_uuid()} --deployable {words} --format json")
        assert made["vans"][0]["deployable_name"] == f"two_{GPU}"
    bind = f"bind small --instance {new_uuid()} --deployable {GPU}"
    assert "needs --host" in accel(bind, ExitStatus.NOT_FOUND)

    accel(f"device disable two two_{GPU} --reason 'new fan'")
    assert "disabled (new fan)" in accel(f"device show two {GPU}")
    accel(f"device enable two two_{GPU}")
    assert "disabled" not in accel("device list")


def test_a_bitstream_is_named_as_tables_print_it(site, accel, monkeypatch):
    (van,) = site.rig.bind(function("inference"), on=f"one_{OFS}")["vans"]
    # In Glance, unlike a directory, a name is not the id.
    listed = [{**each, "name": f"{each['id']}-v2"} for each in site.api.all("bitstreams")]
    reply = (200, {"bitstreams": listed})
    monkeypatch.setattr(site, "intercept", lambda r: r.path == "/v2/bitstreams" and reply)
    accel(f"van program {van['uuid']} --bitstream simulated-gzip-v2")
    assert site.client.van(van["uuid"]).bitstream["id"] == "simulated-gzip"


def test_a_name_that_two_guests_have_moves_neither(site, accel):
    guests = [site.define("twin", host=host) for host in ("one", "two")]
    for host in ("one", "two"):
        site.accel("attach twin --profile one", host=host)
    said = accel("move twin", 1)
    assert all(guest.uuid in said for guest in guests)
    assert len(site.client.bindings()) == 2


def test_the_client_moves_an_instance_given_as_a_uuid_object(site, instance):
    client, uuid = site.client, UUID(instance)
    for end, left in ((client.revert_move, "one"), (client.confirm_move, "two")):
        assert [(each.hostname, each.state) for each in client.move(uuid)] == [("two", "Bound")]
        end(uuid)
        assert hosts_of(site, uuid) == [left]
