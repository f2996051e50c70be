"""The context of one request: who is calling, and the services that a controller may use."""

import operator
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from urllib.parse import urlencode

import webob

from accel.api import auth, microversions, policy, replies
from accel.api.long_poll import BindPoller, WaitSlots
from accel.backoff import Backoff
from accel.errors import (
    BindFailed,
    Forbidden,
    Invalid,
    NotFound,
    Overloaded,
    OverQuota,
    Refused,
    StillReleasing,
    TooManyWaiting,
    Unauthorized,
    Unavailable,
)
from accel.ledger.allocation import self_service
from accel.ledger.projects.holdings import RELEASE_CHECK_SECONDS
from accel.ledger.scheduling import host_filter
from accel.ledger.transaction import Ledger
from accel.model import process_names
from accel.model.hardware import Image
from accel.model.profiles import Group, ImageQuery, Images, Request
from accel.model.records import ArqRecord, Caller, Page
from accel.model.reporting.counters import BindStage, RefusalReason
from accel.model.sharing.holding_back import QueueOptions
from accel.model.states import ArqState
from accel.openstack.cloud import Cloud

T = TypeVar("T")

POLL = Backoff(first=0.005, longest=0.25, factor=1.5)
TOKEN_RECHECK = 1.0
"""Seconds after which a waiting request checks again that its token is valid."""
SHOULD_ABORT = "accel.should_abort"
"""The WSGI key of the built-in server's callback: true once it stops or the client hangs up."""


@dataclass(frozen=True)
class Backend:
    """The services and settings that all the requests of one process share."""

    ledger: Ledger
    cloud: Cloud
    strategy: auth.AuthStrategy
    rules: policy.Authorizer
    public_endpoint: str | None
    bind_timeout: float
    spread: bool
    queue: QueueOptions
    wait_slots: WaitSlots
    bind_poller: BindPoller


class RequestContext:
    """One request's caller, microversion and reply status, with the shared backend."""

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
        self.is_self_service = False
        """The caller fails the route's rule, and is let in as a member who serves itself."""
        self._change_is_stored = False
        # Not a cached_property, which in Python 3.11 has one lock for all requests.
        self._identity: auth.Identity | None = None

    @property
    def identity(self) -> auth.Identity:
        """The authenticated caller. The first use raises Unauthorized if there is none."""
        if self._identity is None:
            self._identity = self.backend.strategy.identify(self.request)
            self._identity.oslo_context(request_id=self.request_id)  # For this thread's log lines.
        return self._identity

    def allows(self, rule: str) -> bool:
        """Return whether the caller passes a policy rule."""
        return self.backend.rules.allow(self.identity, rule)

    def redact_processes(self, text: str) -> str:
        """Remove host processes' names and pids from a reply, unless an admin will read it.

        Every reply passes here, because a driver's message may name another tenant's process.
        """
        sees_all = self._identity is not None and self.allows(policy.ALL_PROJECTS)
        return text if sees_all and not self.reply_reaches_tenant else process_names.redact(text)

    def authorize(self, rule: str) -> None:
        """Raise Forbidden unless the caller passes a policy rule."""
        if not self.allows(rule):
            scope = "" if self.identity.project_id else "; it needs a token scoped to a project"
            raise Forbidden(f"Policy does not allow {rule}{scope}.")

    def require_service_token(self, what: str) -> None:
        """Raise Forbidden, naming the action `what`, unless a service token came too."""
        if not self.identity.has_service_token:
            raise Forbidden(
                f"{what} requires a service token (X-Service-Token): "
                "only the compute service knows whether a guest is using the device."
            )

    @property
    def ledger(self) -> Ledger:
        """The ledger, confined to the caller's project unless policy lets it see all."""
        return self._ledger_for_caller(sees_all=self.allows(policy.ALL_PROJECTS))

    @property
    def instance_ledger(self) -> Ledger:
        """The ledger for requests that name an instance: a service token sees all projects.

        Nova has checked the user's right to the instance, and the user may be of another project.
        """
        if self.identity.has_service_token:
            return self._ledger_for_caller(sees_all=True)
        return self.ledger

    def find_group_images(self, groups: Iterable[Group], instances: Collection[str] = ()) -> Images:
        """Look up the bitstreams that a profile's groups name."""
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
        """Turn a profile's groups into one request for each unit, with bitstreams looked up.

        With `public_only`, private bitstreams are not found.
        """
        if public_only:
            groups = [_with_public_images_only(group) for group in groups]
        owner = self_service.unit_owner(self.ledger.caller, instance)
        images, types = self.find_group_images(groups), list(dict.fromkeys(handle_types))
        return [
            [group.request(name, images, owner, types) for name in group.classes()]
            for group in groups
        ]

    def find_image(self, query: ImageQuery, instances: Collection[str] = ()) -> tuple[Image, ...]:
        """Return the matching bitstreams that the caller may use, or raise NotFound.

        The result is empty if only a pre-programmed region has the function. `instances` are the
        Nova servers that it is for: an admin's search is limited to their projects and its own.
        """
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
        """Return the caller's Keystone headers, to call Glance with; None without Keystone.

        They are passed on, and never stored.
        """
        if not isinstance(self.backend.strategy, auth.KeystoneAuth):
            return None
        given = self.request.headers
        # Keystone's middleware still takes a token under its old name.
        headers = {"X-Auth-Token": given.get("X-Auth-Token") or given["X-Storage-Token"]}
        if self.identity.has_service_token:
            headers["X-Service-Token"] = given["X-Service-Token"]
        return headers

    @contextmanager
    def measure_claim(self) -> Iterator[None]:
        """Time the block as a bind's claim stage, or count its refusal, for the metrics."""
        counters, began = self.backend.ledger.counters, time.monotonic()
        try:
            yield
        except Refused as refusal:
            counters.count(RefusalReason.of(refusal.cause))
            raise
        except OverQuota:
            counters.count(RefusalReason.QUOTA)
            raise
        except Unavailable:
            counters.count(RefusalReason.UNAVAILABLE)
            raise
        counters.observe(BindStage.CLAIM, time.monotonic() - began)

    def wait(
        self,
        seconds: float,
        read: Callable[[], T],
        is_done: Callable[[T], bool],
        *,
        nova: bool = False,
        arqs: Callable[[T], Iterable[ArqRecord]] = lambda _result: (),
    ) -> T:
        """Call `read` until `is_done` accepts its result or the time is up; return the last one.

        `arqs` picks from a result the ARQs whose binds it waits for, so that the shared poller
        can watch them. `nova` may also use the wait slots that are kept for Nova.

        If no slot is free, the service stops or the token is revoked, a GET raises. A write returns
        what it had read: it calls this once its change is stored, and then must not be refused.
        """
        self._change_is_stored = self.request.method not in ("GET", "HEAD")
        deadline = time.monotonic() + seconds
        result = read()
        if not seconds or is_done(result):
            return result
        should_abort = self.request.environ.get(SHOULD_ABORT, lambda: False)
        pauses = POLL.delays()
        with self.backend.wait_slots.acquire(nova=nova) as has_slot:
            while has_slot and not should_abort():
                binding = {arq.uuid for arq in arqs(result) if arq.state is ArqState.BIND_STARTED}
                if binding:
                    until = deadline
                    if self.identity.is_stored_token:
                        until = min(deadline, time.monotonic() + TOKEN_RECHECK)
                    self.backend.bind_poller.wait_for_any(binding, until, should_abort)
                else:
                    time.sleep(max(0, min(next(pauses), deadline - time.monotonic())))
                if not self._may_go_on():
                    break
                result = read()
                if is_done(result) or time.monotonic() >= deadline:
                    return result
        if self._change_is_stored:
            return result
        if has_slot:
            raise Overloaded("The service is stopping; ask again.")
        raise TooManyWaiting("Too many requests are waiting for binds; ask again.")

    def claim_after_releases(self, claim: Callable[[], None], *, nova: bool = False) -> None:
        """Call `claim`, and again for as long as it has to wait for its project's releases."""

        def attempt() -> StillReleasing | None:
            self._change_is_stored = False  # `wait` assumes otherwise.
            try:
                claim()
            except StillReleasing as error:
                return error
            return None

        if error := self.wait(RELEASE_CHECK_SECONDS + 1, attempt, operator.not_, nova=nova):
            raise error

    def accepted_reply(self, error: NotFound | Unavailable) -> replies.Accepted:
        """Answer 202 for a write that stored its change, and then failed to read it back.

        Raise `error` if nothing was stored, and BindFailed if the record has since been released.
        """
        if not self._change_is_stored:
            raise error
        if isinstance(error, NotFound):
            raise BindFailed(f"It was stored, and another request released it. {error}") from error
        self.status = 202
        return {"uuid": self.created_uuid or self.path_values.get("uuid", "")}

    def next_link(self, page: Page[Any], **changed: str) -> replies.Paged:
        """Return a list reply's `next` field, or no field if this is the last page."""
        if not page.next:
            return {}
        changed["marker"] = page.next
        kept = [(key, value) for key, value in self.query.items() if key not in changed]
        query = urlencode([*kept, *changed.items()])
        return {"next": f"{self.base_url}{self.request.path_info}?{query}"}

    def _may_go_on(self) -> bool:
        """Return whether a waiting request's token is still valid. If not, a GET raises."""
        try:
            if self.identity.is_stored_token:
                self.backend.strategy.identify(self.request)
        except Unauthorized:
            if not self._change_is_stored:
                raise
            return False
        return True

    def _ledger_for_caller(self, *, sees_all: bool) -> Ledger:
        caller = Caller(
            self.identity.project_id,
            self.request_id,
            sees_all,
            self_service=self.is_self_service,
            is_service=self.allows(policy.FOR_PROJECT),
        )
        return self.backend.ledger.on_behalf_of(caller)


def _with_public_images_only(group: Group) -> Group:
    if group.image is None:
        return group
    return replace(group, image=replace(group.image, projects=frozenset()))
