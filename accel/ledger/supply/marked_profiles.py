"""The profiles for whose choices providers are marked, and Nova's recent fetches of them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.tables import deployables, devices, marked_profiles, profiles
from accel.ledger import clock_jumps, delays, deployable_store
from accel.ledger.inventory.profiles import NAME as PROFILE_NAME
from accel.ledger.supply import nova_offer_index
from accel.ledger.transaction import Condition, Transaction
from accel.model.supply.nova_choices import TURNS, Choice

RETENTION = timedelta(days=30)
BATCH = 200
"""The deployables that are marked for new choices before other changes get their turn."""
MAX_UNBOUND = 256
MAX_OTHER_CHOICES = 8
"""Those of earlier fetches that stay marked. A bitstream's name may find each project its own."""

_PROFILE = marked_profiles.c.profile_uuid
_UNFINISHED = marked_profiles.c.marked_to.is_not(None)
_LOCK = sa.select(marked_profiles).with_for_update()


@dataclass(frozen=True)
class Fetch:
    """A choice that Nova was given, and has not bound yet."""

    choice: str
    at: datetime


def record_fetch(
    tx: Transaction, profile_uuid: str, choices: Sequence[Choice], wait: timedelta
) -> tuple[int, bool]:
    """Record that Nova asks for a profile, and have providers marked if its choices are new.

    Return the fetch's turn, and whether the choices are younger than `wait`.
    """
    row = tx.execute(_LOCK.where(_of_profile(profile_uuid))).first()
    turn = (row.turn + 1) % TURNS if row and _is_recent(tx, row.asked_at) else 0
    values: dict[str, Any] = {"asked_at": tx.now, "turn": turn}
    earlier = _choices_of(row) if row else []
    if not set(choices) <= set(earlier):
        others = [each for each in earlier if each not in choices][:MAX_OTHER_CHOICES]
        values |= {
            "choices": [codec.dump(each) for each in (*choices, *others)],
            "changed_at": tx.now,
            "marked_to": _mark_batch(tx, choices, 0),
        }
    if row:
        tx.execute(marked_profiles.update().where(_of_profile(profile_uuid)), values)
    else:
        new = {"profile_uuid": profile_uuid, "unbound": [], **values}
        tx.execute(marked_profiles.insert(), new)
    return turn, row is None or "choices" in values or abs(tx.now - row.changed_at) < wait


def take_room(tx: Transaction, profile_uuid: str, choice: Choice, room: int) -> bool:
    """Count a fetch against a choice, unless earlier, unbound ones need all its room."""
    for row in tx.execute(_LOCK.where(_of_profile(profile_uuid))).all():
        unbound = _unbound_of(tx, row)
        if sum(each.choice == choice.name for each in unbound) >= room:
            return False
        _set_unbound(tx, row, [*unbound, Fetch(choice.name, tx.now)][-MAX_UNBOUND:])
    return True


def record_bind(tx: Transaction, profile_ids: Collection[int]) -> None:
    """End the oldest unbound fetch of each of these profiles. A fetch names no server."""
    # By name, as an id may be that of a profile's earlier version.
    names = sa.select(PROFILE_NAME).where(profiles.c.id.in_(profile_ids)).correlate(None)
    uuids = sa.select(profiles.c.uuid).where(profiles.c.name.in_(names))
    for row in tx.execute(_LOCK.where(_PROFILE.in_(uuids)).order_by(marked_profiles.c.id)).all():
        _set_unbound(tx, row, _unbound_of(tx, row)[1:])


def list_choices(tx: Transaction) -> dict[Choice, bool]:
    """Return every choice, and whether a request for it may be on its way."""
    found: dict[Choice, bool] = {}
    for row in tx.execute(sa.select(*marked_profiles.c["choices", "asked_at"])):
        for choice in _choices_of(row):
            found[choice] = found.get(choice, False) or _is_recent(tx, row.asked_at)
    return found


def list_marks(tx: Transaction) -> set[str]:
    """Return the marks of every choice."""
    return {mark for choice in list_choices(tx) for mark in choice.all_marks()}


def continue_marking(tx: Transaction) -> bool:
    """Have the next batch of deployables marked for new choices. Return whether there was any."""
    rows = tx.execute(_LOCK.where(_UNFINISHED).order_by(marked_profiles.c.id)).all()
    for row in rows:
        values = {"marked_to": _mark_batch(tx, _choices_of(row), row.marked_to)}
        tx.execute(marked_profiles.update().where(marked_profiles.c.id == row.id), values)
    return bool(rows)


def is_marking(tx: Transaction) -> bool:
    """Return whether some deployables have yet to be marked for new choices."""
    return tx.execute(sa.select(_PROFILE).where(_UNFINISHED).limit(1)).first() is not None


def are_published(tx: Transaction, host: int | None = None) -> bool:
    """Return whether Placement has the latest of a host's providers, or else of all."""
    leased = deployables.c.provider_generation.is_(None) & deployables.c.publish_at.is_not(None)
    behind = sa.select(deployables.c.id).where(
        (deployables.c.publish_at <= tx.now) | leased, deployables.c.offered_type.is_not(None)
    )
    if host is not None:
        behind = behind.join(devices).where(devices.c.host_id == host)
    elif is_marking(tx):
        return False
    return tx.execute(behind.limit(1)).first() is None


def expire(tx: Transaction) -> None:
    """Forget the profiles that are deleted, or that Nova has not fetched within RETENTION.

    The sweep then finds their marks, and removes them.
    """
    unused = marked_profiles.c.asked_at < clock_jumps.cutoff(tx, RETENTION)
    tx.execute(marked_profiles.delete().where(unused | _PROFILE.not_in(sa.select(profiles.c.uuid))))


def _mark_batch(tx: Transaction, choices: Sequence[Choice], after: int) -> int | None:
    """Have the next deployables published that may suit. Return the last id if more may follow."""
    query = sa.select(deployables.c.id).where(deployables.c.id > after, _may_suit(tx, choices))
    ids = tx.execute(query.order_by(deployables.c.id).limit(BATCH)).scalars().all()
    change = deployables.update().where(deployables.c.id.in_(ids))
    tx.execute(change.values(deployable_store.publish_values(tx)))
    return ids[-1] if len(ids) == BATCH else None


def _may_suit(tx: Transaction, choices: Sequence[Choice]) -> Condition:
    """Return the condition that a deployable has a type for one of the choices."""
    requests = {request for choice in choices for request in choice.requests}
    sets = nova_offer_index.list_offer_sets(tx).items()
    digests = [digest for digest, each in sets if any(r.offers_in(each) for r in requests)]
    # One that is being published for the first time may turn out to have one.
    first_time = deployables.c.offer_set.is_(None) & deployables.c.publish_at.is_not(None)
    return deployables.c.offer_set.in_(digests) | first_time


def _of_profile(uuid: str) -> Condition:
    return marked_profiles.c.profile_uuid == uuid


def _choices_of(row: sa.Row[Any]) -> list[Choice]:
    return [codec.load(Choice, each) for each in row.choices]


def _unbound_of(tx: Transaction, row: sa.Row[Any]) -> list[Fetch]:
    fetches = (codec.load(Fetch, each) for each in row.unbound)
    return [each for each in fetches if _is_recent(tx, each.at)]


def _set_unbound(tx: Transaction, row: sa.Row[Any], fetches: Sequence[Fetch]) -> None:
    values = {"unbound": [codec.dump(each) for each in fetches]}
    tx.execute(marked_profiles.update().where(marked_profiles.c.id == row.id), values)


def _is_recent(tx: Transaction, fetched_at: datetime) -> bool:
    """Return whether Nova may still be scheduling what it fetched then."""
    return abs(tx.now - fetched_at) < delays.NOVA_SCHEDULING_TIME
