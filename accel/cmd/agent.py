"""accel-agent"""

import fcntl
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from oslo_config import cfg
from oslo_log import log

from accel.agent import blank_bitstreams, boot_id_file, driver_loader
from accel.agent.agent import Agent, Timing
from accel.agent.journal import Journal
from accel.agent.reporter import Reporter
from accel.bitstreams import rules
from accel.bitstreams.cache import Cache
from accel.cmd.service import config_check, launcher, periodic
from accel.conf import loading
from accel.drivers.contract.full_host import FullHost
from accel.errors import AccelError
from accel.model.messages import MessageTransport
from accel.openstack import cloud

if TYPE_CHECKING:
    from accel.cmd.service.simulation import Simulation

LOG = log.getLogger(__name__)
TICK = 0.25
STOP_MARGIN = 20


def state_directory(conf: cfg.ConfigOpts) -> Path:
    """Return this host's directory under `state_path`, which several agents may share."""
    return Path(conf.state_path).absolute() / "agents" / str(conf.host)


def simulated_machine(conf: cfg.ConfigOpts) -> "Simulation | None":
    """Return the simulated machine that the options choose, or None for real hardware.

    It changes nothing, so call it early to refuse a machine before any file is made.
    """
    if not (conf.agent.simulate or conf.agent.simulated_machine):
        return None
    from accel.cmd.service import simulation

    return simulation.configured(conf, state_directory(conf))


def build(
    conf: cfg.ConfigOpts,
    stack: ExitStack,
    transport: MessageTransport,
    clock: Callable[[], float] = time.monotonic,
    spawn: Callable[[Callable[[], None]], None] | None = None,
    default_drivers: list[str] | None = None,
) -> tuple[Agent, Callable[[], None]]:
    """Assemble the agent. Return it, and a function that reloads its drivers' options."""
    simulated = simulated_machine(conf)
    directory = _lock_state_directory(conf, stack)
    host = simulated.start(conf, directory) if simulated else _real_host(stack)
    drivers = driver_loader.load_enabled(host, conf, default_drivers)
    source = cloud.connect(conf).bitstreams
    reporter = Reporter(
        transport,
        host=conf.host,
        node=conf.agent.resource_provider_name or conf.host,
        boot_id=host.boot_id(),
        interval=conf.heartbeat_interval,
        clock=clock,
        # Above the last run's, unless the clock went back; the conductor corrects that.
        serial=time.time_ns() // 1000,
        previous_boot_id=boot_id_file.record_boot(directory / "boots", host.boot_id()),
    )
    stack.callback(reporter.announce_stop)
    agent = Agent(
        drivers,
        Journal(directory / "journal"),
        Cache(
            directory / "cache",
            source,
            conf.bitstreams.cache_size_mb << 20,
            rules.from_config(conf),
        ),
        reporter,
        Timing(conf.periodic_interval, conf.agent.operation_timeout),
        clock,
        spawn or _spawn_thread,
        blank_bitstreams.load_configured(conf, directory),
    )

    def reload() -> None:
        try:
            fresh = loading.read_again(conf)
            config_check.log_notices(fresh)
            fresh.set_override("host", conf.host)
            if simulated:
                simulated.configure(fresh)
            agent.set_drivers(driver_loader.load_enabled(host, fresh, default_drivers))
        except AccelError as error:
            LOG.error("The drivers keep their old options: %s", error)
        else:
            LOG.info("The drivers have their new options")

    return agent, reload


def start(
    conf: cfg.ConfigOpts,
    stack: ExitStack,
    agent: Agent,
    listening: AbstractContextManager[None] | None = None,
) -> None:
    """Start the agent, and return once it has restored the units in its journal.

    A guest whose start is ordered after the agent's thus finds its devices.
    """

    def finish() -> None:
        """Wait for running driver calls. Any that outlast this are resumed from the journal."""
        deadline = time.monotonic() + conf.agent.operation_timeout
        if not agent.is_idle():
            LOG.info("Waiting for the drivers to finish")
        while not agent.is_idle() and time.monotonic() < deadline:
            time.sleep(0.02)

    stack.callback(finish)
    periodic.run_periodically(stack, "agent", TICK, agent.tick)
    if listening:
        stack.enter_context(listening)
    while not agent.is_restored():
        time.sleep(0.05)


def _spawn_thread(job: Callable[[], None]) -> None:
    # A daemon, because a call that hangs in the kernel must not keep the process alive.
    threading.Thread(target=job, daemon=True).start()


def _lock_state_directory(conf: cfg.ConfigOpts, stack: ExitStack) -> Path:
    """Create and lock the agent's directory. Raise BadConfiguration if another agent has it."""
    directory = state_directory(conf)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = stack.enter_context((directory / "lock").open("w"))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        busy = isinstance(error, BlockingIOError)
        why = f"another agent is using {directory}" if busy else str(error)
        raise loading.bad_option(conf, "DEFAULT", "state_path", why) from error
    return directory


def _real_host(stack: ExitStack) -> FullHost:
    from accel.drivers import linux, privileged

    privileged.use_own_helper()
    stack.callback(privileged.stop_helper)
    return linux.LinuxHost()


def _start(conf: cfg.ConfigOpts, stack: ExitStack) -> Callable[[], None]:
    """Start `accel-agent` on the message broker, and return its SIGHUP handler."""
    from accel.rpc import amqp

    amqp.check_agent_name(conf)
    transport = stack.enter_context(closing(amqp.AmqpTransport(conf)))
    agent, reload = build(conf, stack, transport)
    # oslo.service must not end the process under a driver call that is still within its time.
    conf.set_default("graceful_shutdown_timeout", conf.agent.operation_timeout + STOP_MARGIN)
    start(conf, stack, agent, transport.listening(amqp.AGENT, agent.receive))
    LOG.info("The agent of %s is ready: it has been through the units in its journal", conf.host)
    return reload


def main() -> None:
    launcher.run("accel-agent", _start)
