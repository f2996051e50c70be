"""The client's methods for the fleet map, the audit and the history."""

from collections.abc import Mapping
from itertools import islice
from typing import Any
from uuid import UUID

from accel.client.errors import ApiError
from accel.client.transport import Transport
from accel.client.types import (
    Audit,
    Event,
    FleetMap,
    HostMap,
)


class ReportMethods:
    """A base class of `Client`."""

    _api: Transport

    def fleet(self) -> list[HostMap]:
        """List every host, with its cards, their units and its problems."""
        hosts = self.fleet_map().hosts
        if hosts is None:
            raise ApiError("Policy does not allow accel:fleet:get.", 403, "forbidden")
        return list(hosts)

    def fleet_map(self, *, hosts: bool = True) -> FleetMap:
        """Read as much of the map as the caller may see: the sharing and, if asked, the hosts."""
        pages = self._api.iter_pages("fleet", limit=None if hosts else 1)
        first, found = next(pages), None
        if hosts and not first.get("hosts_hidden"):
            lists = (self._api.parse(list[HostMap], page.get("hosts")) for page in [first, *pages])
            found = [host for each in lists for host in each]
        return FleetMap(hosts=found, sharing=first.get("sharing"))

    def audit(
        self,
        hostname: str | None = None,
        *,
        seen: Mapping[str, Any] | None = None,
        repair: bool = False,
        skip: str | None = None,
    ) -> Audit:
        """Have the service compare its ledger with the hardware, Placement and Nova, once.

        `seen` holds the guests of `hostname`; `accel.hypervisor.audit` collects them.
        """
        body = {"seen": seen, "repair": repair} if seen or repair else None
        replies = self._api.iter_pages("audit", body, hostname=hostname, skip=skip)
        pages = [self._api.parse(Audit, each) for each in replies]
        return Audit(
            hosts=[name for page in pages for name in page.hosts],
            findings=[each for page in pages for each in page.findings],
            unchecked=list(dict.fromkeys(each for page in pages for each in page.unchecked)),
        )

    def history(
        self,
        instance_uuid: str | UUID | None = None,
        *,
        van_uuid: str | UUID | None = None,
        hostname: str | None = None,
        request_id: str | None = None,
        last: int | None = None,
    ) -> list[Event]:
        """List the events that match, or the `last` so many of them, oldest first."""
        query = {
            "instance": instance_uuid,
            "van": van_uuid,
            "hostname": hostname,
            "request_id": request_id,
        }
        newest_first = self._api.iter_items(Event, "history", None, sort_dir="desc", **query)
        return list(islice(newest_first, last))[::-1]
