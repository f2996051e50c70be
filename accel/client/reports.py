"""The client's methods for the fleet map, the audit and the history."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import Any
from uuid import UUID

from accel.client.errors import ApiError
from accel.client.transport import Transport
from accel.client.types import Audit, Compared, Event, FleetMap, HostMap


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
        hung: Collection[str] = (),
    ) -> Audit:
        """Have the service compare its ledger with the hardware, Placement and Nova, once.

        `seen` holds the guests of `hostname`; `accel.hypervisor.audit` collects them. `hung` has
        the sources that an earlier audit found `timed_out`, and that are not to be asked again.
        """
        body = {"seen": seen, "repair": repair} if seen or repair else None
        query = {"hostname": hostname, "skip": skip, "hung": ",".join(sorted(hung)) or None}
        replies = self._api.iter_pages("audit", body, **query)
        return join_audits([self._api.parse(Audit, each) for each in replies])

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


def join_audits(parts: Sequence[Audit]) -> Audit:
    """Return the audits of different hosts as one. A service that failed is listed once."""
    by_source: dict[tuple[str, str], list[Compared]] = {}
    for each in (each for part in parts for each in part.compared):
        by_source.setdefault((each.source, each.what), []).append(each)
    compared = [
        Compared(
            source=source,
            hosts=[name for each in found for name in each.hosts],
            count=sum(each.count for each in found),
            what=what,
        )
        for (source, what), found in by_source.items()
    ]
    gaps = (gap for part in parts for gap in part.unchecked)
    # Each page's failure quotes another call.
    unchecked = {gap.source if gap.cause == "failed" else gap: gap for gap in gaps}
    return Audit(
        hosts=[name for part in parts for name in part.hosts],
        findings=[each for part in parts for each in part.findings],
        compared=compared,
        unchecked=list(unchecked.values()),
    )
