"""`nvmf_spdk_driver`: discovers nothing, and exists so that Cyborg's configuration loads."""

from collections.abc import Sequence

from oslo_config import cfg
from oslo_log import log

from accel.drivers.contract.driver import Driver, Missing
from accel.drivers.contract.host import Host
from accel.model.handles import Handle
from accel.model.hardware import Device, Unit

LOG = log.getLogger(__name__)
NOTHING = "nvmf_spdk_driver discovers nothing, as in Cyborg"


class NvmfSpdkDriver(Driver):
    def __init__(self, host: Host, conf: cfg.ConfigOpts) -> None:
        super().__init__(host, conf)
        LOG.warning("%s; remove it from [agent] enabled_drivers.", NOTHING)

    def scan(self) -> Sequence[str]:
        return ()

    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        raise Missing(NOTHING)

    def prepare(self, address: str, unit: Unit) -> Handle:
        raise Missing(NOTHING)

    def verify(self, address: str, unit: Unit) -> bool:
        return False

    def release(self, address: str, unit: Unit) -> None:
        raise Missing(NOTHING)
