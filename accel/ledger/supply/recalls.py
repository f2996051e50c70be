"""Keeps the queue off the units that Kubernetes' scheduler has granted, or is about to.

The ledger learns of a grant only when the node binds it, and the queue would be quicker to each
unit that a pod frees. So it takes a card that is open to Kubernetes only once the node has
withdrawn it. `kubernetes_policy` applies the node's answers.

If the node finds that a claim or pod has been given a free unit, the request looks elsewhere, and
the card is open to pods again and closed to bindings for a while. Otherwise the request gets the
card, and the host's other recalled cards return. A node that stays silent loses the card too.
"""

from collections.abc import Iterable

from accel.db.tables import hosts
from accel.errors import Refused
from accel.ledger import deployable_store
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.transaction import Transaction
from accel.model.scheduling.assignments import KUBERNETES

REASON = "its cards are offered to Kubernetes, whose node has yet to withdraw them"


class StillOffered(Refused):
    """The caller must `recall` these offers on this host, and try again later."""

    def __init__(self, host: int, offers: set[str], providers: set[str]) -> None:
        """`providers` are those of all the host's cards that Kubernetes could grant."""
        super().__init__(f"Cannot bind yet: {REASON}.", [REASON])
        self.host, self.offers, self.providers = host, offers, providers


def require_withdrawn(
    tx: Transaction, cards: Iterable[StoredDeployable], on_host: Iterable[StoredDeployable]
) -> None:
    """Raise StillOffered if Kubernetes could grant a unit of one of these cards of a host."""
    if offered := [each for each in cards if each.assignment.may_be_granted(tx.now)]:
        offers = {offer.name for each in offered for offer in each.spec.offers}
        providers = {each.row.rp_uuid for each in on_host if each.assignment.may_be_granted(tx.now)}
        raise StillOffered(offered[0].row.host_id, offers, providers)


def recall(tx: Transaction, host: int, offers: set[str]) -> None:
    """Ask a host's node for all its cards with these offers, so that one wait serves a line."""
    tx.lock_hosts([host])
    for each in deployable_store.load(tx, hosts.c.id == host):
        if each.assignment.scheduler == KUBERNETES and any(map(each.spec.offer, offers)):
            each.set_assignment(each.assignment.start_recall(tx.now))
