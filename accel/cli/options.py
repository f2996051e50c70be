"""Options that several commands share."""

from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import click

from accel.cli import completion, names

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def instance(help_text: str, *, required: bool = False, by_guest: bool = False) -> Decorator:
    """Return the `--instance` option. `by_guest` lets it take the name of an attached guest.

    That is not for a command that binds or releases: the name may be another host's guest's too.
    """
    return click.option(
        "--instance",
        metavar="UUID|GUEST" if by_guest else "UUID",
        required=required,
        callback=names.instance if by_guest else None,
        shell_complete=completion.instances,
        help=help_text,
    )


def host(help_text: str) -> Decorator:
    """Return the `--host` option, whose value arrives as `hostname`."""
    return click.option(
        "--host", "hostname", metavar="NAME", shell_complete=completion.hosts, help=help_text
    )


def project(help_text: str, *, required: bool = False) -> Decorator:
    """Return the `--project` option."""
    return click.option(
        "--project",
        metavar="ID",
        required=required,
        shell_complete=completion.projects,
        help=help_text,
    )


def function(help_text: str) -> Decorator:
    """Return the `--function` option, which names an FPGA function."""
    return click.option(
        "--function", metavar="NAME", shell_complete=completion.functions, help=help_text
    )


def bitstream(help_text: str) -> Decorator:
    """Return the `--bitstream` option, which takes a bitstream's id or name."""
    return click.option(
        "--bitstream",
        metavar="ID|NAME",
        callback=names.bitstream,
        shell_complete=completion.bitstreams,
        help=help_text,
    )


def handle_types(help_text: str) -> Decorator:
    """Return the repeatable `--handle-type` option."""
    help_text += " May be repeated."
    return click.option(
        "--handle-type", "handle_types", multiple=True, metavar="TYPE", help=help_text
    )


def file(*, required: bool = False) -> Decorator:
    """Return the `--file` option. It refuses a second file, where click would drop the first."""

    def only_one(_: click.Context, __: click.Parameter, files: Sequence[BinaryIO]) -> object:
        if len(files) > 1:
            raise click.BadParameter("give one file; it may have several documents, split by ---.")
        return files[0] if files else None

    return click.option(
        "-f",
        "--file",
        type=click.File("rb"),
        multiple=True,
        required=required,
        callback=only_one,
        help="YAML or JSON; - is standard input.",
    )


def wait(default: int, help_text: str) -> Decorator:
    """Return the `--wait SECONDS` option."""
    return click.option(
        "--wait",
        type=click.IntRange(min=0),
        default=default,
        metavar="SECONDS",
        show_default=True,
        help=help_text,
    )
