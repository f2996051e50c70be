"""The client's methods for device profiles."""

from collections.abc import Collection, Mapping, Sequence
from uuid import UUID

from accel.client.transport import Transport
from accel.client.types import (
    Explanation,
    Profile,
)


class ProfileMethods:
    """A base class of `Client`."""

    _api: Transport

    def create_profile(
        self, name: str, groups: Sequence[Mapping[str, str]], description: str | None = None
    ) -> Profile:
        body = [{"name": name, "groups": [dict(g) for g in groups], "description": description}]
        return self._api.parse(Profile, self._api.send("POST", ["device_profiles"], body))

    def profiles(self) -> list[Profile]:
        """List the device profiles."""
        return self._api.list_all(Profile, "device_profiles")

    def profile(self, name: str | UUID) -> Profile:
        """Read a device profile, by name or UUID."""
        return self._api.parse(
            Profile, self._api.send("GET", ["device_profiles", name]).get("device_profile")
        )

    def delete_profile(self, name: str | UUID) -> None:
        self._api.send("DELETE", ["device_profiles", name])

    def explain(
        self,
        profile: str | UUID,
        *,
        hostname: str | None = None,
        numa_node: int | None = None,
        numa_policy: str | None = None,
        limit: int | None = None,
        handle_types: Collection[str] = (),
        project_id: str | None = None,
    ) -> Explanation:
        """Return the best hosts for a profile now, and why it does not fit elsewhere."""
        query = {
            "device_profile_name": profile,
            "hostname": hostname,
            "numa_node": numa_node,
            "numa_policy": numa_policy,
            "limit": limit,
            "handle_types": ",".join(handle_types) or None,
            "project_id": project_id,
        }
        return self._api.parse(Explanation, self._api.send("GET", ["candidates"], wait=0, **query))
