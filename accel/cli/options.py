"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

from accel.cli import completion

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def instance(meaning: str, *, required: bool = False) -> Decorator:
    return click.option(
        "--instance",
        metavar="UUID",
        required=required,
        shell_complete=completion.instances,
        help=meaning,
    )


def host(meaning: str) -> Decorator:
    return click.option(
        "--host", "hostname", metavar="NAME", shell_complete=completion.hosts, help=meaning
    )


def function(meaning: str) -> Decorator:
    return click.option(
        "--function", metavar="NAME", shell_complete=completion.functions, help=meaning
    )


def bitstream(meaning: str) -> Decorator:
    return click.option(
        "--bitstream", metavar="ID", shell_complete=completion.bitstreams, help=meaning
    )


def handle_types(meaning: str) -> Decorator:
    meaning += " May be repeated."
    return click.option(
        "--handle-type", "handle_types", multiple=True, metavar="TYPE", help=meaning
    )


def wait(default: int, meaning: str) -> Decorator:
    return click.option(
        "--wait",
        type=click.IntRange(min=0),
        default=default,
        metavar="SECONDS",
        show_default=True,
        help=meaning,
    )


def matches_address(typed: str, address: str) -> bool:
    """As lspci does, one may leave out the first PCI domain."""
    return typed.lower() in (address.lower(), address.removeprefix("0000:"))
