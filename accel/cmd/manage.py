"""accel-manage"""

import argparse
import logging
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from oslo_config import cfg

from accel.cmd.service import launcher
from accel.cmd.service.ledger_setup import open_ledger
from accel.conf import loading
from accel.db import database, schema
from accel.ledger import transaction
from accel.ledger.admin import cyborg_import, index_rebuild
from accel.openstack import cyborg_database

INCONSISTENT = 3
"""The exit status of an import that met problems."""
IMPORT_HELP = """\
The import takes device profiles, devices, deployables, attributes and requests, and creates
accel's tables if need be. It can be repeated, but takes no record twice, even one that has since
changed in Cyborg or been deleted in accel. A device is `missing` until its agent reports it.

problems, and what to do:
  A profile is unreadable          Repair it, and import again. Its requests are left out too.
  It serves no new requests        Make a valid profile, and name that in the flavors.
  accel has one of that name/UUID  Delete accel's, and import again.
  A device has no PCI address      Remove its servers before the switch.
  A request has no group/instance  Nothing, unless a server needs it: repair it, and import again.
  A request is imported as failed  Its server will not start. Shelve it under Cyborg and unshelve it
                                   under accel, or after the switch replace it.
  A handle has no single owner     `accel van adopt` it for its server, or once no guest uses it,
                                   `accel release --van UUID`.
  A handle or deployable differs   Import into an empty database, before any agent starts.
  An attribute is too long         Add a shorter one.

exit status:
  0  Everything was imported, or would be.
  1  Nothing was imported, because a database or the configuration is unusable.
  2  Bad usage.
  3  There are problems. The rest was imported, or would be.
"""


def _upgrade_schema(conf: cfg.ConfigOpts) -> None:
    with ExitStack() as stack:
        ledger = open_ledger(conf, stack, None, upgrade=True)
        print(f"The database has schema {schema.current_version(ledger.database)}.")


def _print_version(conf: cfg.ConfigOpts) -> None:
    print(schema.current_version(database.connect(conf)) or "none")


def _reindex(conf: cfg.ConfigOpts) -> None:
    with ExitStack() as stack:
        count = index_rebuild.rebuild_indexes(open_ledger(conf, stack, None))
    print(f"Deployables reindexed: {count}.")


def _import_cyborg(conf: cfg.ConfigOpts) -> None:
    """Import Cyborg's database and print a summary. Exit with status 3 if there were problems."""
    # The summary says it all, and the ledger would log a line for each record.
    logging.getLogger(transaction.__name__).setLevel(logging.WARNING)
    snapshot, dry_run = cyborg_database.read_snapshot(conf.command.source), conf.command.dry_run
    with ExitStack() as stack:
        if dry_run and not _has_tables(conf):
            # A dry run must not even create the tables.
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            url = loading.escape_dollars(f"sqlite:///{scratch}/db")
            conf.set_override("connection", url, "database")
            schema.upgrade(database.connect(conf))
        ledger = open_ledger(conf, stack, None, upgrade=not dry_run)
        run = ledger.dry_run if dry_run else ledger.write
        summary = run(cyborg_import.import_snapshot, snapshot)

    verb = "would be imported" if dry_run else "imported"
    for kind in {**summary.new, **summary.earlier}:
        print(f"{kind}: {summary.new[kind]} {verb}, {summary.earlier[kind]} imported earlier")
    if not summary.new and not summary.earlier:
        print("Cyborg's database holds nothing to import.")
    problems = [*snapshot.problems, *summary.problems]
    for label, lines in (("Note", snapshot.notes), ("Problem", problems)):
        for line in lines:
            print(f"{label}: {line if line.isprintable() else ascii(line)}")
    if problems:
        sys.exit(INCONSISTENT)


def _has_tables(conf: cfg.ConfigOpts) -> bool:
    """Return whether accel's database has a schema, without creating an SQLite file."""
    # A bad URL is left to `connect`, which explains it.
    with suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(conf.database.connection or "")
        if url.get_backend_name() == "sqlite" and url.database and not Path(url.database).exists():
            return False
    return schema.current_version(database.connect(conf)) is not None


def _add_commands(commands: Any) -> None:
    commands.required = True
    db = commands.add_parser("db", help="Manage the database.")
    actions = db.add_subparsers(dest="action", required=True)
    actions.add_parser("upgrade", help="Create or upgrade the tables.").set_defaults(
        run=_upgrade_schema
    )
    actions.add_parser("version", help="Print the schema's version.").set_defaults(
        run=_print_version
    )
    actions.add_parser("reindex", help="Rebuild the capacity indexes.").set_defaults(run=_reindex)
    importer = commands.add_parser(
        "import-cyborg",
        help="Take over what Cyborg manages.",
        epilog=IMPORT_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    importer.add_argument(
        "--from", dest="source", required=True, metavar="DB_URL", help="Its database."
    )
    importer.add_argument("--dry-run", action="store_true", help="Report, and change nothing.")
    importer.set_defaults(run=_import_cyborg)


def main() -> None:
    conf = loading.new()
    database.register_options(conf)
    conf.register_cli_opt(cfg.SubCommandOpt("command", title="Commands", handler=_add_commands))
    conf.set_default("use_stderr", True)  # Scripts read what it prints.
    with launcher.exit_on_error("accel-manage"):
        loading.parse(conf, sys.argv[1:])
        launcher.start_logging(conf)
        conf.command.run(conf)
