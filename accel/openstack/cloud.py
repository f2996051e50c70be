"""The other services that the configuration names."""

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
    placement: Placement | None
    nova: Nova | None
    bitstreams: Source
    publishes_unmanaged: bool = False
    supply: SupplyOptions = field(default_factory=SupplyOptions)
    oldest_compute_release: int | None = None
    limits: KeystoneLimits | None = None

    def nova_attaches_mdev(self) -> bool | None:
        """What Nova's API says now. None if it cannot be asked."""
        try:
            return self.nova.attaches_mdev() if self.nova else None
        except Unavailable as error:
            LOG.warning("Nova's release cannot be checked: %s", error)
            return None


def uses_bitstream_directory(conf: cfg.ConfigOpts) -> bool:
    filled = _filled(conf)
    # Cyborg's [glance] needs no credentials, so an unchanged file may have them only elsewhere.
    return "glance" not in filled and not (filled and conf.glance.endpoint_override)


def _filled(conf: cfg.ConfigOpts) -> list[str]:
    service.register_options(conf)
    return [name for name in ("glance", "placement", "nova") if service.has_credentials(conf, name)]


def connect(conf: cfg.ConfigOpts) -> Cloud:
    filled, demands = _filled(conf), rules.from_config(conf)
    sources: dict[str, Source] = {}
    if uses_bitstream_directory(conf):
        sources[directory.SOURCE] = directory.Directory(Path(conf.bitstreams.directory), demands)
    if filled:
        images = Service(conf, "glance", credentials=filled[0])
        sources[glance.SOURCE] = glance.Glance(images, conf.glance.num_retries, demands)
    placement = Service(conf, "placement") if "placement" in filled else None
    keystone = placement.keystone() if placement else None
    return Cloud(
        placement=Placement(placement) if placement else None,
        nova=Nova(Service(conf, "nova")) if "nova" in filled else None,
        bitstreams=Sources(sources),
        publishes_unmanaged=conf.placement.publish_unmanaged,
        supply=SupplyOptions(
            **{each.name: conf.placement[each.name] for each in fields(SupplyOptions)}
        ),
        oldest_compute_release=conf.nova.oldest_compute_release,
        limits=KeystoneLimits(keystone) if keystone else None,
    )
