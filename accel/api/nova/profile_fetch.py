"""Handles Nova's fetch of a device profile, which comes just before it schedules a server."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from accel.api.context import RequestContext
from accel.api.nova import server_quotas
from accel.errors import AccelError, Overloaded, TooManyWaiting, Unavailable
from accel.ledger.supply import (
    marked_profiles,
    nova_functions,
    nova_offer_index,
    nova_pending_requests,
)
from accel.model.hardware import Image
from accel.model.profiles import ANY_GPU, Group, ImageQuery, Request, expand_groups, parse_groups
from accel.model.records import ProfileRecord
from accel.model.scheduling.planner import BindRequest
from accel.model.supply import nova_choices, nova_requests, placement_inventory
from accel.model.supply.nova_choices import Choice
from accel.model.supply.nova_requests import NovaRequest
from accel.model.supply.placement_inventory import NOVA_HANDLES
from accel.openstack.placement import Placement

Groups = list[dict[str, str]]
"""As Nova reads them."""


def prepare_profile_for_nova(ctx: RequestContext, profile: ProfileRecord) -> ProfileRecord:
    """Return the profile as Nova must see it, once Placement offers a unit for each group.

    Nova reads a profile just before it schedules, and builds its query from the answer. So the
    groups are repeated as the ARQs will be, and rewritten to name the resource classes and marks
    that providers show. Any other caller gets the profile unchanged.

    Raise OverQuota if the server's project may not have the profile's units.
    """
    cloud = ctx.backend.cloud
    if not (cloud.placement and ctx.identity.has_service_token):
        return profile
    groups = _Fetch(ctx, cloud.placement, profile).answer()
    names = {key.partition(":")[2] for group in groups for key in group}
    marks = set(filter(nova_choices.is_mark, names))
    with suppress(AccelError):  # Placement takes a query for a trait that it lacks as an error.
        cloud.placement.create_traits(marks)
    if cloud.limits:
        prefix = placement_inventory.CLASS_PREFIX
        cloud.limits.register_unlimited({n for n in names - marks if n.startswith(prefix)})
    return replace(profile, groups=groups)


class _Fetch:
    """One fetch. All its waits together last no longer than `supply_wait`."""

    def __init__(self, ctx: RequestContext, placement: Placement, profile: ProfileRecord) -> None:
        self._ctx, self._ledger, self._placement = ctx, ctx.ledger, placement
        self._profile = profile
        self._timeout = timedelta(seconds=ctx.backend.cloud.supply.supply_wait)
        self._deadline = ctx.ledger.clock() + self._timeout
        self._fleet = ctx.ledger.read(nova_offer_index.list_offer_sets)
        self._groups = parse_groups(profile.groups)
        self._images: dict[ImageQuery, tuple[Image, ...]] = {}
        distinct = {group.number: group for group in self._groups}
        by_number = {number: self._request_of(group) for number, group in distinct.items()}
        # By index, for the groups that one of accel's providers could serve.
        self._requests = {
            index: request
            for index, group in enumerate(self._groups)
            if (request := by_number[group.number])
        }

    def answer(self) -> Groups:
        """Return the groups of the best choice that has room, or else of the first."""
        requests = list(self._requests.values())
        groups = [self._groups[index] for index in self._requests]
        choices = self._list_choices(groups)
        self._publish_functions()
        if choices is None:
            self._request_supply(requests)
            return self._rewrite(requests)
        if not choices:
            return self._rewrite(requests, [nova_choices.NO_MATCH] * len(requests))
        uuid = self._profile.uuid
        turn, is_new = self._ledger.write(
            marked_profiles.record_fetch, uuid, choices, self._timeout
        )
        if len(choices) == 1:
            return self._only_choice(choices[0], turn, is_new)
        taken_by_others = None
        for choice in choices:
            if (host := self._find_host(choice)) is not None:
                self._request_supply(choice.requests, host)
            self._wait_for_marks(is_new, host)
            for answer, room in self._find_room(choice, turn, host):
                if self._ledger.write(marked_profiles.take_room, uuid, choice, room):
                    return answer
                taken_by_others = taken_by_others or answer
        # The requests ahead of this one may fail, and leave their room.
        return taken_by_others or self._in_turn(choices[0], turn)

    def _list_choices(self, groups: Sequence[Group]) -> list[Choice] | None:
        """Return the choices that are within the quota, or None if Placement needs no marks."""
        choices = []
        for requests in self._requests_within_quota():
            if (own := nova_choices.list_choices(groups, requests, self._fleet)) is None:
                return None
            choices += own
        return choices[: nova_choices.MAX_CHOICES]

    def _requests_within_quota(self) -> Iterator[list[NovaRequest]]:
        """Yield the requests, narrowed in each of the ways that keep them within the quota."""
        units = {
            index: [group.request(n, self._images, "", NOVA_HANDLES) for n in group.classes()]
            for index, group in enumerate(self._groups)
            if index in self._requests and group.image in (None, *self._images)
        }
        asked = BindRequest(self._profile.name, list(units.values()))
        for variant in server_quotas.narrow_fetch(self._ctx, asked):
            permitted = {n: g[0].permitted for n, g in zip(units, variant.groups, strict=True)}
            yield [
                replace(each, request=replace(each.request, permitted=permitted.get(index)))
                for index, each in self._requests.items()
            ]

    def _only_choice(self, choice: Choice, turn: int, is_new: bool) -> Groups:
        """Get a choice on offer, and return its groups."""
        host = self._find_host(choice) if choice.turns > 1 else None
        self._request_supply(choice.requests, host)
        self._wait_for_marks(is_new, host)
        if host is not None:
            for answer, _ in self._find_room(choice, turn, host):
                return answer
        return self._in_turn(choice, turn)

    def _find_host(self, choice: Choice) -> int | None:
        """Return a host on which the ledger has room for a choice, if there is one."""
        find = nova_pending_requests.choose_common_host
        return self._ledger.read(find, self._profile.name, choice.requests)

    def _find_room(
        self, choice: Choice, turn: int, host: int | None
    ) -> Iterator[tuple[Groups, int]]:
        """Ask Placement turn by turn. Yield the first groups with room, and all the room so far.

        One turn's set may be granted to a server that is not bound yet, and another's be free.
        """
        answer: Groups = []
        room: dict[frozenset[str], int] = {}
        for each in range(turn, turn + (1 if host is None else choice.turns)):
            groups = self._in_turn(choice, each)
            try:
                found = self._placement.find_room([groups[n] for n in self._requests])
            except Unavailable:
                if host is not None:
                    yield answer or groups, 1
                return
            if found.keys() - room.keys():
                answer, room = answer or groups, room | found
                yield answer, sum(room.values())

    def _in_turn(self, choice: Choice, turn: int) -> Groups:
        return self._rewrite(choice.requests, choice.marks(turn))

    def _request_of(self, group: Group) -> NovaRequest | None:
        """Return what a group asks of a provider, or None if none of accel's could serve it."""
        wanted = NovaRequest.from_group(group)
        if not (wanted and group.image):
            return wanted
        if not any(offer_set.is_region for offer_set in self._fleet.values()):
            return None
        images, function_id = _try_find_image(self._ctx, group.image), group.image.function_id()
        if images is not None:
            self._images[group.image] = images
        request = nova_requests.build_function_request(wanted, images, function_id, self._fleet)
        return replace(wanted, request=request)

    def _rewrite(self, requests: Sequence[NovaRequest], marks: Sequence[str] = ()) -> Groups:
        """Return the profile's groups with the classes of these requests, and their marks."""
        groups = expand_groups(self._profile.groups)
        for index, wanted in zip(self._requests, requests, strict=True):
            if self._groups[index].image:
                asked = NovaRequest.from_group(self._groups[index]) or wanted
                name = placement_inventory.function_class(wanted.request)
                group = nova_requests.rewrite_function_group(
                    groups[index], asked, name, self._fleet
                )
            else:
                group = nova_requests.rewrite_plain_group(groups[index], wanted, self._fleet)
            groups[index] = group
        required = dict(zip(self._requests, marks, strict=False))
        for index, parsed in enumerate(self._groups):
            if index not in self._requests and nova_choices.has_keys(parsed):
                required[index] = nova_choices.NO_MATCH
            if index in required:
                groups[index][f"trait:{required[index]}"] = "required"
            # Nova would drop this class, and Placement refuse a group without any.
            if amount := groups[index].pop(f"resources:{ANY_GPU}", None):
                groups[index].setdefault("resources:PGPU", amount)
        return groups

    def _publish_functions(self) -> None:
        """Have the regions publish the functions that are new to them, and wait for that."""
        functions: dict[str, Request] = {}
        for index, wanted in self._requests.items():
            # A function's class is shared by all that ask for it; marks stand for the other keys.
            request = replace(wanted.request, models=(), min_memory_mb=None, affinity=None)
            sets = self._fleet.values()
            if self._groups[index].image and any(each.offers_serving(request) for each in sets):
                functions[placement_inventory.function_class(request)] = request
        ledger = self._ledger
        if not functions:
            return
        if ledger.write(nova_functions.add_functions, functions, self._timeout):
            self._wait(lambda: ledger.read(nova_functions.regions_are_published, self._fleet))

    def _request_supply(self, requests: Sequence[NovaRequest], host: int | None = None) -> None:
        """Have the conductor retype cards, on one host for several groups, and wait for that."""
        ledger, fleet, pending = self._ledger, self._fleet, nova_pending_requests
        retyping = [r for r in requests if not r.request.images and r.may_need_retype(fleet)]
        if not retyping:
            return
        if len(requests) > 1:
            host = host or ledger.read(pending.choose_common_host, self._profile.name, requests)
            retyping = [replace(each, host=host) for each in retyping]
        if ids := ledger.write(pending.add_pending_requests, retyping, fleet, self._timeout):
            self._wait(lambda: ledger.read(pending.are_answered, ids))

    def _wait_for_marks(self, is_new: bool, host: int | None) -> None:
        """Wait until all hosts have the marks of new choices, or one host has moved its own."""
        if is_new or host is not None:
            scope = None if is_new else host
            self._wait(lambda: self._ledger.read(marked_profiles.are_published, scope))

    def _wait(self, is_done: Callable[[], bool]) -> None:
        left = min(self._deadline - self._ledger.clock(), self._timeout).total_seconds()
        with suppress(TooManyWaiting, Overloaded):  # Nova may find a host even without the wait.
            self._ctx.wait(max(0, left), is_done, bool)


def _try_find_image(ctx: RequestContext, query: ImageQuery) -> tuple[Image, ...] | None:
    """Return the matching bitstreams, or None on any error.

    Nova would not pass an error on, so the bind is left to report it.
    """
    with suppress(AccelError):
        return ctx.find_image(query)
    return None
