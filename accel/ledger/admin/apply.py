"""Makes profiles, labels and quotas match a description, in one transaction.

An error's message begins with the field of the request that caused it, such as `profiles[2].name`,
so that a client can name the line of its file.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import sqlalchemy as sa

from accel.db import tables
from accel.db.database import Raced
from accel.errors import Conflict, Invalid, NotFound
from accel.ledger.admin import apply_labels
from accel.ledger.admin.apply_labels import LabelChange, LabelEntry
from accel.ledger.inventory import profiles
from accel.ledger.projects import quotas
from accel.ledger.transaction import Transaction
from accel.model.profiles import OFFER_PROFILE_PREFIX
from accel.model.records import ProfileRecord
from accel.model.sharing.quota import Quota, Value

LOCK_NAME = "apply"


class NeedsForce(Conflict):
    """The change may keep Nova from evacuating or unshelving a server."""

    code = "needs_force"


@dataclass(frozen=True)
class ProfileContent:
    groups: list[Mapping[str, str]]
    description: str | None


@dataclass(frozen=True)
class Wanted:
    """What there should be. A section that is None is left alone, even by pruning."""

    profiles: Sequence[tuple[str, ProfileContent]] | None
    labels: Sequence[LabelEntry] | None
    quotas: Sequence[tuple[str, Mapping[str, object]]] | None


@dataclass(frozen=True)
class ProfileChange:
    name: str
    before: ProfileContent | None
    after: ProfileContent | None


@dataclass(frozen=True)
class QuotaChange:
    project_id: str
    before: Mapping[str, Value] | None
    after: Mapping[str, Value] | None


@dataclass
class Difference:
    """What an apply has changed."""

    profiles: list[ProfileChange] = field(default_factory=list)
    labels: list[LabelChange] = field(default_factory=list)
    quotas: list[QuotaChange] = field(default_factory=list)
    unlisted: dict[str, int] = field(default_factory=dict)
    """For each section that was given, how many things stay that pruning would delete."""


def apply(tx: Transaction, wanted: Wanted, *, prune: bool, protect_nova: bool) -> Difference:
    """Create and change what `wanted` lists, and with `prune` delete the rest of its sections.

    With `protect_nova`, raise NeedsForce if a profile would be deleted or get other groups.
    """
    _wait_for_other_applies(tx)
    done = Difference()
    # Hosts, then quotas, then profiles: the order in which a claim locks them.
    if wanted.labels is not None:
        done.labels, done.unlisted["labels"] = apply_labels.apply(tx, wanted.labels, prune=prune)
        tx.flush()  # A profile is checked against the traits that are offered.
    if wanted.quotas is not None:
        done.quotas, done.unlisted["quotas"] = _apply_quotas(tx, wanted.quotas, prune)
    if wanted.profiles is not None:
        done.profiles, done.unlisted["profiles"] = _apply_profiles(tx, wanted.profiles, prune)
        if protect_nova:
            _refuse_changes_for_nova([name for name, _ in wanted.profiles], done.profiles)
    return done


def _wait_for_other_applies(tx: Transaction) -> None:
    """Take the lock by which applies take turns, so that two never leave a mixture.

    Of two first applies, one fails to insert the row, and starts again.
    """
    locks = tables.job_locks
    take = locks.update().where(locks.c.name == LOCK_NAME).values(serial=locks.c.serial + 1)
    if not tx.execute(take).rowcount:
        tx.execute(locks.insert(), {"name": LOCK_NAME, "serial": 1})


def _apply_profiles(
    tx: Transaction, wanted: Sequence[tuple[str, ProfileContent]], prune: bool
) -> tuple[list[ProfileChange], int]:
    """Return the changes, and how many profiles stay that are not wanted."""
    _require_distinct([name for name, _ in wanted], "profiles", "name")
    stored = {each.name: each for each in profiles.list_all(tx)}
    changes = []
    for number, (name, after) in enumerate(wanted):
        old = stored.pop(name, None)
        before = _content_of(old) if old else None
        if before == after:
            continue
        with _errors_of(f"profiles[{number}]."):
            if name.startswith(OFFER_PROFILE_PREFIX) and old:
                raise Conflict(f"name: accel keeps {name} for itself, so it cannot be changed.")
            if old:
                profiles.update(tx, old, after.groups, after.description)
            else:
                profiles.create(tx, name, after.groups, after.description)
        changes.append(ProfileChange(name, before, after))
    others = [each for each in stored.values() if not each.name.startswith(OFFER_PROFILE_PREFIX)]
    if not (prune and others):
        return changes, len(others)
    with _errors_of("profiles: pruning would delete a profile that is in use. "):
        _delete_unused(tx, others)
    return changes + [ProfileChange(each.name, _content_of(each), None) for each in others], 0


def _delete_unused(tx: Transaction, unwanted: Sequence[ProfileRecord]) -> None:
    """Delete profiles. Raise Conflict if a request or a queued binding uses one."""
    names, queue = {each.uuid: each.name for each in unwanted}, tables.queue.c
    waiting = sa.select(queue.binding_uuid, queue.profile_uuid).where(queue.profile_uuid.in_(names))
    if row := tx.execute(waiting.limit(1)).first():
        raise Conflict(
            f"Device profile {names[row.profile_uuid]} is used by the queued binding "
            f"{row.binding_uuid}; release that first."
        )
    try:
        profiles.delete(tx, list(names))
    except NotFound:  # Another request has just deleted one.
        raise Raced from None


def _refuse_changes_for_nova(listed: list[str], changes: Sequence[ProfileChange]) -> None:
    """Raise NeedsForce for other groups or a deletion, whether or not a request has the profile.

    A shelved server has no ARQs, so the ledger cannot tell which profiles Nova still needs.
    """
    names = [
        each.name
        for each in changes
        if each.before and not (each.after and each.after.groups == each.before.groups)
    ]
    if names:
        where = f"[{listed.index(names[0])}].groups" if names[0] in listed else ""
        raise NeedsForce(
            f"profiles{where}: changing the groups of a profile or deleting it takes force, "
            "because Nova reads it again to evacuate or unshelve a server, which would then get "
            f"other devices or fail. This concerns {', '.join(names)}."
        )


def _apply_quotas(
    tx: Transaction, wanted: Sequence[tuple[str, Mapping[str, object]]], prune: bool
) -> tuple[list[QuotaChange], int]:
    """Return the changes, and how many of the quotas that the caller sees stay unwanted."""
    _require_distinct([project for project, _ in wanted], "quotas", "project_id")
    rows = tx.execute(quotas.ROWS.where(tx.visible(tables.quotas)))
    stored: dict[str, Quota] = {row.project_id: row.quota for row in rows}
    targets: dict[str, Quota | None] = {}
    for number, (project, limits) in enumerate(wanted):
        with _errors_of(f"quotas[{number}]."):
            targets[project] = Quota().with_changes(limits)
    others = stored.keys() - targets.keys()
    if prune:
        targets |= dict.fromkeys(others)
    changes = []
    for project, new in sorted(targets.items()):
        if stored.get(project) == new or (old := quotas.lock(tx, project)) == new:
            continue
        if new:
            quotas.update(tx, project, new.values(), merge=False)
        else:
            quotas.delete(tx, project)
        changes.append(QuotaChange(project, *(q.values() if q else None for q in (old, new))))
    return changes, 0 if prune else len(others)


def _content_of(profile: ProfileRecord) -> ProfileContent:
    return ProfileContent(list(profile.groups), profile.description or None)


def _require_distinct(names: Sequence[str], section: str, key: str) -> None:
    first: dict[str, int] = {}
    for number, name in enumerate(names):
        if first.setdefault(name, number) != number:
            raise Invalid(f"{section}[{number}].{key}: {name!r} is given twice.")


@contextmanager
def _errors_of(prefix: str) -> Iterator[None]:
    """Put the prefix before the message of a refusal in the block."""
    try:
        yield
    except (Invalid, Conflict) as error:
        raise type(error)(f"{prefix}{error}") from None
