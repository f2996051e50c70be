"""The real API, ledger, conductor, agents and drivers, with the test deciding what runs when."""

import json
from collections import deque
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta

import sqlalchemy as sa
from oslo_config import cfg

from accel.cmd import agent, all_in_one, api, conductor
from accel.cmd.service.ledger_setup import open_ledger
from accel.conductor.conductor import Conductor
from accel.db import tables
from accel.rpc import wire
from tests.support.api import Api
from tests.support.hardware import SimulatedHardware

CONFIG = """
[api]
auth_strategy = noauth
[agent]
enabled_drivers = mdev_driver, intel_fpga_driver, fake_driver
"""


class Rig:
    """A whole deployment in one thread. The rig is its clock and its message transport."""

    def __init__(self, directory, database_url=None, config=""):
        self.directory = directory
        self.bitstreams = directory / "bitstreams"
        self.seconds = 0.0
        self.messages = deque()
        self.sent = []
        self.jobs = deque()
        self.lose = lambda message: False
        self.agents, self.hardware, self._stacks = {}, {}, {}
        self.config = directory / "accel.conf"
        self.config.write_text(CONFIG + config)
        self.stack = ExitStack()

        conf = self.conf("controller")
        if database_url:
            conf.set_override("connection", database_url, "database")
        self.ledger = open_ledger(conf, self.stack, self, upgrade=True)
        self.ledger.clock = lambda: datetime(2030, 1, 1) + timedelta(seconds=self.seconds)
        self.conductor = Conductor(self.ledger, self, timedelta(seconds=conf.bind_timeout))
        self.ledger.timekeeping.uptime = lambda: self.seconds
        self.conductor.tick()
        self.duties = conductor.list_periodic_tasks(conf, self.ledger)
        self.api = Api(api.application(conf, self.ledger))

    def run(self, *duties):
        """Run the conductor's periodic tasks with these names, once each."""
        for name in duties:
            self.duties[name][1]()

    def conf(self, host):
        conf = cfg.ConfigOpts()
        all_in_one.configure(conf, self.directory, [self.config], simulate=True)
        conf.set_override("host", host)
        return conf

    def close(self):
        for host in list(self.agents):
            self.stop_agent(host)
        self.stack.close()

    def start_agent(self, host="one", machine=None):
        self.hardware[host] = SimulatedHardware(self.directory, host, machine)
        self._stacks[host] = stack = ExitStack()
        self.agents[host], self.reload = agent.build(
            self.conf(host), stack, self, lambda: self.seconds, self.jobs.append
        )
        self.agents[host].tick()
        self.settle()

    def stop_agent(self, host="one"):
        del self.agents[host]
        self.jobs.clear()
        self._stacks.pop(host).close()

    def to_conductor(self, message):
        self.to_agent(None, message)

    def to_agent(self, host, message):
        self.sent.append(message)
        if not self.lose(message):
            self.messages.append((host, json.dumps(wire.encode(message))))

    def deliver(self):
        """Deliver the queued messages, without running the agents' driver jobs."""
        while self.messages:
            host, text = self.messages.popleft()
            if receiver := self.agents.get(host) if host else self.conductor:
                receiver.receive(wire.decode(**json.loads(text)))

    def settle(self):
        """Run until nothing more can happen without time passing."""
        self.deliver()
        while self.jobs:
            self.jobs.popleft()()
            self.deliver()

    def advance(self, seconds, step=1):
        """Move the clock forward in steps, ticking every agent and the conductor."""
        for _ in range(0, seconds, step):
            self.seconds += step
            for each in (*self.agents.values(), self.conductor):
                each.tick()
                self.settle()

    @contextmanager
    def losing(self, *kinds):
        """Drop messages of these classes during the block."""
        self.lose = lambda message: isinstance(message, kinds)
        yield
        self.lose = lambda message: False

    def bind(self, *groups, on=None, expect="Bound", **fields):
        """Bind, let the agent work, and return the binding."""
        if on:
            fields["deployable_uuid"] = self.api.deployable(on)["uuid"]
        reply = self.api.try_bind(*groups, **fields)
        assert reply.status == 202, reply.body
        self.settle()
        binding = self.api.binding(reply.json)
        assert binding["state"] == expect, binding["fault"]
        return binding

    def release(self, binding):
        self.api.release(binding)
        self.settle()

    def van(self, binding):
        """Return the binding's first VAN, as the API shows it now."""
        return self.api.get(f"/v2/vans/{binding['vans'][0]['uuid']}")

    def dump(self):
        """Return every row of the database, as a backup for `restore`."""
        with self.ledger.database.reading() as connection:
            return {
                table: connection.execute(table.select().order_by(table.c.id)).mappings().all()
                for table in tables.metadata.sorted_tables
            }

    def restore(self, dump):
        with self.ledger.database.engine.begin() as connection:
            for table in reversed(dump):
                connection.execute(table.delete())
            for table, rows in dump.items():
                if rows:
                    connection.execute(table.insert(), [dict(row) for row in rows])

    @contextmanager
    def statements(self):
        """Yield a list that collects the SQL statements of the block."""
        seen = []

        def note(_connection, _cursor, statement, *_rest):
            if not statement.startswith("BEGIN"):
                seen.append(statement)

        sa.event.listen(self.ledger.database.engine, "before_cursor_execute", note)
        yield seen
        sa.event.remove(self.ledger.database.engine, "before_cursor_execute", note)
