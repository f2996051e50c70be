"""accel-manage import-cyborg"""

import logging
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import sqlalchemy as sa
from oslo_config import cfg

from accel.cmd.service.ledger_setup import open_ledger
from accel.conf import loading
from accel.db import database, schema
from accel.ledger import transaction
from accel.ledger.admin import cyborg_import
from accel.openstack import cyborg_database

INCONSISTENT = 3


def run(conf: cfg.ConfigOpts) -> None:
    # The summary says it all, and the ledger would log a line for each record.
    logging.getLogger(transaction.__name__).setLevel(logging.WARNING)
    estate, dry = cyborg_database.read_snapshot(conf.command.source), conf.command.dry_run
    with ExitStack() as stack:
        if dry and not _has_tables(conf):
            # A rehearsal must not even create the tables.
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            conf.set_override(
                "connection", loading.escape_dollars(f"sqlite:///{scratch}/db"), "database"
            )
            schema.upgrade(database.connect(conf))
        ledger = open_ledger(conf, stack, None, upgrade=not dry)
        summary = (ledger.dry_run if dry else ledger.write)(cyborg_import.import_snapshot, estate)

    verb = "would be imported" if dry else "imported"
    for kind in {**summary.new, **summary.earlier}:
        print(f"{kind}: {summary.new[kind]} {verb}, {summary.earlier[kind]} imported earlier")
    if not summary.new and not summary.earlier:
        print("Cyborg's database holds nothing to import.")
    problems = [*estate.problems, *summary.problems]
    for label, lines in (("Note", estate.notes), ("Problem", problems)):
        for line in lines:
            print(f"{label}: {line if line.isprintable() else ascii(line)}")
    if problems:
        sys.exit(INCONSISTENT)


def _has_tables(conf: cfg.ConfigOpts) -> bool:
    # Connecting would create an SQLite file. It also explains a bad URL.
    with suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(conf.database.connection or "")
        if url.get_backend_name() == "sqlite" and url.database and not Path(url.database).exists():
            return False
    return schema.current_version(database.connect(conf)) is not None
