"""Replies with the history."""

from accel.api.replies.base import Paged, Reply, Time, Uuid


class Event(Reply):
    id: int
    created_at: Time
    event: str
    hostname: str | None
    subject: str | None
    van_uuid: Uuid | None
    arq_uuid: Uuid | None
    instance_uuid: Uuid | None
    project_id: str | None
    request_id: str | None
    detail: str | None


class EventList(Paged):
    history: list[Event]
