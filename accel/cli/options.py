"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

from accel.cli import completion

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def instance(help_text: str, *, required: bool = False) -> Decorator:
    """Return the `--instance` option."""
    return click.option(
        "--instance",
        metavar="UUID",
        required=required,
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
    """Return the `--bitstream` option, which takes a bitstream's id."""
    return click.option(
        "--bitstream", metavar="ID", shell_complete=completion.bitstreams, help=help_text
    )


def handle_types(help_text: str) -> Decorator:
    """Return the repeatable `--handle-type` option."""
    help_text += " May be repeated."
    return click.option(
        "--handle-type", "handle_types", multiple=True, metavar="TYPE", help=help_text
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


def matches_address(typed: str, address: str) -> bool:
    """Return whether the user typed this PCI address. As with lspci, domain 0000 is optional."""
    return typed.lower() in (address.lower(), address.removeprefix("0000:"))
