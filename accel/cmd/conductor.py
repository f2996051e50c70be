"""accel-conductor"""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial

from oslo_config import cfg
from oslo_log import log

from accel.cmd.service import launcher, periodic
from accel.cmd.service.ledger_setup import open_ledger, store_counters_periodically
from accel.conductor import nova_version_check, outbox_sender, periodic_tasks
from accel.conductor.conductor import Conductor
from accel.conductor.inbox import Inbox
from accel.conductor.placement_sync import PlacementSync
from accel.db import database
from accel.ledger.sharing.holds import HoldKeeper
from accel.ledger.sharing.queue_server import QueueServer
from accel.ledger.transaction import Ledger
from accel.model.messages import MessageTransport
from accel.model.sharing.holding_back import QueueOptions
from accel.openstack import cloud
from accel.rpc import notifications

LOG = log.getLogger(__name__)
TICK = 0.5
THREADS = 4
PRUNE_INTERVAL = 3600

PeriodicTask = tuple[float, Callable[[], None]]
"""Seconds between runs, and the step."""


def list_periodic_tasks(conf: cfg.ConfigOpts, ledger: Ledger) -> dict[str, PeriodicTask]:
    """Return the conductor's periodic tasks by name, apart from sending orders.

    Each runs on its own thread, so an outage of another service stalls only one.
    """
    services, period = cloud.connect(conf), conf.periodic_interval
    tasks: dict[str, PeriodicTask] = {}
    tasks["hosts"] = 2, partial(periodic_tasks.update_host_liveness, ledger)
    tasks["leases"] = TICK, partial(periodic_tasks.expire_leases, ledger)
    read_grants = services.placement.allocations if services.placement else None
    tasks["queue"] = TICK / 2, QueueServer(ledger, read_grants).run
    tasks["holds"] = TICK / 2, HoldKeeper(ledger, QueueOptions(**conf.queue)).run
    tasks["outbox"] = period, partial(periodic_tasks.trim_notifications, ledger)
    longest = timedelta(seconds=max(services.supply.drain_time, services.supply.hold_time))
    tasks["assignments"] = period, partial(periodic_tasks.repair_assignment_times, ledger, longest)
    if conf.retention_days:
        retention = timedelta(days=conf.retention_days)
        prune = partial(periodic_tasks.delete_old_records, ledger, retention)
        tasks["pruning"] = PRUNE_INTERVAL, prune
    if conf.unbound_expiry:
        age = timedelta(seconds=conf.unbound_expiry)
        tasks["expiry"] = period, partial(periodic_tasks.expire_requests, ledger, age)
    if services.placement:
        placement_sync = PlacementSync(
            ledger,
            services.placement,
            services.supply,
            partial(nova_version_check.check_nova_version, ledger, services),
            include_unmanaged=services.publishes_unmanaged,
        )
        tasks["sweep"] = period, placement_sync.sweep
        tasks["publish"] = TICK, placement_sync.publish
    if services.nova:
        expiry = timedelta(seconds=conf.nova.event_expiry)
        send_events = partial(outbox_sender.send_nova_events, ledger, services.nova, expiry)
        tasks["events"] = TICK, send_events
    if services.nova and services.placement and conf.nova.orphan_grace:
        grace = timedelta(seconds=conf.nova.orphan_grace)
        cleaner = periodic_tasks.OrphanCleaner(ledger, services.nova, services.placement, grace)
        tasks["orphans"] = period, cleaner.check_next_batch
    if notify := notifications.make_notifier(conf):
        tasks["notifications"] = TICK, partial(outbox_sender.send_notifications, ledger, notify)
    return tasks


def start(
    conf: cfg.ConfigOpts, stack: ExitStack, ledger: Ledger, transport: MessageTransport
) -> Inbox:
    """Start the conductor's periodic threads, and return the inbox for agents' messages."""
    timeout = timedelta(seconds=conf.bind_timeout)
    nova_event_due = threading.Event()
    conductor = Conductor(ledger, transport, timeout, nova_event_due.set)
    tasks = {"dispatch": (TICK, conductor.tick), **list_periodic_tasks(conf, ledger)}
    for name, (seconds, step) in tasks.items():
        sooner = nova_event_due if name == "events" else None
        periodic.run_periodically(stack, name, seconds, step, sooner)
    return stack.enter_context(closing(Inbox(conductor, THREADS)))


def _start(conf: cfg.ConfigOpts, stack: ExitStack) -> None:
    """Start `accel-conductor` on the message broker."""
    from accel.rpc import amqp

    transport = stack.enter_context(closing(amqp.AmqpTransport(conf)))
    ledger = open_ledger(conf, stack, transport)
    store_counters_periodically(stack, ledger)
    inbox = start(conf, stack, ledger, transport)
    for topic in (amqp.ROUTINE, amqp.CONDUCTOR):
        stack.enter_context(transport.listening(topic, inbox.put))
    LOG.info("The conductor has started")


def main() -> None:
    launcher.run("accel-conductor", _start, register=database.register_options)
