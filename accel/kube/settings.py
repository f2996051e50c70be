"""What accel-kube is told at start."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from accel.client import Offer

DRIVER = "accel.local"
DRA = ""
"""Stands for DRA wherever a device plugin's resource name can stand."""

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_RESOURCE = re.compile(rf"{_LABEL}(\.{_LABEL})*/[A-Za-z0-9]([-\w.]{{0,61}}[A-Za-z0-9])?", re.ASCII)


@dataclass(frozen=True)
class PluginResource:
    """A resource name of the device plugin, and the offers that it stands for."""

    name: str
    words: tuple[str, ...]
    profile: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, rest = (part.strip() for part in text.partition("="))
        listed, _, profile = rest.partition("@")
        words = tuple(filter(None, (word.strip().lower() for word in listed.split(","))))
        if not words:
            raise ValueError(f"{text!r} names no offer; write DOMAIN/NAME=OFFER.")
        if not _RESOURCE.fullmatch(name) or len(name) > 128 or "kubernetes.io/" in name:
            raise ValueError(
                f"{name!r} is not a resource name such as {DRIVER}/t4-2q: DOMAIN/NAME in at most "
                "128 characters, with a domain in lower case that is not under kubernetes.io."
            )
        return cls(name, words, profile.strip() or None)

    def matches(self, offer: Offer) -> bool:
        """An offer for containers must be named, as `PGPU` alone means a card for KubeVirt."""
        if offer.for_container and offer.name.lower() not in self.words:
            return False
        has = {word.lower() for word in (offer.name, offer.resource_class, *offer.traits)}
        return has.issuperset(self.words)


@dataclass(frozen=True, kw_only=True)
class Settings:
    node: str
    host: str
    resources: tuple[PluginResource, ...] = ()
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

    def route(self, offer: Offer) -> str | None:
        """The one way by which an offer is advertised, if any."""
        named = (each.name for each in self.resources if each.matches(offer))
        return next(named, DRA if self.dra else None)

    def profile(self, resource: str) -> str | None:
        return next((each.profile for each in self.resources if each.name == resource), None)
