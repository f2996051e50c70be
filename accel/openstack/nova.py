"""A client of Nova's Compute API."""

from collections.abc import Iterable
from dataclasses import dataclass

import microversion_parse

from accel.errors import Unavailable
from accel.openstack.service import Service

BIND_EVENTS = {"OpenStack-API-Version": "compute 2.82"}
BY_PROJECT = {"OpenStack-API-Version": "compute 2.80"}
# Nova 34's newest version. It is the first release that attaches MDEV handles.
ATTACHES_MDEV = microversion_parse.Version(2, 104)
EVACUATING = ("accepted", "pre-migrating")


@dataclass(frozen=True)
class Server:
    project_id: str
    offloaded: bool
    """It is on no host. It stays so during an unshelve, until its devices are bound."""
    building: bool
    task: str
    """Its task state, such as `rebuilding`, or "" if it is idle."""
    node: str | None
    """Its hypervisor's name. Nova shows that only to an admin."""

    @property
    def busy(self) -> bool:
        return bool(self.task)


class Nova:
    def __init__(self, service: Service) -> None:
        self._service = service

    def send_events(self, events: Iterable[tuple[str, str, bool]]) -> None:
        """Tell Nova that binds have ended. Each event is an instance, an ARQ, and its success.

        Nova drops the event of a server that has no host yet. A new server's compute service reads
        the request's state later; for an unshelve, see `accel.api.nova.arq_lookup`.
        """
        listed = [
            {
                "name": "accelerator-request-bound",
                "server_uuid": instance,
                "tag": arq,
                "status": "completed" if completed else "failed",
            }
            for instance, arq, completed in events
        ]
        body = {"events": listed}
        self._service.call("POST", "/os-server-external-events", json=body, headers=BIND_EVENTS)

    def server(self, uuid: str) -> Server | None:
        """Return a server, or None if Nova itself says that there is no such server."""
        reply = self._service.call("GET", f"/servers/{uuid}", 404)
        body = self._service.json(reply)
        if reply.ok:
            shown = body["server"]
            return Server(
                project_id=shown["tenant_id"],
                offloaded=shown["status"] == "SHELVED_OFFLOADED",
                building=shown["status"] == "BUILD",
                task=shown.get("OS-EXT-STS:task_state") or "",
                node=shown.get("OS-EXT-SRV-ATTR:hypervisor_hostname"),
            )
        # A proxy or a wrong endpoint answers 404 too, but does not name the server.
        if uuid not in body.get("itemNotFound", {}).get("message", ""):
            raise Unavailable("Nova's endpoint has no /servers; check the [nova] section.")
        return None

    def is_evacuating(self, uuid: str) -> bool:
        """Whether a server is being evacuated. Its own state looks like a rebuild in place."""
        query = {"instance_uuid": uuid, "migration_type": "evacuation"}
        found = self._service.json(self._service.call("GET", "/os-migrations", params=query))
        return any(each["status"] in EVACUATING for each in found["migrations"])

    def is_scheduling_evacuation(self, project: str) -> bool:
        """Whether an evacuation that a user of this project began has yet to reach its new host."""
        query = {"project_id": project, "migration_type": "evacuation", "status": "accepted"}
        reply = self._service.call("GET", "/os-migrations", params=query, headers=BY_PROJECT)
        return bool(self._service.json(reply)["migrations"])

    def is_unshelving_any(self) -> bool:
        """Whether a server of any project is being unshelved."""
        query = {"all_tenants": "1", "task_state": "unshelving", "limit": "1"}
        reply = self._service.call("GET", "/servers", params=query)
        return bool(self._service.json(reply)["servers"])

    def attaches_mdev(self) -> bool:
        """Whether Nova's API is of a release that attaches mdevs. Compute nodes may be older."""
        return self.newest_version() >= ATTACHES_MDEV

    def newest_version(self) -> microversion_parse.Version:
        """Return the newest microversion that Nova's API supports."""
        latest = {"OpenStack-API-Version": "compute latest"}
        reply = self._service.call("GET", "/flavors?limit=1", headers=latest)
        if "flavors" not in self._service.json(reply):  # A proxy's page names no version either.
            raise Unavailable("Nova's endpoint has no /flavors; check the [nova] section.")
        version = microversion_parse.get_version(reply.headers, "compute") or "2.1"
        return microversion_parse.parse_version_string(version)
