"""Connects to the other services that the configuration names."""

from dataclasses import dataclass, field, fields
from pathlib import Path

from oslo_config import cfg
from oslo_log import log

from accel.bitstreams import directory, rules
from accel.bitstreams.source import Source, Sources
from accel.errors import Unavailable
from accel.model.supply.nova_policy import SupplyOptions
from accel.openstack import glance, service
from accel.openstack.keystone_limits import KeystoneLimits
from accel.openstack.nova import Nova
from accel.openstack.placement import Placement
from accel.openstack.service import Service

LOG = log.getLogger(__name__)


@dataclass(frozen=True)
class Cloud:
    """The clients of the other services, each None if it is not configured, and their options."""

    placement: Placement | None
    nova: Nova | None
    bitstreams: Source
    publishes_unmanaged: bool = False
    supply: SupplyOptions = field(default_factory=SupplyOptions)
    oldest_compute_release: int | None = None
    limits: KeystoneLimits | None = None

    def nova_attaches_mdev(self) -> bool | None:
        """Ask Nova's API whether its release attaches mdevs. Return None if it cannot be asked."""
        try:
            return self.nova.attaches_mdev() if self.nova else None
        except Unavailable as error:
            LOG.warning("Nova's release cannot be checked: %s", error)
            return None


def uses_bitstream_directory(conf: cfg.ConfigOpts) -> bool:
    """Whether bitstreams come from the local directory, because Glance is not configured."""
    return not _uses_glance(conf, _sections_with_credentials(conf))


def _uses_glance(conf: cfg.ConfigOpts, sections: list[str]) -> bool:
    # Cyborg's [glance] needs no credentials, so an unchanged file may have them only elsewhere.
    return "glance" in sections or bool(sections and conf.glance.endpoint_override)


def _sections_with_credentials(conf: cfg.ConfigOpts) -> list[str]:
    """Return which of the sections `glance`, `placement` and `nova` have credentials."""
    service.register_options(conf)
    return [name for name in ("glance", "placement", "nova") if service.has_credentials(conf, name)]


def connect(conf: cfg.ConfigOpts) -> Cloud:
    """Make the clients that the configuration asks for. Nothing is sent to a service yet."""
    sections, bitstream_rules = _sections_with_credentials(conf), rules.from_config(conf)
    sources: dict[str, Source] = {}
    if not _uses_glance(conf, sections):
        sources[directory.SOURCE] = directory.Directory(
            Path(conf.bitstreams.directory), bitstream_rules
        )
    if sections:
        images = Service(conf, "glance", credentials=sections[0])
        sources[glance.SOURCE] = glance.Glance(images, conf.glance.num_retries, bitstream_rules)
    placement = Service(conf, "placement") if "placement" in sections else None
    keystone = placement.keystone() if placement else None
    return Cloud(
        placement=Placement(placement) if placement else None,
        nova=Nova(Service(conf, "nova")) if "nova" in sections else None,
        bitstreams=Sources(sources),
        publishes_unmanaged=conf.placement.publish_unmanaged,
        supply=SupplyOptions(
            **{each.name: conf.placement[each.name] for each in fields(SupplyOptions)}
        ),
        oldest_compute_release=conf.nova.oldest_compute_release,
        limits=KeystoneLimits(keystone) if keystone else None,
    )
