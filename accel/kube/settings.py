"""accel-kube's settings, from its command line."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from accel.client import Offer
from accel.kube import projects

DRIVER = "accel.local"
KUBERNETES = "kubernetes"
"""Its name in the ledger, as a scheduler and as an attachment's hypervisor."""
DRA = ""
"""Stands in for a device plugin's resource name, where a device is served through DRA."""

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_RESOURCE = re.compile(rf"{_LABEL}(\.{_LABEL})*/[A-Za-z0-9]([-\w.]{{0,61}}[A-Za-z0-9])?", re.ASCII)


@dataclass(frozen=True)
class PluginResource:
    """A resource name of the device plugin, and the offers that it serves."""

    name: str
    terms: tuple[str, ...]
    """Offer names, resource classes and traits in lower case, all of which must match."""
    profile: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the value of `--resource`, NAME=OFFER[@PROFILE]. Raise ValueError if it is bad."""
        name, _, rest = (part.strip() for part in text.partition("="))
        listed, _, profile = rest.partition("@")
        terms = tuple(filter(None, (term.strip().lower() for term in listed.split(","))))
        if not terms:
            raise ValueError(f"{text!r} names no offer; write DOMAIN/NAME=OFFER.")
        if not _RESOURCE.fullmatch(name) or len(name) > 128 or "kubernetes.io/" in name:
            raise ValueError(
                f"{name!r} is not a resource name such as {DRIVER}/t4-2q: DOMAIN/NAME in at most "
                "128 characters, with a domain in lower case that is not under kubernetes.io."
            )
        return cls(name, terms, profile.strip() or None)

    def matches(self, offer: Offer) -> bool:
        """Return whether the resource serves the offer.

        An offer for containers must be named, because `PGPU` alone means a card for KubeVirt.
        """
        if offer.for_container and offer.name.lower() not in self.terms:
            return False
        has = {term.lower() for term in (offer.name, offer.resource_class, *offer.traits)}
        return has.issuperset(self.terms)


@dataclass(frozen=True, kw_only=True)
class Settings:
    node: str
    host: str
    resources: tuple[PluginResource, ...] = ()
    project_rules: tuple[projects.ProjectRule, ...] = ()
    dra: bool = True
    kubelet_dir: Path
    cdi_dir: Path
    sysfs: Path
    nvidia_spec: Path | None = None
    host_root: Path = Path("/")
    grace: float
    clock: Callable[[], float] = time.monotonic

    @property
    def state_dir(self) -> Path:
        return self.kubelet_dir / "plugins" / DRIVER

    def resource_for(self, offer: Offer) -> str | None:
        """Return the one resource that advertises the offer, or DRA, or None if nothing does."""
        for resource in self.resources:
            if resource.matches(offer):
                return resource.name
        return DRA if self.dra else None

    def project_for(self, owner: str) -> str:
        """Return the project of a claim or a pod, which is given as NAMESPACE/NAME."""
        return projects.project_for(owner.partition("/")[0], self.project_rules)

    def profile_for(self, resource: str) -> str | None:
        """Return the device profile that `--resource` gave for the resource, if any."""
        return next((each.profile for each in self.resources if each.name == resource), None)
