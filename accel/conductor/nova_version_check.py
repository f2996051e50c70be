"""Asks Nova for its release, which decides whether it is offered mdevs."""

from oslo_log import log

from accel.ledger.supply import nova_version
from accel.ledger.transaction import Ledger
from accel.openstack.cloud import Cloud

LOG = log.getLogger(__name__)


def check_nova_version(ledger: Ledger, cloud: Cloud) -> None:
    answer, asked = cloud.nova_attaches_mdev(), cloud.nova is not None
    refusal = ledger.write(nova_version.record, answer, cloud.oldest_compute_release, asked=asked)
    if refusal:
        LOG.warning("Nova is offered no mdevs: %s", refusal)
    elif refusal is not None:
        LOG.info("Nova is offered mdevs")
