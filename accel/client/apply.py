"""The client's methods for labels, pins and `apply`, with their results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from accel.client.transport import Transport, without_none


@dataclass(frozen=True, kw_only=True)
class LabelsAndPins:
    labels: Sequence[str]
    pins: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class ProfileChange:
    """`before` and `after` have `groups` and `description`, or are None for no profile."""

    name: str
    before: Mapping[str, Any] | None
    after: Mapping[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class LabelChange:
    hostname: str
    address: str
    added: Sequence[str]
    removed: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class QuotaChange:
    """`before` and `after` have the quota's keys, or are None for no quota."""

    project_id: str
    before: Mapping[str, Any] | None
    after: Mapping[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class Difference:
    """What an apply has changed, or would change."""

    profiles: Sequence[ProfileChange]
    labels: Sequence[LabelChange]
    quotas: Sequence[QuotaChange]
    unlisted: Mapping[str, int]
    """For each section that was given, how many things stay that `prune` would delete."""


class ApplyMethods:
    """A base class of `Client`."""

    _api: Transport

    def apply(
        self,
        *,
        profiles: Sequence[Mapping[str, Any]] | None = None,
        labels: Sequence[Mapping[str, Sequence[str]]] | None = None,
        quotas: Mapping[str, Mapping[str, float | None]] | None = None,
        prune: bool = False,
        force: bool = False,
        dry_run: bool = False,
    ) -> Difference:
        """Make the sections that are given match, all or nothing, as `POST /v2/apply` describes.

        A profile has `name`, `groups` and `description`. An entry of `labels` has lists of
        `traits`, and of any of `hosts`, `addresses` and `models`. `quotas` is by project.
        """
        listed = [{"project_id": p, "limits": dict(keys)} for p, keys in (quotas or {}).items()]
        sections = without_none(
            profiles=profiles, labels=labels, quotas=None if quotas is None else listed
        )
        body = {**sections, "prune": prune, "force": force, "dry_run": dry_run}
        return self._api.parse(Difference, self._api.send("POST", ["apply"], body))

    def label_device(
        self, uuid: str | UUID, add: Sequence[str] = (), remove: Sequence[str] = ()
    ) -> LabelsAndPins:
        """Add and remove traits of all of a device's offers."""
        body = {"add": add, "remove": remove}
        reply = self._api.send("PATCH", ["devices", uuid, "labels"], body)
        return self._api.parse(LabelsAndPins, reply)

    def pin_device(self, uuid: str | UUID, types: Sequence[str]) -> LabelsAndPins:
        """Limit a device to these offers or modes. With none, it may serve any again."""
        reply = self._api.send("PUT", ["devices", uuid, "pins"], {"types": types})
        return self._api.parse(LabelsAndPins, reply)
