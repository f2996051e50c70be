"""The options that choose a hypervisor plugin, and loading it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import click

from accel.cli import completion

if TYPE_CHECKING:
    from accel.hypervisor import Hypervisor


def hypervisor_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that choose a hypervisor: `open_hypervisor`'s arguments and `hostname`."""
    for option in (
        click.option(
            "--this-host",
            "hostname",
            metavar="NAME",
            shell_complete=completion.hosts,
            help="This host's name in accel, if not the hypervisor's.",
        ),
        click.option(
            "--set",
            "settings",
            multiple=True,
            metavar="KEY=VALUE",
            help="A plugin's setting; `accel attach --help` lists them.",
        ),
        click.option(
            "--connect", "connection", help="libvirt's URI, or a directory for qemu and cdi."
        ),
        click.option(
            "--hypervisor",
            "name",
            metavar="NAME",
            default="libvirt",
            show_default=True,
            help="The plugin: libvirt, qemu, cdi or a third party's.",
        ),
    ):
        command = option(command)
    return command


def open_hypervisor(name: str, connection: str | None, settings: Sequence[str]) -> "Hypervisor":
    """Load the hypervisor plugin with its KEY=VALUE settings; it closes with the command."""
    from accel import hypervisor

    given = {}
    for setting in settings:
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not equals:
            raise click.BadParameter(f"{setting!r} is not KEY=VALUE.", param_hint="--set")
        given[key] = value
    return click.get_current_context().with_resource(hypervisor.load(name, connection, **given))
