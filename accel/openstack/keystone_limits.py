"""Keystone's registered limits, for the resource classes that accel adds to a profile.

With `[quota] unified_limits_resource_strategy = ignore`, Nova takes a class without a registered
limit for one whose limit is 0. An operator cannot register these classes, as accel makes them up.
"""

import time
from collections.abc import Collection

from oslo_log import log

from accel.errors import Unavailable
from accel.openstack.service import Service

LOG = log.getLogger(__name__)
# Keystone's largest. Older Novas do not take -1 for unlimited.
UNLIMITED = 2**31 - 1
RECHECK_SECONDS = 60


class KeystoneLimits:
    def __init__(self, keystone: Service) -> None:
        self._keystone = keystone
        self._recheck_at: dict[str, float] = {}

    def register_unlimited(self, classes: Collection[str]) -> None:
        """Register the classes as unlimited, wherever Nova has limits. Existing limits stay.

        It never fails: under any other quota configuration, the boot does not need it.
        """
        now = time.monotonic()
        due = sorted(name for name in classes if self._recheck_at.get(name, now) <= now)
        if not due:
            return
        try:
            self._register(due)
        except Unavailable as error:
            LOG.warning("Nova's unified limits may refuse %s: %s", ", ".join(due), error)
        self._recheck_at.update(dict.fromkeys(due, now + RECHECK_SECONDS))

    def _register(self, classes: Collection[str]) -> None:
        """Add an unlimited default for each class that lacks one, in each region of Nova's."""
        reply = self._keystone.call("GET", "/registered_limits")
        nova_limits: dict[tuple[str, str | None], set[str]] = {}
        for each in self._keystone.json(reply)["registered_limits"]:
            name = each["resource_name"]
            if name == "servers" or name.startswith("class:"):  # Only Nova names them so.
                nova_limits.setdefault((each["service_id"], each.get("region_id")), set()).add(name)
        for (service, region), registered in nova_limits.items():
            if region and self._keystone.region not in (None, region):
                continue
            for name in sorted({f"class:{each}" for each in classes} - registered):
                limit = {
                    "service_id": service,
                    "region_id": region,
                    "resource_name": name,
                    "default_limit": UNLIMITED,
                    "description": "Added to device profiles by accel, for scheduling.",
                }
                # 409: another API process was quicker.
                body = {"registered_limits": [limit]}
                self._keystone.call("POST", "/registered_limits", 409, json=body)
