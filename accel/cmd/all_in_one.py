"""`accel serve`: the API, a conductor and an agent in one process, on SQLite."""

import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import sqlalchemy as sa
from oslo_config import cfg

from accel import files
from accel.agent import driver_loader
from accel.api.http.server import Server
from accel.cmd import agent, api, conductor
from accel.cmd.service.ledger_setup import open_ledger, store_counters_periodically
from accel.conf import loading
from accel.db import database
from accel.errors import BadConfiguration
from accel.openstack import cloud
from accel.rpc.local import LocalTransport

# Browsers refuse Cyborg's 6666.
DEFAULT_PORT = 8666
SIMULATED_HOST = "sim-{}"


@dataclass(frozen=True)
class Endpoint:
    """A running all-in-one service: how to reach it, and how to reload its drivers' options."""

    url: str
    token: str
    reload: Callable[[], None]
    machine: str | None
    """The name or the file of the simulated machine, if it is one."""
    hosts: Sequence[str]


def configure(
    conf: cfg.ConfigOpts,
    state_dir: Path,
    config_files: Sequence[Path] = (),
    *,
    port: int | None = None,
    simulate: bool = False,
    machine: str | None = None,
) -> None:
    """Load the files, and set the options that keep the service on loopback and in `state_dir`."""
    loading.new(conf)
    database.register_options(conf)
    loading.parse(conf, [f"--config-file={file}" for file in config_files], search=False)
    state_dir = state_dir.absolute()
    url = sa.URL.create("sqlite", database=str(state_dir / "accel.db"))
    conf.set_override("state_path", loading.escape_dollars(state_dir))
    conf.set_override("connection", loading.escape_dollars(url), "database")
    conf.set_override("host_ip", "127.0.0.1", "api")
    conf.set_override("api_workers", 1, "api")
    conf.set_override("token_file", loading.escape_dollars(state_dir / "token"), "api")
    conf.set_default("auth_strategy", "token", "api")
    conf.set_default("port", DEFAULT_PORT, "api")
    if port is not None:
        conf.set_override("port", port, "api")
    if simulate:
        conf.set_override("simulate", True, "agent")
    if machine:
        conf.set_override("simulated_machine", loading.escape_dollars(machine), "agent")


@contextmanager
def serve(conf: cfg.ConfigOpts, hosts: int | None = None) -> Iterator[Endpoint]:
    """Run the three services during the block. The API opens once the devices are in the ledger.

    With `hosts`, there is an agent for each of that many simulated hosts.
    """
    agent_confs = _agent_confs(conf, hosts)
    simulated, *_ = (agent.simulated_machine(each) for each in agent_confs)
    token = _read_or_create_token(Path(conf.api.token_file))
    with ExitStack() as stack:
        transport = LocalTransport()
        # Fake devices are for trying the API. Nova would start servers on them.
        trial = None if cloud.connect(conf).placement else [driver_loader.FAKE_DRIVER]
        # First, because each takes its directory's lock.
        built = [agent.build(each, stack, transport, default_drivers=trial) for each in agent_confs]
        # No other machine can reach this conductor, so a new boot id is always a reboot.
        ledger = open_ledger(conf, stack, transport, upgrade=True, takeover_wait=timedelta(0))
        store_counters_periodically(stack, ledger)
        app = api.application(conf, ledger)
        stack.enter_context(closing(transport))
        inbox = conductor.start(conf, stack, ledger, transport)
        transport.conductor = inbox.put
        for agent_conf, (own_agent, _) in zip(agent_confs, built, strict=True):
            transport.agents[agent_conf.host] = own_agent.receive
            agent.start(agent_conf, stack, own_agent)
        transport.wait_until_idle()
        inbox.wait_until_idle()
        url = stack.enter_context(closing(Server(conf, app))).url

        def reload() -> None:
            for _, reload_drivers in built:
                reload_drivers()

        machine = simulated.origin.name if simulated else None
        yield Endpoint(url, token, reload, machine, [each.host for each in agent_confs])


def _agent_confs(conf: cfg.ConfigOpts, hosts: int | None) -> list[cfg.ConfigOpts]:
    """Return each agent's options. A simulation without `hosts` goes on with those that it has."""
    own = agent.state_directory(conf)
    stored = 0
    while os.path.exists(own.with_name(SIMULATED_HOST.format(stored + 1))):
        stored += 1
    if hosts and not stored and os.path.exists(own):
        # That host would be left without its agent, and its units never cleaned.
        raise BadConfiguration(
            f"{conf.state_path} holds the single host {conf.host}. "
            "Choose another --state-dir, or leave out --hosts to go on with that one."
        )
    machine = conf.agent.simulated_machine
    if not (hosts or (stored and (conf.agent.simulate or machine))):
        return [conf]
    names = [SIMULATED_HOST.format(n + 1) for n in range(hosts or stored)]
    if not machine and (first := agent.simulated_machine(_host_conf(conf, names[0], None))):
        # A host that is added gets the same machine as the first.
        added = [_host_conf(conf, name, first.origin.name) for name in names[stored:]]
        return [_host_conf(conf, name, None) for name in names[:stored]] + added
    return [_host_conf(conf, name, machine) for name in names]


def _host_conf(conf: cfg.ConfigOpts, host: str, machine: str | None) -> cfg.ConfigOpts:
    """Return the options of one simulated host's agent."""
    own = loading.read_again(conf)
    own.set_override("host", host)
    own.set_override("state_path", loading.escape_dollars(conf.state_path))
    own.set_override("simulate", True, "agent")
    own.set_override("resource_provider_name", host, "agent")
    if machine:
        own.set_override("simulated_machine", loading.escape_dollars(machine), "agent")
    return own


def _read_or_create_token(path: Path) -> str:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            with files.atomic_write(path) as file:
                file.write(f"{secrets.token_hex(24)}\n".encode())
        return path.read_text("utf-8-sig").strip()
    except UnicodeError as error:
        raise BadConfiguration(f"{path} is not UTF-8; save it so, or delete it.") from error
    except OSError as error:
        raise BadConfiguration(f"The state directory cannot be used: {error}") from error
