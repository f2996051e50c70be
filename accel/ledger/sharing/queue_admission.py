"""Binds a request that may queue at once if that is fair, and otherwise queues it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from accel.errors import AccelError, OverQuota, Refused, Unavailable
from accel.ledger.allocation import bind_profile, lease_terms, ownership
from accel.ledger.allocation.bindings import NewBinding
from accel.ledger.sharing import queue_reasons, queue_store
from accel.ledger.sharing.queue_store import QueuedRequest
from accel.ledger.transaction import Ledger, Transaction
from accel.model.scheduling.planner import BindRequest
from accel.model.sharing.holding_back import QueueOptions
from accel.model.sharing.queue_order import Waiting

MAX_COMPARED = 16
"""The waiting requests that a new one is compared with. With more ahead, the conductor decides."""


def bind_or_queue(
    ledger: Ledger,
    new: NewBinding,
    alternatives: list[BindRequest],
    claim: Callable[[], None],
    options: QueueOptions,
) -> None:
    """Call `claim` if there is room that no request ahead could use; else store a `Queued` one."""
    project = ledger.read(_project_of, new)
    caller = replace(ledger.caller, project_id=project, sees_all=False, is_service=False)
    request = QueuedRequest(replace(new, project_id=project), alternatives, caller)
    reason = queue_reasons.OTHERS_FIRST
    try:
        if not _is_wanted_ahead(ledger, project, _find_host(ledger, request)):
            with suppress(Refused, OverQuota):  # The conductor will find out why.
                return claim()
    except (Refused, OverQuota) as refusal:
        reason = ledger.on_behalf_of(caller).read(queue_reasons.describe, request, refusal)
    return ledger.write(queue_store.add, request, reason, options)


def _project_of(tx: Transaction, new: NewBinding) -> str | None:
    """Return the new binding's project. Raise OverQuota if no waiting would allow its lease."""
    project = ownership.project_for_binding(
        tx, new.instance_uuid, new.servers_project, new.project_id
    )
    lease_terms.allowed_duration(tx, project, new.options.duration)
    return project


def _find_host(ledger: Ledger, request: QueuedRequest) -> str:
    """Return the name of the best host with room for a request, or raise as a bind would."""
    own = ledger.on_behalf_of(request.caller)
    _, (best, *_) = own.read(bind_profile.rank_hosts, request.new, request.alternatives[-1])
    hostname: str = best.deployables[0].row.hostname
    return hostname


def _is_wanted_ahead(ledger: Ledger, project: str | None, hostname: str) -> bool:
    """Return whether a request that comes before a new one of this project fits on the host."""
    ahead = ledger.read(_list_ahead, project)
    if len(ahead) > MAX_COMPARED:
        return True
    for waiting in ahead:
        request = ledger.read(queue_store.load, waiting)
        if request is None or request.alternatives[-1].hostname not in (None, hostname):
            continue
        try:
            _find_host(ledger, request.with_alternatives(hostname=hostname))
        except Unavailable:
            raise
        except AccelError:
            continue
        return True
    return False


def _list_ahead(tx: Transaction, project: str | None) -> list[Waiting]:
    """Return the first request of each line that comes before a new request of the project."""
    firsts = queue_store.first_in_lines(tx)
    shares = queue_store.list_shares(tx, {project, *(each.project for each in firsts)})
    return [each for each in firsts if shares.get(each.project, 0) <= shares.get(project, 0)]
