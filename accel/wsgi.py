"""`accel.wsgi:application`, for other WSGI servers. Import it in each worker, after forking.

It reads the file that ACCEL_CONFIG_FILE names, or else /etc/accel/accel.conf.
"""

import atexit
import os
from contextlib import ExitStack
from wsgiref.types import WSGIApplication

from accel.cmd import api
from accel.cmd.service import launcher
from accel.conf import loading
from accel.db import database


def _load() -> WSGIApplication:
    """Read the configuration, connect to the database and the broker, and build the API."""
    conf = loading.new()
    database.register_options(conf)
    file = os.environ.get("ACCEL_CONFIG_FILE")
    loading.parse(conf, ["--config-file", file] if file else [])
    launcher.start_logging(conf)
    stack = ExitStack()
    atexit.register(stack.close)
    return api.connected_application(conf, stack)


application = _load()
