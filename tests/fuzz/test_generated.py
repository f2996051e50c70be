"""Generated requests, through the built-in server, with two hosts' agents at work between them."""

import gc
import os
import random
import traceback
from collections import Counter
from contextlib import ExitStack, closing
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
import requests
from schemathesis.specs.openapi import checks

from accel.api import context
from accel.api.http.server import Server
from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.machine import Machine
from tests.fuzz import ledger
from tests.fuzz.cases import Cases
from tests.fuzz.real_names import GONE, GROUPS, RealNames
from tests.support.api import ADMIN, ARQS
from tests.support.hardware import GPU
from tests.support.quotas import set_quota
from tests.support.reply_schemas import check_reply
from tests.support.rig import Rig
from tests.support.servers import scratch_database
from tests.support.tokens import FILE_TOKEN, new_token, token_api

DATABASES = ["sqlite", "mariadb", "postgresql"]
EACH = -(-int(os.environ.get("ACCEL_FUZZ_REQUESTS", "900")) // len(DATABASES))
SEED = os.environ.get("ACCEL_FUZZ_SEED", "1")
# The whole ledger is read after each write, so a new one is started now and then.
ROUND = 425
SEEDED = ("real-0", "real-0", "real-4")
CALLERS = {
    "admin": (ADMIN, 12),
    "token file": ({"X-Auth-Token": FILE_TOKEN}, 8),
    "nova": ({"X-Roles": "member", "X-Service-Roles": "service", "X-Project-Id": "a"}, 1),
    "service": ({"X-Roles": "service", "X-Project-Id": "b"}, 1),
    "nobody": ({}, 0.3),
}
CONFORMANCE = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


class Round:
    def __init__(self, stack, directory, database, chance, monkeypatch):
        url = None if database == "sqlite" else stack.enter_context(scratch_database(database))
        self.rig = rig = stack.enter_context(closing(Rig(directory, url)))
        _add_gone_host(rig)
        for host in ("one", "two"):
            rig.start_agent(host)
        for number, group in enumerate(GROUPS):
            body = [{"name": f"real-{number}", "groups": [group]}]
            rig.api.expect(201, "POST", "/v2/device_profiles", body)
        rig.release(rig.bind(device_profile_name=SEEDED[0]))
        for profile in SEEDED:
            rig.bind(device_profile_name=profile, duration=3600)
            rig.api.expect(201, "POST", ARQS, {"device_profile_name": profile})
        too_many = rig.api.profile(*[GROUPS[2]] * 16)
        assert rig.api.try_bind(device_profile_name=too_many, queue=True).json["state"] == "Queued"
        conf = rig.conf("controller")
        conf.set_override("port", 0, "api")
        with_tokens = token_api(rig)
        set_quota(with_tokens, {"cards": 2, "max_duration": 3600, "self_service": True}, "a")
        member = {"X-Auth-Token": new_token(with_tokens, "member", "a")["token"]}
        self.callers = [*CALLERS.values(), (member, 3)]

        def either_strategy(environ, start):
            api = with_tokens if "HTTP_X_AUTH_TOKEN" in environ else rig.api
            return api.target(environ, start)

        self.url = stack.enter_context(closing(Server(conf, either_strategy))).url
        self.session = stack.enter_context(requests.Session())
        self.chance, self.waited, self.faults = chance, False, []
        # A request that waits lets the rig's time pass, and so the agents work.
        clock = SimpleNamespace(monotonic=lambda: rig.seconds, sleep=self._sleep)
        monkeypatch.setattr(context, "time", clock)
        monkeypatch.setattr(
            "accel.api.long_poll.BindPoller.wait_for_any", lambda *_: self._sleep(0)
        )
        self.rows = ledger.rows(rig)

    def _sleep(self, _seconds):
        self.waited = True
        self.rig.advance(1)

    def variants(self, generated):
        """Drawing costs more than sending, so a case also goes with other records' names in it."""
        seen = set()
        for with_real_names in (self.chance.random() < 0.3, True, True):
            case = (
                RealNames(self.chance, self.rows).put_into(generated)
                if with_real_names
                else generated
            )
            if (text := repr((case.path_parameters, case.query, case.body))) not in seen:
                seen.add(text)
                yield case

    def send(self, case):
        before, self.waited = self.rows, False
        (caller,) = self.chance.choices(*zip(*self.callers, strict=True))
        try:
            with self.rig.statements() as statements:
                reply = case.call(self.url, self.session, headers=caller, timeout=120)
        except (requests.exceptions.InvalidHeader, UnicodeError):
            return None  # HTTP cannot carry it.
        if not all(statement.startswith("SELECT") for statement in statements):
            self.rows = ledger.rows(self.rig)
        try:
            self._check(case, reply, before)
        except (AssertionError, BaseExceptionGroup) as error:
            sent = reply.request
            self.faults.append(
                f"{sent.method} {sent.url:.1000} {sent.headers} {sent.body!r:.2000}\n"
                f"{reply.status_code} {reply.content!r:.1000}\n"
                f"{''.join(traceback.format_exception(error)):.3000}"
            )
        for host in self.rows["hosts"]:
            # Or few binds would find a host.
            if host["drained"] is not None and self.chance.random() < 0.3:
                self.rig.api.expect(204, "POST", f"/v2/hosts/{host['name']}/resume")
                self.rows = ledger.rows(self.rig)
        if self.rig.messages and self.chance.random() < 0.5:
            self.rig.run("queue", "holds")
            self.rig.advance(1)
            self.rows = ledger.rows(self.rig)
        return reply.status_code

    def _check(self, case, reply, before):
        status, sent = reply.status_code, reply.request
        assert status < 500
        if sent.method == case.operation.method.upper() and not _left_its_route(reply):
            case.validate_response(reply, checks=CONFORMANCE)
            check_reply(sent.method, case.operation.path, status, reply.content)
        ledger.check_whole(self.rows)
        ledger.check_made_whole(before, self.rows)
        if sent.method in ("GET", "HEAD"):
            assert self.waited or self.rows == before
        elif status == 404 and sent.method == "DELETE" and "arqs=" in sent.url:
            # Nova expects the known ones to go.
            named = ",".join(parse_qs(urlsplit(sent.url).query)["arqs"]).lower()
            kept = [arq for arq in before["arqs"] if arq["uuid"] not in named]
            assert [arq for arq in self.rows["arqs"] if arq["uuid"] not in named] == kept
        elif status >= 400 and b'"bind_failed"' not in reply.content:
            events = {each["event"] for each in self.rows["history"][len(before["history"]) :]}
            if events == {"quota.refused"}:
                before = before | {"history": self.rows["history"]}
            # A member's UUID is freed before the claim, whatever becomes of that.
            assert self.rows == before or events == {"binding.displaced"}

    def clean_up(self):
        """Whatever was made can be released, down to the hardware."""
        for binding in ledger.live_bindings(self.rows):
            if not binding["hostname"]:
                self.rig.api.release(binding)
        for arq in self.rows["arqs"]:
            self.rig.api.send("DELETE", f"{ARQS}?force=true&arqs={arq['uuid']}")
        self.rig.advance(4)
        left = ledger.rows(self.rig)
        assert (left["arqs"], ledger.live_bindings(left)) == ([], [])
        assert {van["state"] for van in left["vans"]} == {"Released"}
        assert [hardware.mdevs() for hardware in self.rig.hardware.values()] == [{}, {}, {}]
        return sum(event["event"] == "van.bound" for event in left["history"]) - len(SEEDED) - 1


def _add_gone_host(rig):
    rig.start_agent(GONE, Machine(gpus=[Gpu(address=GPU)]))
    with rig.hardware[GONE].machine() as machine:
        machine.gpus[0].present = False
    rig.advance(60, step=60)
    rig.stop_agent(GONE)
    rig.advance(300, step=300)


def _left_its_route(reply):
    """An empty or dotted name makes another path of it."""
    return reply.status_code == 405 or b"There is no route" in reply.content


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    with closing(Rig(tmp_path_factory.mktemp("document"))) as rig:
        made = Cases(rig.api.get("/openapi.json"), batch=15 if EACH > 1000 else 8)
    # Drawing makes so many objects that collecting them often would take much of the time.
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    yield made
    gc.set_threshold(*usual)


@pytest.mark.timeout(0)
@pytest.mark.parametrize("database", DATABASES)
def test_no_request_is_a_server_error_or_half_stored(
    database, cases, tmp_path_factory, monkeypatch, capsys
):
    chance, faults = random.Random(f"{SEED} {database}"), []
    statuses, served, drawn, bound = Counter(), set(), 0, 0
    # About one request in a hundred binds, so a short run may need more rounds to have one.
    while statuses.total() < (EACH if bound else 5 * EACH):
        end = statuses.total() + min(ROUND, EACH - statuses.total() % EACH)
        with ExitStack() as stack:
            this = Round(stack, tmp_path_factory.mktemp("rig"), database, chance, monkeypatch)
            while statuses.total() < end:
                drawn += 1
                for case in this.variants(cases.next(chance)):
                    if statuses.total() < end and (status := this.send(case)):
                        statuses[status] += 1
                        served |= {case.operation.label} if status < 300 else set()
            bound += this.clean_up()
        faults += this.faults
        with capsys.disabled():
            print("", *this.faults, sep="\n", end="")
            print(f"{database}, seed {SEED}: {statuses.total()} requests from {drawn} cases")
            print(f"  {dict(sorted(statuses.items()))}; {bound} units bound", flush=True)

    with capsys.disabled():
        print("  never served:", sorted({each.label for each in cases.operations} - served))
    assert not faults
    assert bound > 0, "no generated request reached the hardware"
