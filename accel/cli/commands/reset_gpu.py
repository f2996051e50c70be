"""accel reset-gpu"""

import click

from accel.cli.exit_status import CommandError, ExitStatus
from accel.cli.output import say


@click.command("reset-gpu")
@click.argument("address")
def reset_gpu(address: str) -> None:
    """Reset an idle NVIDIA GPU that is withheld for a fault.

    Run it on the card's host, as root or as the agent's user. It needs no service.
    """
    from accel.drivers import DriverError, linux, privileged
    from accel.drivers.host_access import pci
    from accel.drivers.nvidia import health
    from accel.drivers.nvidia.card import NvidiaCard

    try:
        address = pci.normalize_address(address)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="ADDRESS") from error
    privileged.use_own_helper()
    card = NvidiaCard(linux.LinuxHost(), address)
    try:
        if not card.is_gpu():
            raise CommandError(
                f"This host has no NVIDIA GPU at {address}.", status=ExitStatus.NOT_FOUND
            )
        health.reset(card)
    except (DriverError, OSError) as error:
        raise CommandError(f"{error}.") from error
    say(f"{address} has been reset. Its agent offers it again within periodic_interval.")
