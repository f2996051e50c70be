"""`accel serve`: the API, a conductor and an agent in one process, on SQLite."""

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


@dataclass(frozen=True)
class Endpoint:
    """A running all-in-one service: how to reach it, and how to reload its drivers' options."""

    url: str
    token: str
    reload: Callable[[], None]
    machine: str | None
    """The name or the file of the simulated machine, if it is one."""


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
def serve(conf: cfg.ConfigOpts) -> Iterator[Endpoint]:
    """Run the three services during the block. The API opens once the devices are in the ledger."""
    simulated = agent.simulated_machine(conf)
    token = _read_or_create_token(Path(conf.api.token_file))
    with ExitStack() as stack:
        transport = LocalTransport()
        # Fake devices are for trying the API. Nova would start servers on them.
        trial = None if cloud.connect(conf).placement else [driver_loader.FAKE_DRIVER]
        # First, because it takes the directory's lock.
        own_agent, reload = agent.build(conf, stack, transport, default_drivers=trial)
        # No other machine can reach this conductor, so a new boot id is always a reboot.
        ledger = open_ledger(conf, stack, transport, upgrade=True, takeover_wait=timedelta(0))
        store_counters_periodically(stack, ledger)
        app = api.application(conf, ledger)
        stack.enter_context(closing(transport))
        inbox = conductor.start(conf, stack, ledger, transport)
        transport.conductor = inbox.put
        transport.agents[conf.host] = own_agent.receive
        agent.start(conf, stack, own_agent)
        transport.wait_until_idle()
        inbox.wait_until_idle()
        url = stack.enter_context(closing(Server(conf, app))).url
        yield Endpoint(url, token, reload, simulated.origin.name if simulated else None)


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
