"""The trace by which a binding is known after its release."""

from uuid import UUID, uuid5


def first_arq_uuid(binding_uuid: str, instance_uuid: str) -> str:
    """The UUID of its first request, which that request's VAN keeps."""
    return str(uuid5(UUID(binding_uuid), instance_uuid))
