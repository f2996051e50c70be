"""Runs a service's process: configuration, logging, signals and shutdown."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from oslo_config import cfg
from oslo_log import log
from oslo_utils.importutils import try_import

from accel.cmd.service import config_check, periodic
from accel.conf import loading
from accel.errors import AccelError

Start = Callable[[cfg.ConfigOpts, ExitStack], Callable[[], None] | None]
"""Starts a service, leaves on the stack what stops it, and may return what SIGHUP should do."""


@contextmanager
def exit_on_error(program: str) -> Iterator[None]:
    """End the program with an AccelError's message instead of a traceback."""
    try:
        yield
    except AccelError as error:
        sys.exit(f"{program}: {error}")


def start_logging(conf: cfg.ConfigOpts, *, may_fork: bool = False) -> None:
    """Set up logging, and first log the settings that are ignored: they may explain a failure.

    With `may_fork`, the settings are checked in a child process, to keep this one small.
    """
    quiet = ["alembic=WARN", "oslo_service.backend=ERROR", "oslo_policy=WARN"]
    conf.set_default("default_log_levels", [*log.get_default_log_levels(), *quiet])
    if conf.use_journal and not conf.log_config_append and not try_import("systemd.journal"):
        raise loading.missing_library(conf, "DEFAULT", "use_journal", "systemd")
    try:
        log.setup(conf, "accel")
    except (log.LogConfigError, ImportError, RuntimeError) as error:
        option = "log_config_append" if conf.log_config_append else "watch_log_file"
        raise loading.bad_option(conf, "DEFAULT", option, str(error)) from error
    except OSError as error:
        option = "log_file" if conf.log_file else "log_dir"
        raise loading.bad_option(conf, "DEFAULT", option, str(error)) from error
    if not may_fork:
        config_check.log_notices(conf)
        return
    # It imports other services' libraries, which would stay in an agent's memory.
    child = multiprocessing.get_context("fork").Process(
        target=config_check.log_notices, args=[conf]
    )
    child.start()
    child.join()


def reload_on_sighup(stack: ExitStack, reload: Callable[[], None]) -> None:
    """Call `reload` after each SIGHUP, on a thread: the handler may interrupt a lock's holder."""
    signals: list[int] = []

    def step() -> None:
        if signals:
            signals.clear()
            reload()

    signal.signal(signal.SIGHUP, lambda number, _frame: signals.append(number))
    periodic.run_periodically(stack, "reload", 0.25, step)


def wait_for_signals(stop: threading.Event) -> None:
    """Keep the main thread running signal handlers until `stop` is set.

    Python runs them only there, so `stop.wait()` would miss a signal that another thread received.
    That happens to a SIGTERM right after a SIGHUP.
    """
    while not stop.is_set():
        time.sleep(0.1)


def exit_on_signals() -> threading.Event:
    """Make SIGTERM and SIGINT exit by unwinding the stack, and ignore SIGHUP.

    The default actions would kill a starting service in the middle of a driver call. This also
    stops a running one under an older oslo.service, which sets no handlers. The event is set too,
    because Python discards an exit that is raised during a finalizer.
    """
    stopping = threading.Event()

    def on_signal(_number: int, _frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        stopping.set()
        sys.exit(0)

    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, on_signal)
    signal.signal(signal.SIGINT, on_signal)
    return stopping


def run(
    program: str,
    start: Start,
    *,
    register: Callable[[cfg.ConfigOpts], None] = lambda _conf: None,
    workers: Callable[[cfg.ConfigOpts], int] = lambda _conf: 1,
) -> None:
    """Run a service under oslo.service until it is told to stop."""
    from oslo_service import backend

    backend.init_backend(backend.BackendType.THREADING)
    from oslo_service import service

    # oslo.privsep reads the global configuration.
    conf = loading.new(cfg.CONF)
    register(conf)
    stopped = exit_on_signals()
    with exit_on_error(program), ExitStack() as stack:
        loading.parse(conf, sys.argv[1:])
        start_logging(conf, may_fork=True)
        count = workers(conf)
        if count == 1:
            # With several workers the launcher registers them, in a form that may differ.
            loading.register(conf, [("DEFAULT", options) for _, options in service.list_opts()])
            loading.check_values(conf)
        reload = start(conf, stack)
        if count > 1:
            # That start was a trial, so that a mistake stops the command and not each worker.
            stack.close()
        _launch(conf, stack, start, count, reload, stopped)


def _launch(
    conf: cfg.ConfigOpts,
    stack: ExitStack,
    start: Start,
    count: int,
    reload: Callable[[], None] | None,
    stopped: threading.Event,
) -> None:
    """Hand over to oslo.service. With several workers, each calls `start` after the fork."""
    from oslo_service import service, systemd

    # oslo.service would tell systemd that the service is ready before any worker listens.
    notify_socket = os.environ.pop("NOTIFY_SOCKET", "") if count > 1 else ""

    class Service(service.ServiceBase):  # type: ignore[misc]
        def start(self) -> None:
            if count > 1:
                start(conf, stack)
                os.environ["NOTIFY_SOCKET"] = notify_socket
            gc.freeze()  # What is loaded by now stays.
            if reload:
                # oslo.service would end a service that has a terminal, or whose file is now bad.
                reload_on_sighup(stack, reload)
            systemd.notify_once()  # Older launchers do not.

        def stop(self, *_graceful: Any) -> None:
            stack.close()
            stopped.set()

        def wait(self) -> None:
            wait_for_signals(stopped)

        def reset(self) -> None:
            """Do nothing: oslo.service has already applied the options that can change."""

    service.launch(conf, Service(), count, restart_method="mutate", no_fork=count == 1).wait()
