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
from accel.ledger.transaction import Ledger
from accel.model.messages import MessageTransport
from accel.openstack import cloud
from accel.rpc import notifications

LOG = log.getLogger(__name__)
TICK = 0.5
THREADS = 4
PRUNING = 3600

PeriodicTask = tuple[float, Callable[[], None]]
"""Seconds between runs, and the step."""


def list_periodic_tasks(conf: cfg.ConfigOpts, ledger: Ledger) -> dict[str, PeriodicTask]:
    """The periodic work beside dispatch. Each has its own thread, so an outage stalls only one."""
    others, period = cloud.connect(conf), conf.periodic_interval
    found: dict[str, PeriodicTask] = {
        "hosts": (2, partial(periodic_tasks.update_host_liveness, ledger))
    }
    found["outbox"] = period, partial(periodic_tasks.trim_notifications, ledger)
    longest = timedelta(seconds=max(others.supply.drain_time, others.supply.hold_time))
    found["listings"] = period, partial(periodic_tasks.repair_assignment_times, ledger, longest)
    if conf.retention_days:
        retention = timedelta(days=conf.retention_days)
        found["pruning"] = PRUNING, partial(periodic_tasks.delete_old_records, ledger, retention)
    if conf.unbound_expiry:
        age = timedelta(seconds=conf.unbound_expiry)
        found["expiry"] = period, partial(periodic_tasks.expire_requests, ledger, age)
    if others.placement:
        publisher = PlacementSync(
            ledger,
            others.placement,
            others.supply,
            partial(nova_version_check.check_nova_version, ledger, others),
            unmanaged_too=others.publishes_unmanaged,
        )
        found |= {"sweep": (period, publisher.sweep), "publish": (TICK, publisher.publish)}
    if others.nova:
        expiry = timedelta(seconds=conf.nova.event_expiry)
        found["events"] = TICK, partial(outbox_sender.send_nova_events, ledger, others.nova, expiry)
    if others.nova and others.placement and conf.nova.orphan_grace:
        grace = timedelta(seconds=conf.nova.orphan_grace)
        found["orphans"] = (
            period,
            periodic_tasks.OrphanCleaner(
                ledger, others.nova, others.placement, grace
            ).check_next_batch,
        )
    if notify := notifications.make_notifier(conf):
        found["notifications"] = TICK, partial(outbox_sender.send_notifications, ledger, notify)
    return found


def start(conf: cfg.ConfigOpts, stack: ExitStack, ledger: Ledger, post: MessageTransport) -> Inbox:
    timeout = timedelta(seconds=conf.bind_timeout)
    news = threading.Event()
    conductor = Conductor(ledger, post, timeout, news.set)
    for name, (seconds, step) in {
        "dispatch": (TICK, conductor.tick),
        **list_periodic_tasks(conf, ledger),
    }.items():
        periodic.run_periodically(
            stack, name, seconds, step, sooner=news if name == "events" else None
        )
    return stack.enter_context(closing(Inbox(conductor, THREADS)))


def _start(conf: cfg.ConfigOpts, stack: ExitStack) -> None:
    from accel.rpc import amqp

    post = stack.enter_context(closing(amqp.AmqpTransport(conf)))
    ledger = open_ledger(conf, stack, post)
    store_counters_periodically(stack, ledger)
    inbox = start(conf, stack, ledger, post)
    for topic in (amqp.ROUTINE, amqp.CONDUCTOR):
        stack.enter_context(post.listening(topic, inbox.put))
    LOG.info("The conductor has started")


def main() -> None:
    launcher.run("accel-conductor", _start, register=database.register_options)
