"""Asks Nova for its version, which decides whether it is offered mdevs."""

from oslo_log import log

from accel.ledger.supply import nova_version
from accel.ledger.transaction import Ledger
from accel.openstack.cloud import Cloud

LOG = log.getLogger(__name__)


def check_nova_version(ledger: Ledger, cloud: Cloud) -> None:
    """Ask Nova whether it attaches mdevs, store the answer, and log any change."""
    answer, asked = cloud.nova_attaches_mdev(), cloud.nova is not None
    refusal = ledger.write(nova_version.record, answer, cloud.oldest_compute_release, asked=asked)
    if refusal:
        LOG.warning("Nova is offered no mdevs: %s", refusal)
    elif refusal is not None:
        LOG.info("Nova is offered mdevs")
