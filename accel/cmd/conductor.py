"""accel-conductor"""

from contextlib import ExitStack, closing
from datetime import timedelta

from oslo_config import cfg
from oslo_log import log

from accel.cmd import running
from accel.cmd.storage import open_ledger
from accel.conductor.conductor import Conductor
from accel.conductor.inbox import Inbox
from accel.db import database
from accel.ledger.transaction import Ledger
from accel.model.messages import Post

LOG = log.getLogger(__name__)
TICK = 0.5
THREADS = 4


def start(conf: cfg.ConfigOpts, stack: ExitStack, ledger: Ledger, post: Post) -> Inbox:
    conductor = Conductor(ledger, post, timedelta(seconds=conf.bind_timeout))
    running.every(stack, TICK, conductor.tick)
    return stack.enter_context(closing(Inbox(conductor.receive, THREADS)))


def _start(conf: cfg.ConfigOpts, stack: ExitStack) -> None:
    from accel.rpc import amqp

    post = stack.enter_context(closing(amqp.AmqpPost(conf)))
    inbox = start(conf, stack, open_ledger(conf, stack, post), post)
    post.listen(amqp.CONDUCTOR, inbox.put)
    LOG.info("The conductor has started")


def main() -> None:
    running.run("accel-conductor", _start, register=database.register_options)
