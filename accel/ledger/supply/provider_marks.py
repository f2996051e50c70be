"""Keeps the marks that are stored for each deployable's provider in step with its host's state."""

import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from accel.db.tables import deployables
from accel.ledger import deployable_store
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.scheduling import host_search
from accel.ledger.supply import marked_profiles
from accel.ledger.transaction import Transaction
from accel.model.scheduling.state import DeployableState
from accel.model.supply import nova_choices, nova_marks
from accel.model.supply.nova_choices import Choice

MAX_CACHED = 2048

StateOf = Callable[[StoredDeployable], DeployableState]
"""Returns the state from which a deployable's provider is built."""

_cache: OrderedDict[tuple[str, str], Mapping[str, Collection[str]]] = OrderedDict()


def find_changes(
    tx: Transaction, some: Sequence[StoredDeployable], state_of: StateOf
) -> dict[StoredDeployable, list[str]]:
    """Return the new marks of each deployable whose own are out of date, on these ones' hosts."""
    choices = marked_profiles.list_choices(tx) if some else {}
    if not (choices or any(each.row.marks for each in some)):
        return {}
    by_host = host_search.load_hosts(tx, list({each.row.host_id for each in some}))
    changes = {}
    for on_host in by_host.values():
        # By position, so that hosts of one kind and state share a result.
        named = {f"{n:04}": d for n, d in enumerate(sorted(on_host, key=lambda d: d.row.name))}
        wanted = _host_marks(named, choices, state_of)
        for name, each in named.items():
            if (marks := sorted(wanted.get(name, ()))) != (each.row.marks or []):
                changes[each] = marks
    return changes


def store(tx: Transaction, changes: Mapping[StoredDeployable, Sequence[str]]) -> None:
    """Store new marks, and have them published. The caller holds the hosts' locks."""
    for deployable, marks in changes.items():
        change = deployables.update().where(deployables.c.id == deployable.row.id)
        tx.execute(change.values(marks=marks or None, **deployable_store.publish_values(tx)))


def _host_marks(
    named: Mapping[str, StoredDeployable], choices: Mapping[Choice, bool], state_of: StateOf
) -> dict[str, set[str]]:
    """Return the marks that one host's deployables may have now."""
    states, stored, shown = {}, {}, {}
    in_use = host_search.partitions_in_use(named.values())
    for name, each in named.items():
        state = state_of(each)
        outside = state.deployable.with_traits(each.overrides.outside)
        states[name] = nova_marks.as_offered(replace(state, deployable=outside), in_use)
        stored[name] = each.row.marks or []
        written = () if each.publication.absent else each.publication.own_traits
        shown[name] = {*stored[name], *filter(nova_choices.is_mark, written)}
    described = hashlib.sha256(repr(states).encode()).hexdigest()
    wanted: dict[str, set[str]] = defaultdict(set)
    for choice, in_flight in choices.items():
        keep = {}
        if in_flight and choice.turns > 1:
            keep = {name: [m for m in marks if choice.name in m] for name, marks in stored.items()}
        # A host is looked at several times for each change, and planning is slow.
        key = choice.name, hashlib.sha256(f"{described}{keep}".encode()).hexdigest()
        if (found := _cache.pop(key, None)) is None:
            found = nova_marks.mark_host(states, choice, keep)
        _cache[key] = found
        if len(_cache) > MAX_CACHED:
            _cache.popitem(last=False)
        for name, marks in found.items():
            wanted[name].update(marks)
    return nova_marks.without_mixed_sets(wanted, shown)
