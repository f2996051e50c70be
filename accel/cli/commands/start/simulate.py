"""accel simulate"""

from pathlib import Path

import click

from accel.cli.exit_status import CommandError, ExitStatus
from accel.cli.output import say
from accel.cli.values import matches_address

RESULTS = {
    "break": "Cleaning now fails on {}.",
    "unplug": "{} is unplugged; its agent notices within periodic_interval, or at a bind.",
    "mend": "{} is plugged in, and works.",
}


@click.command()
@click.argument("action", type=click.Choice(list(RESULTS), case_sensitive=False))
@click.argument("host")
@click.argument("address")
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="That of `accel serve`, or the agent's state_path.  [default: ~/.local/state/accel]",
)
def simulate(action: str, host: str, address: str, state_dir: Path | None) -> None:
    """Break, unplug or mend a simulated card.

    A broken card cannot be cleaned, so what is released there is quarantined, except a
    container's whole GPU, which is not reset. Run it on the machine of the card's agent.
    It needs no service.
    """
    from accel.client.environment import default_state_dir
    from accel.sim.cards.nvidia import NvidiaGpu
    from accel.sim.host import SimulatedHost

    agents = (state_dir or default_state_dir()) / "agents"
    files = {file.parent.name: file for file in agents.glob("*/machine.json")}
    if host not in files:
        known = ", ".join(sorted(files)) or "none"
        raise CommandError(
            f"{agents} has no simulated host {host}; it has {known}.",
            "For an agent of a cluster, give its state_path as --state-dir.",
            status=ExitStatus.NOT_FOUND,
        )
    try:
        with SimulatedHost(files[host]).machine() as machine:
            cards = {card.address: card for card in machine.cards()}
            address = next((each for each in cards if matches_address(address, each)), address)
            if address not in cards:
                why = f"Host {host} has no card {address}; it has {', '.join(cards)}."
                raise CommandError(why, status=ExitStatus.NOT_FOUND)
            # The removal of its mdevs and MIG slices, and the reset of any function on its bus.
            bus = address.rpartition(":")[0]
            for path in (f"*/{address}/*/remove", f"nvml/{address}/destroy", f"*/{bus}:*/reset"):
                machine.faults.pop(path, None)
                if action == "break":
                    machine.faults[path] = "fail"
            card = cards[address]
            if action == "unplug":
                card.reboot()
            if action == "mend" and isinstance(card, NvidiaGpu):
                # As `accel reset-gpu` leaves a real card.
                card.ecc_errors, card.needs_reset = 0, False
                card.xids.append(None)
            card.present = action != "unplug"
    except OSError as error:
        raise CommandError(f"{files[host]} cannot be changed: {error.strerror}.") from error
    say(RESULTS[action].format(f"{address} of {host}"))
