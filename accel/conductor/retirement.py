"""Takes the providers of forgotten devices out of Placement."""

from oslo_log import log

from accel.errors import Conflict
from accel.ledger.supply import retired_providers
from accel.ledger.transaction import Ledger
from accel.openstack.placement import Placement

LOG = log.getLogger(__name__)


def remove_providers(ledger: Ledger, placement: Placement) -> None:
    for each in ledger.read(retired_providers.list_due):
        ledger.write(
            retired_providers.record_removal,
            each,
            done=each.returned or _remove(placement, each.rp_uuid),
        )


def _remove(placement: Placement, uuid: str) -> bool:
    """One that has allocations stays, reserved in full, until they have gone."""
    try:
        for provider in placement.providers(uuid=uuid):
            placement.set_inventories(uuid, placement.inventories(uuid), {}, provider.generation)
            if consumers := placement.allocations(uuid):
                raise Conflict(f"it has allocations of {', '.join(consumers)}")
            placement.delete(uuid)
    except Conflict as error:
        LOG.warning("The provider %s of a forgotten device stays: %s", uuid, error)
        return False
    return True
