"""Sends what is in the outbox."""

from datetime import timedelta

from accel.ledger import outbox
from accel.ledger.transaction import Ledger
from accel.openstack.nova import Nova
from accel.rpc.notifications import Notify


def tell_nova(ledger: Ledger, nova: Nova, expiry: timedelta) -> None:
    while ledger.read(outbox.waiting, for_nova=True):
        if events := ledger.write(outbox.take_events, expiry):
            nova.send_events((e.instance_uuid, e.arq_uuid, e.completed) for e in events)
            ledger.write(outbox.acknowledge, events)


def notify_listeners(ledger: Ledger, notify: Notify) -> None:
    while ledger.read(outbox.waiting, for_nova=False):
        taken = ledger.write(outbox.take_notifications)
        for payload in taken.values():
            notify(payload)
        ledger.write(outbox.drop_notifications, list(taken))
