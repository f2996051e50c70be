"""One request, and what its controller may use."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from urllib.parse import urlencode

import webob

from accel.api import auth, microversions, policy
from accel.api.long_poll import BindPoller
from accel.api.waiters import WaitSlots
from accel.backoff import Backoff
from accel.errors import (
    BindFailed,
    Forbidden,
    Invalid,
    NotFound,
    Overloaded,
    Refused,
    TooManyWaiting,
    Unavailable,
)
from accel.ledger.scheduling import host_filter
from accel.ledger.transaction import Ledger
from accel.model import process_names
from accel.model.hardware import Image
from accel.model.profiles import Group, ImageQuery, Images, Request
from accel.model.records import ArqRecord, Caller, Page
from accel.model.reporting.counters import BindStage, RefusalReason
from accel.model.states import ArqState
from accel.openstack.cloud import Cloud

T = TypeVar("T")
Json = dict[str, Any]

POLL = Backoff(first=0.005, longest=0.25, factor=1.5)
SHOULD_ABORT = "accel.hurry"
"""The built-in server's test of whether it is stopping, or the client has hung up."""


@dataclass(frozen=True)
class Backend:
    """What all the requests of one process share."""

    ledger: Ledger
    cloud: Cloud
    strategy: auth.AuthStrategy
    rules: policy.Authorizer
    public_endpoint: str | None
    bind_timeout: float
    spread: bool
    waiters: WaitSlots
    watch: BindPoller


class RequestContext:
    def __init__(self, backend: Backend, request: webob.Request) -> None:
        self.backend = backend
        self.request = request
        self.version = microversions.requested_version(request)
        self.request_id: str | None = request.environ.get("openstack.request_id")
        self.base_url: str = (backend.public_endpoint or request.application_url).rstrip("/")
        self.path_values: dict[str, str] = {}
        self.query = request.GET.copy()
        self.body = b""
        self.status = 200
        self.created_uuid: str | None = None
        """The UUID of what a write makes, if the path does not give it."""
        self.reply_reaches_tenant = False
        """The caller passes the reply on to a tenant, whatever its own rights."""
        self._stored = False
        # Not a cached_property, which in Python 3.11 has one lock for all requests.
        self._identity: auth.Identity | None = None

    @property
    def identity(self) -> auth.Identity:
        if self._identity is None:
            self._identity = self.backend.strategy.identify(self.request)
            self._identity.context(request_id=self.request_id)  # For this thread's log lines.
        return self._identity

    def allows(self, rule: str) -> bool:
        return self.backend.rules.allow(self.identity, rule)

    def redact_processes(self, text: str) -> str:
        """Every reply passes here: a driver's words may name another tenant's process."""
        sees_all = self._identity is not None and self.allows(policy.ALL_PROJECTS)
        return text if sees_all and not self.reply_reaches_tenant else process_names.redact(text)

    def authorize(self, rule: str) -> None:
        if not self.allows(rule):
            scope = "" if self.identity.project_id else "; it needs a token scoped to a project"
            raise Forbidden(f"Policy does not allow {rule}{scope}.")

    def require_service_token(self, what: str) -> None:
        if not self.identity.has_service_token:
            raise Forbidden(
                f"{what} requires a service token (X-Service-Token): "
                "only the compute service knows whether a guest is using the device."
            )

    @property
    def ledger(self) -> Ledger:
        return self._ledger(sees_all=self.allows(policy.ALL_PROJECTS))

    @property
    def instance_ledger(self) -> Ledger:
        """For requests that name an instance.

        Nova has checked the user's right to it, and the user may be of another project.
        """
        return self._ledger(sees_all=True) if self.identity.has_service_token else self.ledger

    def find_group_images(self, groups: Iterable[Group], instances: Collection[str] = ()) -> Images:
        queries = {group.image for group in groups if group.image}
        return {query: self.find_image(query, instances) for query in queries}

    def unit_requests(
        self,
        groups: Sequence[Group],
        instance: str = "",
        handle_types: Iterable[str] = (),
        *,
        public_only: bool = False,
    ) -> list[list[Request]]:
        """What each unit of each group must be. `public_only` is for the groups' bitstreams."""
        if public_only:
            groups = [
                replace(g, image=g.image and replace(g.image, projects=frozenset())) for g in groups
            ]
        images, types = self.find_group_images(groups), list(dict.fromkeys(handle_types))
        return [[g.request(c, images, instance, types) for c in g.classes()] for g in groups]

    def find_image(self, query: ImageQuery, instances: Collection[str] = ()) -> tuple[Image, ...]:
        """`instances` are the servers of Nova's that it is for."""
        searches_all = query.key != "bitstream_id" and query.projects is None
        if "admin" in self.identity.roles and self.forwarded_credentials() and searches_all:
            # Glance shows an admin every tenant's images, and any of them can take any name.
            nova = self.backend.cloud.nova
            servers = filter(None, map(nova.server, instances)) if nova else ()
            owners = {self.identity.project_id, *(server.project_id for server in servers)}
            query = replace(query, projects=frozenset(owners))
        try:
            return self.backend.cloud.bitstreams.find(query, self.forwarded_credentials())
        except (NotFound, Invalid):  # A pre-programmed region needs no usable file.
            function_id = query.function_id()
            if function_id and self.ledger.read(host_filter.is_preprogrammed, function_id):
                return ()
            raise

    def forwarded_credentials(self) -> dict[str, str] | None:
        """The caller's own rights, which are passed on and never stored."""
        caller = None
        if isinstance(self.backend.strategy, auth.KeystoneAuth):
            given = self.request.headers
            # Keystone's middleware still takes a token under its old name.
            caller = {"X-Auth-Token": given.get("X-Auth-Token") or given["X-Storage-Token"]}
            if self.identity.has_service_token:
                caller["X-Service-Token"] = given["X-Service-Token"]
        return caller

    @contextmanager
    def measure_claim(self) -> Iterator[None]:
        """Around all that a bind does up to its claim: times it, or counts its refusal."""
        tally, began = self.backend.ledger.counters, time.monotonic()
        try:
            yield
        except Refused as refusal:
            tally.count(RefusalReason.of(refusal.cause))
            raise
        except Unavailable:
            tally.count(RefusalReason.UNAVAILABLE)
            raise
        tally.observe(BindStage.CLAIM, time.monotonic() - began)

    def wait(
        self,
        seconds: float,
        look: Callable[[], T],
        done: Callable[[T], bool],
        *,
        nova: bool = False,
        arqs: Callable[[T], Iterable[ArqRecord]] = lambda _seen: (),
    ) -> T:
        """Look until done or out of time. If only the binds of some `arqs` matter, name them.

        A write calls this once it has stored its change, and from then on is not refused.
        """
        self._stored = self.request.method not in ("GET", "HEAD")
        deadline, pauses, seen = time.monotonic() + seconds, POLL.delays(), look()
        if not seconds or done(seen):
            return seen
        hurry = self.request.environ.get(SHOULD_ABORT, bool)
        with self.backend.waiters.acquire(nova=nova) as placed:
            while placed and not hurry():
                if binding := {a.uuid for a in arqs(seen) if a.state is ArqState.BIND_STARTED}:
                    self.backend.watch.wait_for_any(binding, deadline, hurry)
                else:
                    time.sleep(max(0, min(next(pauses), deadline - time.monotonic())))
                if done(seen := look()) or time.monotonic() >= deadline:
                    return seen
        if self._stored:
            return seen
        if placed:
            raise Overloaded("The service is stopping; ask again.")
        raise TooManyWaiting("Too many requests are waiting for binds; ask again.")

    def accepted_reply(self, error: NotFound | Unavailable) -> Json:
        """The reply to a write that has stored its change, and then cannot read it back."""
        if not self._stored:
            raise error
        if isinstance(error, NotFound):
            raise BindFailed(f"It was stored, and another request released it. {error}") from error
        self.status = 202
        return {"uuid": self.created_uuid or self.path_values.get("uuid")}

    def listing(
        self, name: str, page: Page[T], show: Callable[["RequestContext", T], Json]
    ) -> Json:
        reply: Json = {name: [show(self, item) for item in page.items]}
        if page.next:
            kept = [(key, value) for key, value in self.query.items() if key != "marker"]
            query = urlencode([*kept, ("marker", page.next)])
            reply["next"] = f"{self.base_url}{self.request.path_info}?{query}"
        return reply

    def _ledger(self, *, sees_all: bool) -> Ledger:
        caller = Caller(self.identity.project_id, self.request_id, sees_all)
        return self.backend.ledger.on_behalf_of(caller)
