"""Prints records, as a table or as JSON, and gives commands their client."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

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
    from accel.client import Client

    return click.get_current_context().with_resource(Client.from_environment())


def printable(text: str) -> str:
    """Keep what users and hardware wrote from acting on the terminal, or forging a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_time(time: str) -> str:
    """One of the API's times, which are in UTC, to the second."""
    return time[:19].replace("T", " ")


def format_units(count: int) -> str:
    return f"{count} {'unit' if count == 1 else 'units'}"


def format_memory(mib: int | None) -> str | None:
    """Exact, because two models can differ by less than a GiB."""
    if not mib:
        return None
    return f"{mib} MiB" if mib % 1024 else f"{mib // 1024} GiB"


def say(*lines: str, err: bool = False) -> None:
    for line in lines:
        click.echo(printable(line), err=err)


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2, default=dataclasses.asdict))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, optional: Sequence[str] = ()
) -> None:
    """A cell that is a list or a tuple gets a line for each item.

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
        table.add_row(*(Text(_cell(row[n])) for n in shown))
    # In a pipe, a folded UUID would defeat grep.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        click.echo(line.rstrip())


def print_record(record: Any) -> None:
    fields = dataclasses.asdict(record).items()
    rows = ((k, json.dumps(v) if isinstance(v, dict | list) else v) for k, v in fields)
    print_table(["Field", "Value"], rows)


def print_vans(vans: Sequence["Van"]) -> None:
    rows = [
        (
            *(van.uuid, van.state, van.type, _content(van), van.deployable_name),
            *(van.instance_uuid, van.attachment and van.attachment.guest),
        )
        for van in vans
    ]
    print_table(["VAN", "State", "Type", "Offer", "Deployable", "Instance", "Guest"], rows)
    for van in vans:
        if van.fault:
            say(f"{van.uuid}: {van.fault}")


def warn_of_uncleaned(held: Sequence["Van"]) -> None:
    for van in held:
        say(f"VAN {van.uuid} on {van.deployable_name} was never cleaned.", err=True)
    if held:
        say("If that hardware is used anywhere again, erase it first.", err=True)


def print_offers(deployables: Sequence["Deployable"], *, traits: bool = True) -> None:
    """An offer's id is shown beside its name, because attributes and bindings take the id."""
    from accel.model import offer_names

    headings = ["Deployable", "Product", "Offer", "Id", "Memory", "Class", "Free", "Traits"]
    rows = (
        (
            *(each.name, each.product_name if o is each.offers[0] else ""),
            *(label, "" if label == o.name else o.name),
            *(format_memory(o.memory_mb), o.resource_class, f"{o.free} of {o.total}"),
            o.traits if traits else (),
        )
        for each in deployables
        for o in each.offers
        for label in [offer_names.short_label(o, each.product_name)]
    )
    print_table(headings, rows, optional=["Product", "Id", "Memory", "Traits"])


def _cell(value: object) -> str:
    items = value if isinstance(value, list | tuple) else ["-" if value is None else value]
    return "\n".join(printable(str(item)) for item in items)


def _content(van: "Van") -> str:
    return f"{van.label} ({van.bitstream['function_name']})" if van.bitstream else van.label
