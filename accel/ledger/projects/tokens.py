"""Stores the tokens that identify projects' users on a site without Keystone.

A token's text is `accel_`, its UUID and a random secret. Only a hash of it is stored. The secret
has 256 bits, so a slow or salted hash would add nothing.
"""

import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID, uuid4

import sqlalchemy as sa

from accel.db.tables import tokens
from accel.errors import NotFound, Unauthorized
from accel.ledger import clock_jumps, paging
from accel.ledger.transaction import Transaction
from accel.model.records import Page, Paging, Record

TEXT = re.compile(r"accel_([0-9a-f]{32})_[0-9a-f]{64}")
SECRET = re.compile(r"(?<=accel_[0-9a-f]{32}_)[0-9a-f]+")
CLOCK_LEEWAY = timedelta(minutes=5)
KEPT_AFTER_EXPIRY = timedelta(days=7)
BY_UUID = sa.select(tokens).where(tokens.c.uuid == sa.bindparam("uuid"))


@dataclass(frozen=True, kw_only=True)
class TokenRecord(Record):
    project_id: str
    role: str
    expires_at: datetime | None


def create(
    tx: Transaction, project: str, role: str, expires_at: datetime | None, creator: str | None
) -> tuple[TokenRecord, str]:
    """Store a new token, and return it with its text. Delete those that expired long ago."""
    long_ago = clock_jumps.cutoff(tx, KEPT_AFTER_EXPIRY)
    tx.execute(tokens.delete().where(tokens.c.expires_at < long_ago))
    uuid = uuid4()
    text = f"accel_{uuid.hex}_{secrets.token_hex(32)}"
    row = {"uuid": str(uuid), "created_at": tx.now, "project_id": project, "role": role}
    tx.execute(tokens.insert(), {**row, "expires_at": expires_at, "secret_hash": _hash(text)})
    detail = f"role {role}, by {creator}"
    tx.record_event("token.created", subject=str(uuid), project_id=project, detail=detail)
    return _to_record(tx.execute(BY_UUID, {"uuid": str(uuid)}).one()), text


def verify(tx: Transaction, text: str, header: str) -> TokenRecord:
    """Return the token that has this text. Raise Unauthorized, naming `header`, if none is valid.

    Nothing is cached, so that a revocation holds at once in every process.
    """
    parts = TEXT.fullmatch(text)
    row = tx.execute(BY_UUID, {"uuid": str(UUID(parts[1]))}).first() if parts else None
    if row is None or not hmac.compare_digest(row.secret_hash, _hash(text)):
        raise Unauthorized(f"{header} is not a token of this service, or has been revoked.")
    if row.expires_at and tx.now >= row.expires_at:
        raise Unauthorized(f"{header} expired at {row.expires_at:%Y-%m-%d %H:%M:%S} UTC.")
    # Made while the clock was ahead, it would otherwise last longer by as much.
    if row.expires_at and tx.now < row.created_at - CLOCK_LEEWAY:
        raise Unauthorized(f"{header} is dated in the future, as the clock has been set back.")
    return _to_record(row)


def list_page(tx: Transaction, wanted: Paging, project: str | None) -> Page[TokenRecord]:
    """Return a page of the tokens that the caller may see, expired ones too."""
    chosen = paging.filter_by((tokens.c.project_id, project))
    query = sa.select(tokens).where(chosen, tx.visible(tokens))
    return paging.read_page(tx, query, tokens, wanted, lambda rows: list(map(_to_record, rows)))


def revoke(tx: Transaction, uuid: str, revoker: str | None) -> None:
    """Delete a token. Raise NotFound if the caller cannot see it."""
    row = tx.execute(BY_UUID.where(tx.visible(tokens)).with_for_update(), {"uuid": uuid}).first()
    if row is None:
        raise NotFound(f"Token not found with uuid={uuid}.")
    tx.execute(tokens.delete().where(tokens.c.id == row.id))
    detail = f"role {row.role}, by {revoker}"
    tx.record_event("token.revoked", subject=uuid, project_id=row.project_id, detail=detail)


def redact(text: str) -> str:
    """Remove the secret of any token that a caller has put where it does not belong."""
    return SECRET.sub("***", text)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _to_record(row: sa.Row[Any]) -> TokenRecord:
    fields = {name: getattr(row, name) for name in ("project_id", "role", "expires_at")}
    return TokenRecord(**paging.record_fields(row), **fields)
