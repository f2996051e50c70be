"""accel-api"""

from contextlib import ExitStack, closing
from wsgiref.types import WSGIApplication

from oslo_config import cfg
from oslo_log import log

from accel.api.app import make_app
from accel.api.http.server import Server
from accel.cmd.service import launcher
from accel.cmd.service.ledger_setup import open_ledger, store_counters_periodically
from accel.db import database
from accel.ledger.transaction import Ledger
from accel.openstack import cloud

LOG = log.getLogger(__name__)


def application(conf: cfg.ConfigOpts, ledger: Ledger) -> WSGIApplication:
    """Return the API's WSGI application on an open ledger."""
    return make_app(conf, ledger, cloud.connect(conf))


def connected_application(conf: cfg.ConfigOpts, stack: ExitStack) -> WSGIApplication:
    """Connect to the broker and the database, and return the API's WSGI application."""
    from accel.rpc.amqp import AmqpTransport

    transport = stack.enter_context(closing(AmqpTransport(conf)))
    ledger = open_ledger(conf, stack, transport)
    store_counters_periodically(stack, ledger)
    return application(conf, ledger)


def _start(conf: cfg.ConfigOpts, stack: ExitStack) -> None:
    """Start one API worker's HTTP server."""
    server = stack.enter_context(closing(Server(conf, connected_application(conf, stack))))
    LOG.info("Listening on %s", server.url)


def main() -> None:
    launcher.run(
        "accel-api",
        _start,
        register=database.register_options,
        workers=lambda conf: int(conf.api.api_workers),
    )
