"""What one transaction has changed. A step may have several, so the checks look at each."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

HELD_BACK = "select name, held_for from accel_deployables where held_for is not null"
QUEUED = "select uuid from accel_bindings where state = 'Queued' order by id"


class Quota(NamedTuple):
    limits: dict = {}  # noqa: RUF012
    max_duration: int | None = None
    self_service: bool = False


class State(NamedTuple):
    """The grants and settings in the database. It has none of the usage rows or the leases."""

    vans: dict
    quotas: dict
    queued: list
    """The bindings' UUIDs, oldest first."""
    held_back: dict
    """By deployable, the binding for which it is held back."""

    @classmethod
    def read(cls, database):
        quotas = database.rows("select project_id, quota from accel_quotas")
        return cls(
            database.vans(),
            {project: Quota(**json.loads(quota)) for project, quota in quotas},
            [uuid for (uuid,) in database.rows(QUEUED)],
            dict(database.rows(HELD_BACK)),
        )

    def quota_of(self, project):
        return self.quotas.get(project, Quota())

    def vans_of(self, request):
        return [van for van in self.vans.values() if van.request == request.uuid]


@dataclass
class Commit:
    before: State
    after: State
    began: float
    """When its transaction did, which is the time by which accel dates its changes."""
    task: object

    @cached_property
    def claimed(self):
        """The VANs that have got an owner, or another."""
        return [
            van
            for van in self.after.vans.values()
            if van.wanted and van.instance and owner_of(van) != owner_of(self.old(van))
        ]

    @cached_property
    def released(self):
        """The VANs that are no longer wanted, as they were before."""
        wanted = {uuid for uuid, van in self.after.vans.items() if van.wanted}
        return [van for van in self.before.vans.values() if van.wanted and van.uuid not in wanted]

    def old(self, van):
        return self.before.vans.get(van.uuid)


def owner_of(van):
    return van and (van.project, van.instance)
