"""Derives the UUID of a binding's first ARQ, for the ledger and its clients alike."""

from uuid import UUID, uuid5


def first_arq_uuid(binding_uuid: str, instance_uuid: str) -> str:
    """Return the UUID of a binding's first ARQ.

    That ARQ's VAN keeps it, so a client can tell from released VANs which bindings are released.
    """
    return str(uuid5(UUID(binding_uuid), instance_uuid))
