"""Tokens on a site without Keystone. `api/test_policy.py` has what each role may do."""

import logging
import time

import pytest

from accel.api.long_poll import BindPoller
from accel.errors import Unavailable
from accel.ledger.projects import tokens
from tests.support.api import ARQS, new_uuid, vgpu
from tests.support.quotas import set_quota
from tests.support.tokens import FILE_TOKEN, holder, new_token, token_api

TOKENS, BINDINGS = "/v2/tokens", "/v2/bindings"
DAY = 86400


@pytest.fixture
def rig(open_rig):
    with open_rig(hosts=()) as rig:
        yield rig


@pytest.fixture
def admin(rig):
    return token_api(rig)


def test_a_token_works_in_every_api_until_it_is_revoked(rig, admin):
    token, spare = new_token(admin, "reader"), new_token(admin, "member", "blue")
    callers = [holder(each, token) for each in (admin, token_api(rig))]
    assert [each.all("bindings") for each in callers] == [[], []]

    admin.expect(204, "DELETE", f"{TOKENS}/{token['uuid']}")

    assert all("revoked" in each.expect(401, "GET", BINDINGS).fault for each in callers)
    admin.expect(404, "DELETE", f"{TOKENS}/{token['uuid']}")
    assert admin.all("tokens") == [{key: spare[key] for key in spare.keys() - {"token"}}]
    assert admin.all("tokens", "project_id=red") == []
    events = [e for e in admin.all("history") if e["subject"] == token["uuid"]]
    assert [(e["event"], e["project_id"], e["detail"]) for e in events] == [
        ("token.created", "red", "role reader, by local"),
        ("token.revoked", "red", "role reader, by local"),
    ]


def test_only_the_whole_secret_is_accepted(rig, admin):
    text, other = (new_token(admin, "admin")["token"] for _ in range(2))
    prefix, _, secret = text.rpartition("_")
    stored = next(rows for table, rows in rig.dump().items() if table.name == "accel_tokens")
    wrong = [text[:-1], f"{text}0", text.upper(), prefix, secret, "", "é" * 103]
    wrong += [f"{prefix}_{other[-64:]}", f"{prefix}_{stored[0]['secret_hash']}"]

    for each in wrong:
        holder(admin, {"token": each}).expect(401, "GET", BINDINGS)


def test_identity_headers_add_nothing_to_a_token(admin):
    headers = {"X-Roles": "admin", "X-Project-Id": "local", "X-Service-Roles": "service"}
    member = holder(admin, new_token(admin, "member"))

    member.expect(403, "GET", TOKENS, headers=headers)
    member.expect(403, "DELETE", f"{ARQS}?instance={new_uuid()}", headers=headers)


def test_the_secret_is_shown_once_even_if_it_is_sent_in_the_wrong_place(open_rig, caplog):
    caplog.set_level(logging.DEBUG)
    # accel-manage, which other tests run in this process, makes this logger quieter.
    caplog.set_level(logging.DEBUG, "accel.ledger.transaction")
    with open_rig("[oslo_messaging_notifications]\ndriver = log\n", hosts=()) as rig:
        admin = token_api(rig)
        token = new_token(admin, "admin")
        caller, text = holder(admin, token), token["token"]
        replies = [
            caller.expect(200, "GET", TOKENS),
            caller.expect(200, "GET", "/v2/history"),
            caller.expect(400, "DELETE", f"{TOKENS}/{text}"),
            caller.expect(404, "GET", f"/v2/{text}"),
            caller.expect(400, "GET", f"{BINDINGS}?token={text}"),
        ]
        stored = str(rig.dump())

    assert "token.created" in caplog.text
    for seen in (caplog.text, stored, *(reply.body.decode() for reply in replies)):
        assert text[-64:][:12] not in seen


@pytest.mark.parametrize("fields", [{"duration": 3600}, {"expires_at": "2030-01-01T03:00+02:00"}])
def test_a_token_expires(rig, admin, fields):
    token = new_token(admin, "reader", **fields)
    left = 3600 - rig.seconds
    assert token["expires_at"].startswith("2030-01-01T01:00:0")

    rig.seconds += left - 1
    holder(admin, token).expect(200, "GET", BINDINGS)
    rig.seconds += 10
    assert "expired at 2030-01-01 01:00" in holder(admin, token).expect(401, "GET", BINDINGS).fault


def test_a_wrong_clock_neither_lengthens_a_token_nor_destroys_one(rig, admin):
    before, true_clock = new_token(admin, "reader", duration=DAY), rig.ledger.clock
    rig.ledger.clock = lambda: true_clock().replace(year=2031)
    during = new_token(admin, "reader", duration=DAY)
    holder(admin, before).expect(401, "GET", BINDINGS)

    rig.ledger.clock = true_clock

    holder(admin, before).expect(200, "GET", BINDINGS)
    assert "set back" in holder(admin, during).expect(401, "GET", BINDINGS).fault


def test_a_token_is_deleted_a_week_after_its_expiry(rig, admin):
    _, recent = (new_token(admin, "reader", duration=days * DAY) for days in (1, 3))
    rig.advance(9 * DAY, step=9 * DAY)

    lasting = new_token(admin, "reader")

    assert [each["uuid"] for each in admin.all("tokens")] == [recent["uuid"], lasting["uuid"]]


def test_a_token_cannot_create_one_that_outlives_it(admin):
    brief = holder(admin, new_token(admin, "admin", duration=3600))

    for fields in ({}, {"duration": 3601}):
        body = {"project_id": "red", "role": "reader", **fields}
        assert "outlives" in brief.expect(403, "POST", TOKENS, body).fault
    new_token(brief, "service", "blue", duration=3600)


def test_whom_policy_lets_manage_tokens_gains_no_project_and_no_role(open_rig, tmp_path):
    file = tmp_path / "rules.yaml"
    verbs = ("create", "get_all", "delete")
    file.write_text("".join(f'"accel:token:{verb}": "role:manager"\n' for verb in verbs))
    with open_rig(f"[oslo_policy]\npolicy_file = {file}\n", hosts=()) as rig:
        admin = token_api(rig)
        manager = holder(admin, new_token(admin, "manager"))
        foreign = new_token(admin, "reader", "blue")

        for project, role in [("blue", "reader"), ("red", "admin"), ("red", "service")]:
            manager.expect(403, "POST", TOKENS, {"project_id": project, "role": role})
        new_token(manager, "member")
        assert [each["role"] for each in manager.all("tokens")] == ["manager", "member"]
        manager.expect(404, "DELETE", f"{TOKENS}/{foreign['uuid']}")


def test_bad_fields_are_refused_by_name(admin):
    for name, fields in [
        ("role", {"role": "owner"}),
        ("duration", {"duration": 0}),
        ("duration", {"duration": 10**12}),
        ("expires_at", {"expires_at": "soon"}),
        ("expires_at", {"expires_at": "2029-12-31T00:00:00Z"}),
        ("expires_at", {"expires_at": "9999-12-31T23:59:59-10:00"}),
        ("expires_at", {"expires_at": "2030-02-01", "duration": 5}),
    ]:
        body = {"project_id": "red", "role": "reader", **fields}
        assert admin.expect(400, "POST", TOKENS, body).fault.startswith(f"{name}: ")
    assert admin.all("tokens") == []


def test_no_route_takes_a_project_name_that_a_url_or_a_database_would_change(admin):
    instance = {"instance_uuid": new_uuid(), "device_profile_name": "any"}
    bodies = {
        TOKENS: {"role": "reader"},
        BINDINGS: instance,
        "/v2/transfers": {"bindings": [new_uuid()]},
        "/v2/adoptions": {"van_uuids": [new_uuid()], **instance},
    }
    for name in ("", "a\nb", "red ", " red", ".", "..", "a%2Fb"):
        for path, body in bodies.items():
            refusal = admin.expect(400, "POST", path, {**body, "project_id": name})
            assert refusal.fault.startswith("project_id: ")
    admin.expect(400, "PUT", "/v2/quotas/red%20", {"limits": {}})
    admin.expect(400, "GET", "/v2/usage?project_id=red%20")


def test_a_token_finds_the_quota_of_exactly_its_project(admin):
    paths = {"lab": "lab", "Lab": "Lab", "l\u00e1b 1": "l%C3%A1b%201", "prod/lab": "prod%252Flab"}
    for cards, path in enumerate(paths.values()):
        set_quota(admin, {"cards": cards}, path)

    for cards, name in enumerate(paths):
        (quota,) = holder(admin, new_token(admin, "reader", name)).all("quotas")
        assert (quota["project_id"], quota["limits"]) == (name, {"cards": cards})


def test_another_strategy_creates_no_token_but_can_revoke_those_left(api, admin):
    left = new_token(admin, "reader")

    refusal = api.expect(409, "POST", TOKENS, {"project_id": "red", "role": "reader"})

    assert "auth_strategy = token" in refusal.fault
    api.expect(204, "DELETE", f"{TOKENS}/{left['uuid']}")


def test_the_token_file_needs_no_database(rig, admin, monkeypatch):
    reader = holder(admin, new_token(admin, "reader"))

    def fail():
        raise Unavailable("The database is away.")

    monkeypatch.setattr(rig.ledger.database, "reading", fail)

    admin.expect(200, "GET", "/v2/bitstreams")
    reader.expect(503, "GET", "/v2/bitstreams")
    holder(admin, {"token": "wrong"}).expect(401, "GET", "/v2/bitstreams")


def test_a_service_token_needs_the_service_role(admin):
    member, service = (new_token(admin, role) for role in ("member", "service"))
    path = f"{ARQS}?instance={new_uuid()}"

    for given, status in [
        (service["token"], 204),
        (FILE_TOKEN, 204),
        (member["token"], 403),
        ("", 403),
        ("wrong", 401),
    ]:
        holder(admin, member).expect(status, "DELETE", path, headers={"X-Service-Token": given})
    scraper = admin.with_headers({"Authorization": f"Bearer {service['token']}"})
    scraper.expect(200, "GET", "/metrics")


@pytest.mark.parametrize(("method", "status"), [("GET", 401), ("POST", 202)])
def test_a_waiting_request_learns_nothing_after_its_token_is_revoked(
    rig, admin, monkeypatch, method, status
):
    rig.start_agent()
    token = new_token(admin, "service")
    caller, profile = holder(admin, token), admin.profile(vgpu("simgpu-small"))

    def revoke_and_finish(_poller, _arqs, until, _should_abort):
        assert until - time.monotonic() <= 1
        rig.ledger.write(tokens.revoke, token["uuid"], "local")
        rig.settle()

    monkeypatch.setattr(BindPoller, "wait_for_any", revoke_and_finish)
    reply = caller.try_bind(device_profile_name=profile, wait=60 if method == "POST" else 0)
    if method == "GET":
        reply = caller.send("GET", f"{BINDINGS}/{reply.json['uuid']}?wait=60")

    assert (reply.status, b'"Bound"' in reply.body) == (status, False)
    assert admin.all("bindings")[0]["state"] == "Bound"
