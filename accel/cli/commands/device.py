"""accel device"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from accel.cli import completion, options, values
from accel.cli.exit_status import CommandError, ExitStatus
from accel.cli.output import (
    connect,
    format_memory,
    format_option,
    print_json,
    print_offers,
    print_table,
    say,
    warn_of_uncleaned,
)
from accel.cli.suggestions import find_host

if TYPE_CHECKING:
    from accel.client import Client, Deployable, Device

NOT_OFFERED = "not_offered_"
SKIPPED = "skipped "

host_argument = click.argument("host", shell_complete=completion.hosts)
address_argument = click.argument(
    "address", shell_complete=completion.from_service(lambda c: (d.address for d in c.devices()))
)


@click.group()
def device() -> None:
    """Show, label, pin, disable, erase and forget single cards.

    ADDRESS is a card's PCI address, or the name of one of its deployables.
    """


@device.command("list")
@options.host("Only this host's.")
@format_option
def list_(hostname: str | None, form: str) -> None:
    """List the devices, with their state."""
    client = connect()
    hostname = hostname and find_host(client, hostname).name
    found = client.devices(hostname=hostname)
    found.sort(key=lambda each: (each.hostname, each.address))
    if form == "json":
        print_json(found)
        return
    closed = {e.device_uuid: e.closed for e in _list_deployables(client, hostname) if e.closed}
    rows = (
        (
            each.hostname,
            each.address,
            each.type,
            each.product_name or each.model,
            format_memory(each.memory_mb),
            each.driver,
            _state_text(each, closed=each.uuid in closed),
            each.fault or closed.get(each.uuid),
        )
        for each in found
    )
    headings = ["Host", "Address", "Type", "Model", "Memory", "Driver", "State", "Fault"]
    print_table(headings, rows, optional=["Memory"])


@device.command()
@host_argument
@address_argument
@format_option
def show(host: str, address: str, form: str) -> None:
    """Show a device, its offers, and why anything is not offered."""
    client = connect()
    found = _find_device(client, host, address)
    parts = [e for e in _list_deployables(client, found.hostname) if e.device_uuid == found.uuid]
    if form == "json":
        print_json({**vars(found), "deployables": parts})
        return
    facts = {
        "Product": found.product_name,
        "Memory": format_memory(found.memory_mb),
        "State": _state_text(found, closed=any(each.closed for each in parts)),
        "Host": found.hostname,
        "Address": found.address,
        "PCI path": " > ".join(found.pci_path) or None,
        "Links": [f"{e.count} {e.kind} to {e.peer or 'switches'}" for e in found.peer_links]
        or None,
        "Partitions": ", ".join(each.name for each in found.partitions) or None,
        "NUMA node": found.numa_node,
        "Type": found.type,
        "Vendor": found.vendor,
        "Model": found.model,
        "Serial": ", ".join(each.serial for each in found.drives if each.serial) or None,
        "Driver": found.driver,
        "Labels": sorted({label for each in parts for label in each.labels}) or None,
        "Pinned to": sorted({pin for each in parts for pin in each.pins}) or None,
        "UUID": found.uuid,
    }
    print_table(["Field", "Value"], (row for row in facts.items() if row[1] is not None))
    if any(each.offers for each in parts):
        say("")
        print_offers(parts)
    if reasons := list(_unavailability_notes(found, parts)):
        say("", *reasons)


@device.command()
@host_argument
@address_argument
@click.option("--reason", metavar="TEXT", help="Shown with the device, and kept in the history.")
def disable(host: str, address: str, reason: str | None) -> None:
    """Keep new binds off a device. It keeps its units."""
    client = connect()
    client.disable_device(_find_device(client, host, address).uuid, reason)
    say(f"Device {address} of {host} is disabled.")


@device.command()
@host_argument
@address_argument
def enable(host: str, address: str) -> None:
    """Let a disabled device take binds again."""
    client = connect()
    found = _find_device(client, host, address)
    client.enable_device(found.uuid)
    but = f", but unusable: {found.fault}" if found.fault else ""
    say(f"Device {address} of {host} is enabled{but}.")


@device.command()
@host_argument
@address_argument
@click.argument("traits", metavar="[TRAIT]...", nargs=-1, shell_complete=completion.traits)
@click.option(
    "--remove",
    multiple=True,
    metavar="TRAIT",
    shell_complete=completion.traits,
    help="A label to remove. May be repeated.",
)
def label(host: str, address: str, traits: Sequence[str], remove: Sequence[str]) -> None:
    """Add traits to a device, or remove them.

    A profile can then require or forbid them, and Placement and Kubernetes are told. Units that
    are held stay. To label many devices, use `accel apply`.

    \b
    accel device label gpu-01 18:00.0 CUSTOM_TRAINING
    accel device label gpu-01 18:00.0 --remove CUSTOM_TRAINING
    """
    if not (traits or remove):
        raise click.UsageError("Give a TRAIT to add, or --remove TRAIT.")
    client = connect()
    add, remove = ([each.upper() for each in typed] for typed in (traits, remove))
    with _without_field_names():
        now = client.label_device(_find_device(client, host, address).uuid, add, remove)
    labels = f"the labels {', '.join(now.labels)}" if now.labels else "no labels"
    say(f"Device {address} of {host} has {labels}.")


@device.command()
@host_argument
@address_argument
@click.argument("types", metavar="[TYPE]...", nargs=-1)
@click.option("--undo", is_flag=True, help="Let it serve every type again.")
def pin(host: str, address: str, types: Sequence[str], undo: bool) -> None:
    """Fix a card's type, so that it no longer follows demand.

    A TYPE is an offer's name or id from `accel device show`. The card then serves only those
    types, to everyone. They replace any earlier pins. Units that are held stay.

    \b
    accel device pin gpu-01 18:00.0 1g.10gb 3g.40gb
    accel device pin gpu-01 18:00.0 whole
    accel device pin gpu-01 18:00.0 --undo
    """
    if bool(types) == undo:
        raise click.UsageError("Give either a TYPE or --undo.")
    client = connect()
    with _without_field_names():
        now = client.pin_device(_find_device(client, host, address).uuid, types)
    state = f"pinned to {', '.join(now.pins)}" if now.pins else "not pinned"
    say(f"Device {address} of {host} is {state}.")


@device.command()
@host_argument
@address_argument
@options.wait(
    900, f"0 returns at once. If a longer wait runs out, the status is {ExitStatus.IN_PROGRESS}."
)
def clean(host: str, address: str, wait: int) -> None:
    """Erase a drive that is not known to be clean, so that it is offered.

    All of its data is destroyed. A drive that is mounted, open or bound is never erased.
    """
    client = connect()
    found = _find_device(client, host, address)
    title = f"Device {address} of {host}"
    if found.drives and all(each.clean for each in found.drives):
        say(f"{title} is clean already.")
        return
    found = client.clean_device(found.uuid, wait=wait)
    if found.cleaning:
        say(f"{title} is being erased; see `accel device show {host} {address}`.")
        raise click.exceptions.Exit(ExitStatus.IN_PROGRESS if wait else 0)
    if found.cleaning_fault:
        raise CommandError(f"{title} was not erased: {found.cleaning_fault}.")
    say(f"{title} is erased.")


@device.command()
@host_argument
@address_argument
def forget(host: str, address: str) -> None:
    """Remove a device that is gone for good.

    It must be missing, and no instance may hold a unit of it. Its history stays.
    """
    client = connect()
    found = _find_device(client, host, address)
    parts = {
        e.uuid for e in client.deployables(hostname=found.hostname) if e.device_uuid == found.uuid
    }
    held = [van for van in client.vans(hostname=found.hostname) if van.deployable_uuid in parts]
    client.forget_device(found.uuid)
    say(f"Device {address} of {host} is forgotten.")
    warn_of_uncleaned(held)


@contextmanager
def _without_field_names() -> Iterator[None]:
    """Drop the request's field, such as `add[0]`, from a refusal: the user typed no such name."""
    from accel.client import ApiError

    try:
        yield
    except ApiError as error:
        if found := re.match(r"(add|remove|types)(\[[0-9]+\])?: ", str(error)):
            raise CommandError(str(error)[found.end() :]) from error
        raise


def _find_device(client: "Client", host: str, address: str) -> "Device":
    """Return the host's device with this address or deployable, or fail with the reason."""
    agent = find_host(client, host)
    found = client.devices(hostname=agent.name)
    for each in found:
        if values.matches_address(address, each.address):
            return each
    named = {
        each.device_uuid for each in _list_deployables(client, agent.name) if each.name == address
    }
    if owner := next((each for each in found if each.uuid in named), None):
        return owner
    skipped = [each for each in agent.skipped if values.matches_address(address, each["address"])]
    if skipped:
        reasons = (f"{each['driver']} skipped it: {each['reason']}" for each in skipped)
        raise CommandError(
            f"Host {host} does not offer {address}.", *reasons, status=ExitStatus.NOT_FOUND
        )
    known = ", ".join(sorted(each.address for each in found)) or "none"
    raise CommandError(
        f"Host {host} has no device {address}; it has {known}.", status=ExitStatus.NOT_FOUND
    )


def _list_deployables(client: "Client", hostname: str | None) -> list["Deployable"]:
    """Return the deployables, or none if the caller's role may list only devices."""
    from accel.client import ApiError

    try:
        return client.deployables(hostname=hostname)
    except ApiError as error:
        if error.status != 403:
            raise
        return []


def _unavailability_notes(found: "Device", parts: Sequence["Deployable"]) -> Iterator[str]:
    """Yield a line for each reason why the device, or a form of it, takes no binds."""
    if found.fault:
        yield f"Fault: {found.fault}"
    for each in parts:
        if each.closed:
            yield f"{each.name} is closed: {each.closed}"
        if each.unavailable and each.unavailable != each.closed and not found.fault:
            yield f"{each.name} takes no binds: {each.unavailable}"
    board_info = json.loads(found.std_board_info)
    for absent in (absent for each in parts for absent in each.not_offered):
        if absent["reason"] not in board_info.values():
            yield f"Not offered as {absent['name']}: {absent['reason']}"
    for key, reason in board_info.items():
        if key.startswith(NOT_OFFERED):
            form = key.removeprefix(NOT_OFFERED).replace("_", " ").replace("mig", "MIG")
            yield f"Not offered {form}: {reason}"
        elif key.startswith(SKIPPED):
            yield f"Function {key.removeprefix(SKIPPED)} is not offered: {reason}"


def _state_text(found: "Device", *, closed: bool) -> str:
    if found.missing:
        health = "missing"
    elif found.fault:
        health = "faulty"
    else:
        health = "closed" if closed else "ok"
    reason = f" ({found.disabled_reason})" if found.disabled_reason else ""
    return health if found.status == "enabled" else f"{health}, disabled{reason}"
