"""What all the seeds of one process share, because it is slow to build."""

import logging
import random
import shutil
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from unittest.mock import patch

from oslo_config import cfg

from accel.agent import blank_bitstreams, driver_loader
from accel.api.app import make_app
from accel.bitstreams.directory import Directory
from accel.cmd import all_in_one, conductor
from accel.cmd.service.ledger_setup import open_ledger
from accel.conductor.conductor import Conductor
from accel.openstack import cloud
from accel.sim import bitstreams
from tests.simulation import cards
from tests.simulation.database import InterleavedDatabase
from tests.simulation.scheduler import Scheduler, TaskLocal
from tests.support.api import Api

CONFIG = """
[api]
auth_strategy = noauth
[queue]
hold_time = 100
[nvme]
device_spec = {"vendor_id": "1b36"}
[pci]
passthrough_whitelist = {"vendor_id": "1234", "product_id": "11e8"}
"""


class Bitstreams(Directory):
    """One of them is a tenant's, as in Glance."""

    def find(self, query, caller=None):
        found = super().find(query, caller)
        return tuple(replace(each, public=each.id != cards.PRIVATE) for each in found)


class UnexpectedErrors(logging.Handler):
    """The services log the errors that they did not expect, and go on."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.errors = []

    def emit(self, record):
        if record.exc_info and not isinstance(record.exc_info[1], OSError):
            self.errors.append(record.exc_info[1])


class SharedServices(ExitStack):
    def __enter__(self):
        memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir=memory)))
        (self.directory / "accel.conf").write_text(CONFIG)
        self.conf = self._conf("controller")
        self.scheduler, self._slept, self._uuids = Scheduler(0), 0.0, random.Random(0)
        self._start_services()
        self._host_confs = {}
        self.unexpected = UnexpectedErrors()
        self.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.WARNING)
        for target, stand_in in {
            "logging.root.handlers": [self.unexpected],
            "pecan.core.state": TaskLocal(),
            "uuid.uuid4": lambda: uuid.UUID(int=self._uuids.getrandbits(128), version=4),
            "time.sleep": self._sleep,
            "time.monotonic": lambda: self.scheduler.seconds + self._slept,
        }.items():
            self.enter_context(patch(target, stand_in))
        for name, groups in cards.PROFILES.items():
            self.api.expect(201, "POST", "/v2/device_profiles", [{"name": name, "groups": groups}])
        self._empty = self.database.backup()
        return self

    def reset(self, seed, scheduler, post):
        self.scheduler = self.database.scheduler = scheduler
        self._slept, self._uuids = 0.0, random.Random(f"uuids {seed}")
        self.to_conductor, self.to_agent = post.to_conductor, post.to_agent
        self.database.restore(self._empty)
        self.database.on_commit = None
        self.ledger.timekeeping.__init__(uptime=lambda: scheduler.seconds)
        self.unexpected.errors.clear()
        shutil.rmtree(self.directory / "agents", ignore_errors=True)

    def drivers(self, hostname, names, port):
        if hostname not in self._host_confs:
            conf = self._conf(hostname)
            loaded = driver_loader.load(cards.DRIVERS, port, conf)
            self._host_confs[hostname] = conf, {name: type(d) for name, d in loaded.items()}
        conf, classes = self._host_confs[hostname]
        return {name: classes[name](port, conf) for name in names}

    def to_conductor(self, message):
        """The services' transport, which `reset` connects to each seed's network."""

    to_agent = to_conductor

    def _start_services(self):
        conf, images = self.conf, self.directory / "bitstreams"
        images.mkdir()
        for name, contexts in {**cards.IMAGES, "blank": 1, "wipe": 1}.items():
            (images / f"{name}.gbs").write_bytes(bitstreams.build(name, contexts))
        self.bitstreams = Bitstreams(images)
        blank, wipe = (
            blank_bitstreams.copy_blanks(
                [f"{images}/{n}.gbs"], self.directory / n, wipes=n == "wipe"
            )
            for n in ("blank", "wipe")
        )
        self.blanks = [blank_bitstreams.BlankSettings(each, waived=True) for each in ({}, blank)]
        self.blanks += [blank_bitstreams.BlankSettings(each) for each in ({}, blank, wipe, wipe)]

        self.ledger = ledger = open_ledger(conf, self, self, upgrade=True)
        ledger.database = self.database = InterleavedDatabase(ledger.database.engine)
        self.callback(self.database.close)
        self.database.scheduler = self.scheduler
        ledger.clock = lambda: datetime(2030, 1, 1) + timedelta(seconds=self.scheduler.seconds)
        self.conductor = Conductor(ledger, self, timedelta(seconds=conf.bind_timeout))
        self.duties = conductor.list_periodic_tasks(conf, ledger)
        others = replace(cloud.connect(conf), bitstreams=self.bitstreams)
        self.api = Api(make_app(conf, ledger, others))

    def _conf(self, host):
        conf = cfg.ConfigOpts()
        all_in_one.configure(conf, self.directory, [self.directory / "accel.conf"])
        conf.set_override("host", host)
        return conf

    def _sleep(self, seconds):
        self._slept += seconds
        self.scheduler.pause()
