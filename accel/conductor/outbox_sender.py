"""Sends what is in the ledger's outbox: events for Nova, and notifications."""

from datetime import timedelta

from accel.ledger import clock_jumps, outbox
from accel.ledger.transaction import Ledger
from accel.openstack.nova import Nova
from accel.rpc.notifications import Notify


def send_nova_events(ledger: Ledger, nova: Nova, expiry: timedelta) -> None:
    """Tell Nova how binds have ended. Events older than `expiry` are dropped unsent."""
    while due := ledger.read(outbox.due_nova_events):
        too_old = ledger.read(clock_jumps.cutoff, expiry)
        delivered = False
        try:
            if events := [event for event in due if event.ended_at > too_old]:
                nova.send_events((e.instance_uuid, e.arq_uuid, e.completed) for e in events)
            delivered = True
        finally:
            ledger.write(outbox.record_nova_delivery, due, expiry, delivered=delivered)
        if len(due) < outbox.BATCH:
            return


def send_notifications(ledger: Ledger, notify: Notify) -> None:
    """Send the notifications that are due, and delete each batch once the broker has it."""
    while ledger.read(outbox.has_due_notifications):
        taken = ledger.write(outbox.lease_notifications)
        for payload in taken.values():
            notify(payload)
        ledger.write(outbox.delete_notifications, list(taken))
