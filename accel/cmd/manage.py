"""accel-manage"""

import sys
from contextlib import ExitStack
from typing import Any

from oslo_config import cfg

from accel.cmd import import_cyborg
from accel.cmd.service import launcher
from accel.cmd.service.ledger_setup import open_ledger
from accel.conf import loading
from accel.db import database, schema


def _upgrade(conf: cfg.ConfigOpts) -> None:
    with ExitStack() as stack:
        ledger = open_ledger(conf, stack, None, upgrade=True)
        print(f"The database has schema {schema.current_version(ledger.database)}.")


def _version(conf: cfg.ConfigOpts) -> None:
    print(schema.current_version(database.connect(conf)) or "none")


def _add_commands(commands: Any) -> None:
    commands.required = True
    db = commands.add_parser("db", help="Manage the database.")
    actions = db.add_subparsers(dest="action", required=True)
    actions.add_parser("upgrade", help="Create or upgrade the tables.").set_defaults(run=_upgrade)
    actions.add_parser("version", help="Print the schema's version.").set_defaults(run=_version)
    taking = commands.add_parser("import-cyborg", help="Take over what Cyborg manages.")
    taking.add_argument(
        "--from", dest="source", required=True, metavar="DB_URL", help="Its database."
    )
    taking.add_argument("--dry-run", action="store_true", help="Report, and change nothing.")
    taking.set_defaults(run=import_cyborg.run)


def main() -> None:
    conf = loading.new()
    database.register_options(conf)
    conf.register_cli_opt(cfg.SubCommandOpt("command", title="Commands", handler=_add_commands))
    conf.set_default("use_stderr", True)  # Scripts read what it prints.
    with launcher.exit_on_error("accel-manage"):
        loading.parse(conf, sys.argv[1:])
        launcher.start_logging(conf)
        conf.command.run(conf)
