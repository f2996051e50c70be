"""Opens the ledger for a service."""

from contextlib import ExitStack
from datetime import timedelta
from functools import partial

from oslo_config import cfg

from accel.cmd.service import periodic
from accel.db import database, schema, server_clock, timeouts
from accel.ledger import fpga_memory
from accel.ledger.admin import index_rebuild, usage_backfill
from accel.ledger.reporting import metrics
from accel.ledger.transaction import Ledger
from accel.model.messages import MessageTransport
from accel.rpc import notifications
from accel.rpc.send_queue import SendQueue

COUNTER_FLUSH_INTERVAL = 5


def open_ledger(
    conf: cfg.ConfigOpts,
    stack: ExitStack,
    transport: MessageTransport | None,
    *,
    upgrade: bool = False,
    takeover_wait: timedelta | None = None,
) -> Ledger:
    """Connect to the database, upgrade or check its schema, and return the ledger."""
    opened = database.connect(conf)
    stack.callback(opened.engine.dispose)
    if upgrade:
        schema.upgrade(opened)
    else:
        schema.require_current(opened)
    if transport:  # A service, as opposed to a command.
        timeouts.set_timeouts(opened.engine, conf.database_timeout)
    if takeover_wait is None:
        # Longer than between two heartbeats, and than an agent takes to reconnect to the broker.
        takeover_wait = timedelta(seconds=max(1.2 * conf.heartbeat_interval, 5))
    on_server = opened.engine.dialect.name != "sqlite"
    ledger = Ledger(
        opened,
        transport,
        timedelta(seconds=conf.host_timeout),
        notifies=notifications.make_notifier(conf) is not None,
        clock=server_clock.ServerClock(opened.engine) if on_server else server_clock.utc_now,
        takeover_wait=takeover_wait,
    )
    if upgrade:
        fpga_memory.backfill_last_projects(ledger)
    if upgrade or transport:  # A service too, in case the upgrade was interrupted.
        index_rebuild.index_missing_deployables(ledger)
        usage_backfill.start_missing_usage(ledger)
    return ledger


def store_counters_periodically(stack: ExitStack, ledger: Ledger) -> None:
    """Store this process's metric counters every few seconds, and once more at shutdown."""
    store = partial(metrics.flush_counters, ledger)
    # On a thread, so that a database that hangs does not hold up the end.
    last = SendQueue("last counters")
    stack.callback(last.close)
    stack.callback(last.put, store)
    periodic.run_periodically(stack, "counters", COUNTER_FLUSH_INTERVAL, store)
