"""accel serve"""

import shlex
import signal
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import click


@click.command()
@click.option("--simulate", is_flag=True, help="Use simulated cards instead of this machine's.")
@click.option(
    "--machine",
    metavar="NAME",
    help="The simulated machine: default, hgx-h100, hgx-h100-shared, l40s, alveo, or a file. "
    "It implies --simulate.  [default: the one in the state directory]",
)
@click.option(
    "--hosts",
    type=click.IntRange(1, 16),
    metavar="N",
    help="Simulate N hosts of that machine, named sim-1, sim-2 and so on. It implies --simulate.",
)
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="For the database, the journal and the token.  "
    "[default: $XDG_STATE_HOME/accel, or ~/.local/state/accel]",
)
@click.option("--port", type=click.IntRange(0, 65535), help="0 picks a free one.  [default: 8666]")
@click.option(
    "--config-file",
    "config_files",
    multiple=True,
    type=Path,
    metavar="FILE",
    help="May be repeated. No other file is read.",
)
def serve(
    simulate: bool,
    machine: str | None,
    hosts: int | None,
    state_dir: Path | None,
    port: int | None,
    config_files: Sequence[Path],
) -> None:
    """Run the API, a conductor and an agent in this process, on loopback.

    The state directory holds accel.db, token, url, bitstreams/ and agents/. Whatever a file says,
    this command sets state_path, [database] connection, and [api] host_ip, api_workers and
    token_file. auth_strategy defaults to token.

    Without enabled_drivers or --simulate it loads only fake_driver, or stops if [placement] has
    credentials.
    """
    from accel.cmd import all_in_one
    from accel.cmd.service import launcher

    # isort: split
    from oslo_config import cfg
    from oslo_service import systemd

    from accel.client.environment import default_state_dir

    stop = launcher.exit_on_signals()
    directory = (state_dir or default_state_dir()).absolute()
    simulate = simulate or machine is not None or hosts is not None
    all_in_one.configure(
        cfg.CONF, directory, config_files, port=port, simulate=simulate, machine=machine
    )
    launcher.start_logging(cfg.CONF)
    with all_in_one.serve(cfg.CONF, hosts) as endpoint, ExitStack() as stack:
        launcher.reload_on_sighup(stack, endpoint.reload)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        cards = f" with simulated cards ({endpoint.machine})" if endpoint.machine else ""
        if len(endpoint.hosts) > 1:
            cards += f" on {', '.join(endpoint.hosts)}"
        token = shlex.quote(str(directory / "token"))
        try:
            (directory / "url").write_text(f"{endpoint.url}\n")
        except OSError as error:
            raise click.ClickException(f"{directory}/url cannot be written: {error}") from error
        click.echo(f"accel is serving at {endpoint.url}{cards}. For clients:")
        click.echo(f'  export ACCEL_URL={endpoint.url} ACCEL_TOKEN="$(cat {token})"')
        click.echo(f"The map is at {endpoint.url}/ui and asks for the token: cat {token}")
        systemd.notify_once()
        launcher.wait_for_signals(stop)
        (directory / "url").unlink(missing_ok=True)
