"""Prints records, as a table or as JSON, and gives commands their client."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from accel.errors import escape_unprintable

if TYPE_CHECKING:
    from accel.client import Client, Deployable, Van

format_option = click.option(
    "--format",
    "form",
    type=click.Choice(["table", "json"], case_sensitive=False),
    default="table",
    help="How to print the result.",
)


def connect() -> "Client":
    """Return a client for the service that the environment names; it closes with the command."""
    from accel.client import Client, environment

    # As after `ACCEL_TOKEN=$SECRET accel bind`, in a terminal where SECRET is not set.
    if environment.replaces_empty_token():
        say("Warning: ACCEL_TOKEN is empty, so this runs as the admin of `accel serve`.", err=True)
    return click.get_current_context().with_resource(Client.from_environment())


def format_time(time: str) -> str:
    """Shorten one of the API's times, which are in UTC, to the second."""
    return time[:19].replace("T", " ")


def format_units(count: int) -> str:
    return f"{count} {'unit' if count == 1 else 'units'}"


def format_memory(mib: int | None) -> str | None:
    """Return a size in GiB if that is exact, or else in MiB: models can differ by less."""
    if not mib:
        return None
    return f"{mib} MiB" if mib % 1024 else f"{mib // 1024} GiB"


def say(*lines: str, err: bool = False) -> None:
    """Print each line, escaped so that text from users or hardware cannot act on the terminal."""
    for line in lines:
        click.echo(escape_unprintable(line), err=err)


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2, default=dataclasses.asdict))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, optional: Sequence[str] = ()
) -> None:
    """Print rows as a table. A cell that is a list or a tuple gets a line for each item.

    The columns named in `optional` are left out if they are empty.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    rows = list(rows)
    shown = [
        n for n, name in enumerate(headings) if name not in optional or any(r[n] for r in rows)
    ]
    for n in shown:
        table.add_column(headings[n], overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell_text(row[n])) for n in shown))
    # In a pipe, a folded UUID would defeat grep.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        click.echo(line.rstrip())


def print_record(record: Any) -> None:
    """Print a dataclass as a table of its fields and values."""
    fields = dataclasses.asdict(record).items()
    rows = ((k, json.dumps(v) if isinstance(v, dict | list) else v) for k, v in fields)
    print_table(["Field", "Value"], rows)


def print_vans(vans: Sequence["Van"]) -> None:
    """Print a table of VANs, and then their faults."""
    rows = [
        (
            van.uuid,
            van.state,
            van.type,
            _offer_text(van),
            van.deployable_name,
            van.instance_uuid,
            van.attachment and van.attachment.guest,
        )
        for van in vans
    ]
    print_table(["VAN", "State", "Type", "Offer", "Deployable", "Instance", "Guest"], rows)
    for van in vans:
        if van.fault:
            say(f"{van.uuid}: {van.fault}")


def warn_of_uncleaned(held: Sequence["Van"]) -> None:
    """Warn that these VANs, whose host or device was just forgotten, were never cleaned."""
    for van in held:
        say(f"VAN {van.uuid} on {van.deployable_name} was never cleaned.", err=True)
    if held:
        say("If that hardware is used anywhere again, erase it first.", err=True)


def print_offers(deployables: Sequence["Deployable"], *, traits: bool = True) -> None:
    """Print a table of the deployables' offers, with the ids that attributes and bindings take."""
    from accel.model import offer_names

    headings = ["Deployable", "Product", "Offer", "Id", "Memory", "Class", "Free", "Traits"]
    rows = []
    for deployable in deployables:
        for offer in deployable.offers:
            label = offer_names.short_label(offer, deployable.product_name)
            row = (
                deployable.name,
                deployable.product_name if offer is deployable.offers[0] else "",
                label,
                "" if label == offer.name else offer.name,
                format_memory(offer.memory_mb),
                offer.resource_class,
                f"{offer.free} of {offer.total}",
                offer.traits if traits else (),
            )
            rows.append(row)
    print_table(headings, rows, optional=["Product", "Id", "Memory", "Traits"])


def _cell_text(value: object) -> str:
    items = value if isinstance(value, list | tuple) else ["-" if value is None else value]
    return "\n".join(escape_unprintable(str(item)) for item in items)


def _offer_text(van: "Van") -> str:
    """Return the VAN's offer, with the loaded function if it has a bitstream."""
    return f"{van.label} ({van.bitstream['function_name']})" if van.bitstream else van.label
