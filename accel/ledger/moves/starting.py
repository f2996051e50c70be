"""Starts a move: binds a replacement for each of an instance's bindings, on one other host.

The replacements are written in one transaction, so a move has all of them or none.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from accel.db.database import MAX_ATTEMPTS
from accel.errors import Conflict, OverQuota, Refused, Unavailable
from accel.ledger.allocation import bind_profile
from accel.ledger.inventory import hosts
from accel.ledger.moves import sources
from accel.ledger.moves.sources import FindImage, Replacement, Source
from accel.ledger.projects import holdings, quota_check
from accel.ledger.scheduling import quota_search
from accel.ledger.supply.claim_guard import KnownAllocations
from accel.ledger.transaction import Ledger, Transaction
from accel.model.scheduling.planner import BindRequest

Run = Callable[[Callable[[Transaction], Any]], Any]
"""Calls a function in a transaction, and keeps its changes only if it does not raise."""


class SourceChanged(Exception):
    """The instance's bindings have changed since they were read."""


def start(
    ledger: Ledger,
    instance: str,
    hostname: str | None,
    find_image: FindImage,
    spread: bool,
    allocations: KnownAllocations | None,
) -> None:
    """Start the instance's move to this host, or else to the best other one.

    A move that has begun only gets the replacements that it lacks. If the instance is on the
    host already, nothing changes.
    """
    host = ledger.read(hosts.get_host, hostname).name if hostname else None
    for _ in range(MAX_ATTEMPTS):
        source = ledger.read(sources.read, instance)
        if source.destination and host not in (None, source.destination):
            raise Conflict(
                f"Instance {instance} is being moved to {source.destination}; "
                "confirm or revert that first."
            )
        if not source.bindings or (host == source.hostname and not source.destination):
            return
        wanted = sources.replacements(source, find_image, spread=spread)
        try:
            place(ledger.read, ledger.write, source, wanted, host, allocations)
        except SourceChanged:
            continue
        except Refused as error:
            what = f"instance {instance} to {host}" if host else f"instance {instance}"
            raise Refused(f"Cannot move {what}. {error}", error.reasons, error.cause) from None
        return
    raise Unavailable("Other requests keep changing the instance's bindings; try again.")


def place(
    read: Run,
    write: Run,
    source: Source,
    wanted: Sequence[Replacement],
    hostname: str | None = None,
    allocations: KnownAllocations | None = None,
) -> str:
    """Bind the replacements on the first host that takes them all, and return its name.

    Raise the refusal of the most promising host if none does.
    """
    wanted = [
        Replacement(each.new, bind_profile.avoiding_allocations(each.alternatives, allocations))
        for each in wanted
    ]
    named = source.destination or hostname
    refusals: list[Conflict] = []
    for host in [named] if named else read(partial(_rank_hosts, source, wanted)):
        # Each binding is planned alone, and may take a card that only another can use.
        for order in [wanted, wanted[::-1]][: len(wanted)]:
            try:
                return str(write(partial(_claim_all, source, order, host, allocations)))
            except (Refused, OverQuota) as refusal:
                refusals.append(refusal)
    raise refusals[0]


def _rank_hosts(source: Source, wanted: Sequence[Replacement], tx: Transaction) -> list[str]:
    """Return the other hosts that seem to have room for all the replacements, best first."""
    allowance = quota_check.find_allowance(tx, source.project)
    if allowance:
        replaced = [units for old in source.bindings for units in holdings.of_binding(tx, old.uuid)]
        allowance = replace(allowance, replaced=replaced)

    def rank(request: BindRequest) -> list[str]:
        request = replace(request, project=source.project or "", avoided_host=source.host_id)
        _, ranked = quota_search.rank_hosts(tx, request, None, allowance)
        return hosts.names(tx, [each.host for each in ranked])

    *stricter, loosest = wanted[0].alternatives if len(wanted) == 1 else [_together(wanted)]
    for request in stricter:
        with suppress(Refused, OverQuota):
            return rank(request)
    return rank(loosest)


def _together(wanted: Sequence[Replacement]) -> BindRequest:
    """Return one request for the units of several bindings, with a NUMA node if they share it."""
    requests = [each.alternatives[-1] for each in wanted]
    nodes = {each.numa_node for each in requests}
    return replace(
        requests[0],
        profile_name=" with ".join(each.profile_name for each in requests),
        groups=[group for each in requests for group in each.groups],
        group_numbers=(),
        numa_node=nodes.pop() if len(nodes) == 1 else None,
        same_numa_node=False,
    )


def _claim_all(
    source: Source,
    wanted: Sequence[Replacement],
    hostname: str,
    allocations: KnownAllocations | None,
    tx: Transaction,
) -> str:
    """Lock both hosts, and write the replacements on this one."""
    tx.lock_hosts([source.host_id, hosts.get_host(tx, hostname).id])
    now = sources.read(tx, source.instance)
    uuids, uuids_now = ([old.uuid for old in each.bindings] for each in (source, now))
    if (uuids, source.destination) != (uuids_now, now.destination):
        raise SourceChanged
    for each in wanted:
        requests = [replace(request, hostname=hostname) for request in each.alternatives]
        bind_profile.bind_on_locked_host(tx, each.new, requests, allocations)
    return hostname
