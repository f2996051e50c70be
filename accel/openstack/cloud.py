"""The other services that the configuration names."""

from dataclasses import dataclass
from pathlib import Path

from oslo_config import cfg

from accel.bitstreams import directory
from accel.bitstreams.source import Source, Sources
from accel.openstack import glance, service
from accel.openstack.nova import Nova
from accel.openstack.placement import Placement
from accel.openstack.service import Service


@dataclass(frozen=True)
class Cloud:
    placement: Placement | None
    nova: Nova | None
    bitstreams: Source


def connect(conf: cfg.ConfigOpts) -> Cloud:
    service.register_options(conf)
    filled = [
        name for name in ("glance", "placement", "nova") if service.has_credentials(conf, name)
    ]
    sources: dict[str, Source] = {}
    # Cyborg's [glance] needs no credentials, so an unchanged file may have them only elsewhere.
    if "glance" not in filled and not (filled and conf.glance.endpoint_override):
        sources[directory.SOURCE] = directory.Directory(Path(conf.bitstreams.directory))
    if filled:
        images = Service(conf, "glance", credentials=filled[0])
        sources[glance.SOURCE] = glance.Glance(images, conf.glance.num_retries)
    return Cloud(
        placement=Placement(Service(conf, "placement")) if "placement" in filled else None,
        nova=Nova(Service(conf, "nova")) if "nova" in filled else None,
        bitstreams=Sources(sources),
    )
