"""The commands for tokens, quotas, usage, leases and the queue, for an operator and a member."""

import csv
import io
import re
from contextlib import ExitStack, closing
from datetime import datetime

import click
import pytest

from accel.cli import values
from accel.client import Attachment, Client, bindings
from tests.support.api import new_uuid, vgpu
from tests.support.commands import at_terminal, completed, invoke
from tests.support.guests import Served
from tests.support.processes import BIN
from tests.support.rig import Rig


class Site(Served):
    """A service with tokens, whose clock starts at 2030-01-01. Project `lab` serves itself."""

    def __init__(self, rig, stack):
        super().__init__(rig, stack)
        self.intercept, self.denied = self.answer, []
        self.admin = {"ACCEL_URL": self.url, "ACCEL_TOKEN": "operator"}
        self.client = stack.enter_context(Client(self.url, "operator"))
        self.client.create_profile("half", [vgpu("simgpu-large")])
        self.client.create_profile("all", [vgpu("simgpu-large", 2)])
        self.client.set_quota("lab", {"cards": 1, "self_service": True})
        self.member = {**self.admin, "ACCEL_TOKEN": self.client.create_token("lab", "member").token}

    def answer(self, request):
        request.GET.pop("wait", None)
        self.rig.settle()
        self.rig.run("queue")
        reply = request.get_response(self.api.target)
        if reply.status_int == 403:
            self.denied.append(request.path)
        return reply

    def advance(self, seconds, *tasks):
        with self.turn:
            for _ in range(0, seconds, 10):
                self.rig.advance(10, 10)
                self.rig.run(*tasks)
                self.rig.settle()


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(bindings, "QUEUE_POLL_INTERVAL", 0.01)
    (tmp_path / "token").write_text("operator")
    with ExitStack() as stack:
        rig = stack.enter_context(closing(Rig(tmp_path, config="[api]\nauth_strategy = token\n")))
        rig.start_agent()
        yield Site(rig, stack)


def bind(profile, *options):
    return ["bind", profile, "--instance", new_uuid(), *options]


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        *[("8h", 28800), ("8H", 28800), (" 8 hours ", 28800), ("90m", 5400), ("1.5h", 5400)],
        *[("1h 30min", 5400), ("1d12h", 129600), ("2w", 1209600), ("45", 45)],
    ],
)
def test_durations_as_people_type_them(typed, seconds):
    assert values.seconds(typed) == seconds


@pytest.mark.parametrize("typed", ["", "0", "0.1s", "-1h", "h", "1h30", "1M", "1y", "1e9s", "²"])
def test_a_bad_duration_is_refused_by_name(typed):
    with pytest.raises(click.BadParameter, match=re.escape(repr(typed))):
        values.seconds(typed)


@pytest.mark.parametrize(
    "typed", ["2026-11", "2026-11-01", "2026-11-01 00:00", "2026-11-01T01:00+01:00", "20261101"]
)
def test_times_as_people_type_them(typed):
    assert values.past_time(typed) == datetime.fromisoformat("2026-11-01T00:00Z")


def test_bad_input_is_refused_by_name_and_changes_nothing(site):
    for line, status, says in (
        (f"bind half --instance {new_uuid()} --for soon", 2, "'--for': 'soon' is not a duration"),
        (f"bind half --instance {new_uuid()} --for 9999d", 2, "'--for': '9999d' is more than"),
        ("quota set lab cards", 2, "'cards' is not KEY=VALUE"),
        ("quota set lab cards=", 2, "cards: '' is not an amount"),
        ("quota set lab cards=-1", 2, "cards=none removes the key"),
        ("quota set lab cards=1/0", 2, "'1/0' is not an amount"),
        ("quota set lab cards=2 Cards=3", 2, "cards is given twice"),
        ("quota set lab max_duration=long", 2, "max_duration: 'long' is not a duration"),
        ("quota set lab self_service=maybe", 2, "self_service: 'maybe' is neither"),
        ("quota set lab cards=2 crads=1", 1, "'crads'"),
        ("quota set lab PGPU=1.5", 1, "'PGPU'"),
        ("usage --from 2026-13", 2, "'--from': '2026-13' is not a time"),
        ("usage --to 2026", 2, "'--to': '2026' is not a time"),
        ("usage --from 2026-12 --to 2026-11", 1, "from: 2026-12-01"),
        ("usage --from 2026-11 --to 2026-11", 2, "--to is not included"),
        ("usage --by project,host", 2, "'--by': 'host' is not one of"),
        ("token create --project p --role member --expires 2001-01", 1, "expires_at"),
    ):
        assert says in invoke(line, status, env=site.admin), line
    assert site.client.quota("lab").limits == {"cards": 1, "self_service": True}
    assert (len(site.client.tokens()), site.client.bindings()) == (1, [])


def test_a_secret_is_shown_once_and_works_until_it_is_revoked(site):
    said = invoke("token create --project ops --role Reader --expires 1d12h", env=site.admin)
    secret = said.split()[-1]
    assert said.count(secret) == 1
    assert "until 2030-01-02 12:00:00 UTC" in said
    reader = {**site.admin, "ACCEL_TOKEN": secret}
    assert invoke("quota list --format json", env=reader) == []

    (listed,) = invoke("token list --project ops --format json", env=site.admin)
    assert listed["uuid"] in completed("token revoke ", site.admin)
    assert secret not in str(listed) + invoke("token list", env=site.admin)
    assert secret not in invoke(f"token revoke {secret}", 1, env=site.admin)
    assert not any(secret in request.url for request in site.requests)

    invoke(f"token revoke {listed['uuid']}", env=site.admin)
    assert "revoked" in invoke("quota list", 8, env=reader)
    made = site.client.create_token("ops", "reader", expires_at=datetime(2031, 1, 1))
    assert made.expires_at.startswith("2031-01-01T00:00:00")
    assert made.token not in repr(made)


def test_a_quota_is_set_key_by_key(site):
    site.client.bind(new_uuid(), "half", project_id="lab")
    invoke("quota set lab vgpu=3 cards:H100=3/2 max-duration=1d12h", env=site.admin)
    said = invoke("quota set lab VGPU=none cards=0.25 self_service=no", env=site.admin)
    assert [line.split()[1:] for line in said.splitlines()[1:]] == [
        ["cards", "0.25", "0.5", "over", "the", "limit"],
        ["cards:H100", "1.5", "0", "the", "fleet", "lacks", "this"],
        ["max_duration", "1d12h"],
        ["VGPU", "-", "1"],
    ]
    assert invoke("quota show lab", env=site.member) == said
    limits = invoke("quota show lab --format json", env=site.member)["limits"]
    assert limits == {"cards": 0.25, "cards:H100": 1.5, "max_duration": 129600}
    assert completed("bind half --project ", site.admin) == ["lab"]

    invoke("quota delete lab", 8, env=site.member)
    invoke("quota delete lab", env=site.admin)
    invoke("quota show lab", 7, env=site.admin)


def test_a_member_binds_extends_and_releases_with_only_the_routes_of_its_role(site):
    first = invoke(bind("half", "--for", "90m", "--format", "json"), env=site.member)
    assert (first["project_id"], first["expires_at"][11:16]) == ("lab", "01:30")
    extend = f"binding extend {first['uuid']} --for 1h"
    assert "ends at 2030-01-01 02:30:00 UTC" in invoke(extend, env=site.member)
    invoke(bind("half"), env=site.member)
    assert "cards: limit 1, held 1, asked 0.5" in invoke(bind("half"), 6, env=site.member)

    assert "limit 1, held 1" in invoke("explain half --project lab", env=site.admin)
    site.client.bind(new_uuid(), "half", project_id="other", queue=True, wait=0)
    listed = invoke("binding list", env=site.member)
    assert (listed.count("lab"), listed.count("other")) == (2, 0)
    assert "02:30:00" in listed
    assert len(invoke("binding list --project other --format json", env=site.admin)) == 1
    said = invoke(f"release --instance {first['instance_uuid']}", env=site.member)
    assert "Released 1 unit" in said
    assert site.denied == []


def test_a_newcomers_mistake_is_answered_with_the_next_step(site):
    held = site.client.bind(new_uuid(), "all", project_id="lab").instance_uuid
    for line, status, says in (
        ("drain one", 2, "Did you mean `accel host drain`?"),
        ("forget one", 2, "`accel host forget` or `accel device forget`"),
        ("host drain one", 8, "Your role may not do this"),
        (bind("half"), 6, "changes the limits with `accel quota set`"),
        (f"release {held}", 7, f"Run: accel release --instance {held}"),
    ):
        assert says in invoke(line, status, env=site.member), line
    assert "--instance" not in invoke(f"release {new_uuid()}", 7, env=site.member)

    site.client.set_quota("lab", {"self_service": None})
    assert "`accel quota set PROJECT self_service=true`" in invoke(bind("half"), 8, env=site.member)


def test_an_overdue_binding_says_why(site):
    made, _ = (site.client.bind(new_uuid(), "half", duration=each) for each in (30, 3600))
    site.client.set_attachment(made.vans[0].uuid, Attachment(hypervisor="cdi", guest="g"))
    site.advance(60, "leases")
    why = site.client.binding(made.uuid).overdue

    _, row, reason = invoke("binding list --overdue", env=site.admin).splitlines()
    assert row.startswith(f"{made.uuid}  Bound, overdue")
    assert reason == f"{made.uuid}: {why}"
    assert f"it is overdue: {why}" in invoke(f"binding show {made.uuid}", env=site.admin)


def test_usage_in_each_format_keeps_names_as_text(site):
    for project in ("lab", '=a,"b"\x9b[2J'):
        site.client.bind(new_uuid(), "half", project_id=project)
    site.advance(360)
    period = "--from 2030-01 --to 2030-02"

    table = invoke(f"usage {period}", env=site.admin)
    assert re.search(r'^=a,"b"\\x9b\[2J +0.05 +0.10$', table, re.MULTILINE)
    text = invoke(f"usage {period} --format csv", env=site.admin)
    projects = {row["project_id"] for row in csv.DictReader(io.StringIO(text))}
    assert projects == {"lab", '\'=a,"b"\\x9b[2J'}
    (own,) = invoke("usage --by model --by Instance --format json", env=site.member)["usage"]
    assert list(own) == ["model", "instance_uuid", "card_hours", "unit_hours"]
    assert (own["card_hours"], own["unit_hours"]) == (0.05, 0.1)


def test_all_pages_of_a_usage_report_are_of_one_period(site):
    for _ in range(2):
        site.client.bind(new_uuid(), "half")
    site.advance(360)

    def one_instance_a_page(request):
        request.GET["limit"] = "1"
        reply = site.answer(request)
        site.rig.seconds += 360
        return reply

    site.intercept = one_instance_a_page
    assert [each.unit_hours for each in site.client.usage(by=["instance"]).usage] == [0.1] * 2


def after_polls(site, count, action):
    """Do this once a command has read its queued binding so many times."""
    polls = []

    def answer(request):
        if request.method == "GET" and request.path.startswith("/v2/bindings/"):
            polls.append(request.path.split("/")[-1])
            if len(polls) == count:
                action(polls[-1])
        return site.answer(request)

    site.intercept = answer


def test_how_a_wait_in_the_queue_ends(site):
    full = site.client.bind(new_uuid(), "all")
    operator = site.api.with_headers({"X-Auth-Token": "operator"})
    assert "--queue waits" in invoke(bind("half"), 6, env=site.member)

    after_polls(site, 3, lambda uuid: operator.send("DELETE", f"/v2/bindings/{uuid}"))
    assert "cancelled or released" in invoke(bind("half", "--queue"), 7, env=site.member)

    after_polls(site, 3, lambda _: site.rig.advance(120, 10))
    said = invoke(bind("half", "--queue-timeout", "1m"), 1, env=site.member)
    assert re.search("is BindFailed: .*\n.*until `accel release", said)

    after_polls(site, 3, lambda _: operator.release(vars(full)))
    site.requests.clear()
    said = invoke(bind("half", "--queue", "--for", "1h"), env=site.member)
    assert re.search("(?s)Queued at position 1: .*is Bound on one.\nIts lease ends", said)
    assert sum("wait" in request.GET for request in site.requests) <= 2
    assert site.denied == []


def test_a_request_that_outlasts_the_wait_is_listed_and_can_be_cancelled(site):
    site.client.bind(new_uuid(), "all")
    first = invoke(bind("half", "--queue", "--wait", 0, "--format", "json"), env=site.member)
    assert (first["state"], first["hostname"], first["position"]) == ("Queued", "", 1)
    said = invoke(bind("half", "--queue", "--wait", 1), 3, env=site.member)
    assert "the request stays in the queue" in said

    queued = site.client.queue()
    listed = invoke("binding list --queued", env=site.admin)
    assert re.findall(r"(\S+) +Queued +(\d)", listed) == [(q.uuid, str(q.position)) for q in queued]
    assert f"{first['uuid']}: {queued[0].reason}" in listed
    attach = f"attach guest --profile half --instance {first['instance_uuid']} --hypervisor cdi"
    assert "still queued" in invoke(f"{attach} --connect {site.rig.directory}", 1, env=site.admin)

    said = invoke(f"release --instance {first['instance_uuid']}", env=site.member)
    assert f"{first['uuid']} is cancelled" in said
    invoke(f"release {queued[1].uuid}", env=site.member)
    assert site.client.queue() == []


def test_ctrl_c_cancels_a_queued_bind(site):
    site.client.bind(new_uuid(), "all")
    with at_terminal(BIN / "accel", *bind("half", "--queue"), env=site.member) as terminal:
        terminal.wait_for("at position 1 of the queue")
        terminal.type("\x03")
        terminal.wait_for("is cancelled, and holds nothing")
        assert terminal.child.wait(60) == 130
    assert site.client.queue() == []
    assert site.denied == []
