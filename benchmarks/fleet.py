"""A simulated fleet, which talks to the real conductor through the real broker.

Three simulated hosts of 8 devices are reported, half filled and published, and then copied in SQL,
into Placement too. For one minute each copy sends a heartbeat. Reports cause no calls to Placement;
those that are counted come from the periodic sweep.

On two AMD EPYC cores, the client's slowest cycle took 0.2 s, and 0.4 s while 1,000 new agents sent
their first reports. 552 of the new hosts were recorded in those 40 s.
"""

import threading
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import sqlalchemy as sa

from accel.conf import loading
from accel.db import tables
from accel.db.server_clock import utc_now
from accel.model.messages import Heartbeat, Report
from accel.rpc.amqp import AmqpTransport
from benchmarks import cycles
from benchmarks.deployments import Accel
from tests.support import fleet
from tests.support.rig import Rig

MINUTE = 60
OPTIONS = "[DEFAULT]\nheartbeat_interval = 60\nhost_timeout = 600\n"
DRIVERS = "[agent]\nenabled_drivers = mdev_driver, intel_fpga_driver\n"
# Through its API, Placement would take hours to fill. Copies need no inventories here.
PROVIDERS = """
INSERT INTO {p}.resource_providers (id, uuid, name, generation, root_provider_id)
    SELECT 100000 + id, uuid, node, 1, 100000 + id FROM {a}.accel_hosts WHERE name LIKE '1%';
INSERT INTO {p}.resource_provider_traits (resource_provider_id, trait_id)
    SELECT r.id, t.id FROM {p}.resource_providers r JOIN {p}.traits t
    WHERE r.parent_provider_id IS NULL AND t.name = 'COMPUTE_NODE';
INSERT INTO {p}.resource_providers (uuid, name, generation, root_provider_id, parent_provider_id)
    SELECT d.rp_uuid, d.name, d.provider_generation, 100000 + c.host_id, 100000 + c.host_id
    FROM {a}.accel_deployables d JOIN {a}.accel_devices c ON c.id = d.device_id
    WHERE d.name LIKE '1%'
"""


@dataclass
class ConductorLoad:
    """What the conductor does in a minute in which each host reports once."""

    hosts: int
    cores: float
    statements: int
    placement_calls: int


class Fleet:
    def __init__(self, stack, infra, size):
        self.infra = infra
        self.accel = Accel(stack, infra, "_fleet", OPTIONS + infra.clients_config())
        self._fill(size)
        self.accel.start()
        conf = loading.new()
        loading.parse(conf, [f"--config-file={self.accel.config}"], search=False)
        self.post = stack.enter_context(closing(AmqpTransport(conf)))

    def minute(self):
        accel, infra = self.accel, self.infra

        def used():
            return accel.cpu("conductor"), accel.statements(), infra.placement_calls()

        since, before, began = utc_now(), used(), time.monotonic()
        for number, beat in enumerate(self._beats):
            time.sleep(max(0, began + MINUTE * number / len(self._beats) - time.monotonic()))
            self.post.to_conductor(beat)
        while self._count(f"name LIKE '1%' AND seen_at >= '{since}'") < len(self._beats):
            assert time.monotonic() < began + 5 * MINUTE, "The conductor has fallen behind."
            time.sleep(0.5)
        cpu, statements, calls = (now - then for now, then in zip(used(), before, strict=True))
        return ConductorLoad(len(self._beats), cpu / MINUTE, statements, calls)

    def work_the_api(self):
        """Binds that accel places, and the lists that operators ask for."""
        api = self.accel.api
        for groups, _ in fleet.PROFILES.values():
            if any("resources:FPGA" in group for group in groups):
                continue  # There is no Glance.
            name = api.profile(*groups)
            api.get(f"/v2/candidates?device_profile_name={name}")
            if (reply := api.try_bind(device_profile_name=name)).status == 202:
                api.release(reply.json)
        for name in ("hosts", "devices", "deployables", "vans") * 2:
            api.all(name)

    def cycles(self, seconds):
        """One client's binds, on the two real agents."""
        providers = self.infra.sql(
            f"SELECT rp_uuid, name FROM {self._database}.accel_deployables "
            "WHERE name LIKE '%FakeDevice'"
        )
        named = [f"--provider={uuid}={name.rpartition('_')[0]}" for uuid, name in providers]
        return cycles.arqload(
            self.accel, "lifecycle", f"--seconds={seconds}", "--count=100000", *named
        )

    def storm(self, agents, seconds):
        """Binds while new agents all send their first reports; and the hosts recorded meanwhile."""
        reports = [self._first_report(f"new{number}") for number in range(agents)]
        stop = threading.Event()

        def start_all():
            for report in reports:
                self.post.to_conductor(report)
            while not stop.wait(3):  # As an agent does until the conductor confirms its state.
                for report in reports:
                    self.post.to_conductor(Heartbeat(report.host, "", wants_answer=True))

        with ExitStack() as stack:
            (agents_thread := threading.Thread(target=start_all)).start()
            stack.callback(agents_thread.join)
            stack.callback(stop.set)
            return self.cycles(seconds), self._count("name LIKE 'new%'")

    def _first_report(self, host):
        def renamed(each):
            parts = tuple(replace(d, name=f"{host}-{d.name}") for d in each.device.deployables)
            return replace(each, device=replace(each.device, deployables=parts))

        devices = tuple(map(renamed, self._template.devices))
        return replace(self._template, host=host, node=host, devices=devices)

    def _count(self, condition):
        query = f"SELECT count(*) FROM {self._database}.accel_hosts WHERE {condition}"
        return self.infra.sql(query)[0][0]

    def _fill(self, size):
        """Three hosts are really reported, half filled and published; the database copies them."""
        infra, url = self.infra, self.accel.database_url
        self._database = sa.make_url(url).database
        (directory := infra.directory / "fleet").mkdir()
        with closing(Rig(directory, url, DRIVERS + infra.clients_config())) as rig:
            rig.ledger.clock = utc_now
            for name, cards in fleet.TEMPLATES.items():
                infra.add_compute_node(name)
                rig.start_agent(name, fleet.machine(*cards))
                rig.bind(*fleet.HELD["half full"][name], hostname=name)
            rig.run("sweep", "publish", "publish")
            self._template = next(each for each in rig.sent if isinstance(each, Report))
            fleet.copy(rig, -(-size // len(fleet.TEMPLATES)))
            hosts = tables.hosts.c
            with rig.ledger.database.reading() as connection:
                copies = sa.select(hosts.name, hosts.digest).where(hosts.name.startswith("1"))
                self._beats = [Heartbeat(*row) for row in connection.execute(copies)]
        for statement in PROVIDERS.format(a=self._database, p="bench_placement").split(";"):
            infra.sql(statement)
