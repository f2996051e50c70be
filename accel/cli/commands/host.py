"""accel host"""

import shlex
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from accel.cli import completion
from accel.cli.exit_status import CommandError, ExitStatus
from accel.cli.output import (
    connect,
    format_option,
    format_time,
    format_units,
    print_json,
    print_offers,
    print_table,
    print_vans,
    say,
    warn_of_uncleaned,
)
from accel.cli.suggestions import find_host, suggest_host

if TYPE_CHECKING:
    from accel.client import Client, Deployable, Destination, Host, Van

POLL = 1
FOR_EVER = 10**9

name_argument = click.argument("name", shell_complete=completion.hosts)


@click.group()
def host() -> None:
    """Show, drain and forget hosts."""


@host.command("list")
@format_option
def list_(form: str) -> None:
    """List the hosts whose agents have reported."""
    hosts = sorted(connect().hosts(), key=lambda each: each.name)
    if form == "json":
        print_json(hosts)
    else:
        rows = ((each.name, _state_text(each), format_time(each.seen_at)) for each in hosts)
        print_table(["Host", "State", "Last heard (UTC)"], rows)


@host.command()
@name_argument
@click.option("--topology", is_flag=True, help="Draw its PCIe tree, links and partitions instead.")
@format_option
def show(name: str, topology: bool, form: str) -> None:
    """Show a host's offers, with their traits and free units."""
    client = connect()
    found = find_host(client, name)
    deployables = client.deployables(hostname=found.name)
    if topology:
        _show_topology(client, found, deployables, form)
        return
    if form == "json":
        print_json({**vars(found), "deployables": deployables})
        return
    say(f"Host {found.name} is {_state_text(found)}.")
    _print_clones(found)
    print_offers(deployables)
    notes = _deployable_notes(deployables)
    notes += [f"{s['driver']} skipped {s['address']}: {s['reason']}" for s in found.skipped]
    say(*notes, *_unowned_van_notes(client, found.name))


def _show_topology(
    client: "Client", found: "Host", deployables: Sequence["Deployable"], form: str
) -> None:
    from accel.cli import topology_tree

    devices, vans = client.devices(hostname=found.name), client.vans(hostname=found.name)
    shown = topology_tree.build(devices, deployables, vans)
    if form == "json":
        print_json({**vars(found), "topology": shown})
    else:
        say(f"Host {found.name} is {_state_text(found)}.", *topology_tree.draw(shown))


def _deployable_notes(deployables: Sequence["Deployable"]) -> list[str]:
    """Return lines on which deployables take no binds, are reserved, or go to a scheduler."""
    notes = [f"{each.name}: {each.unavailable}" for each in deployables if each.unavailable]
    if len(notes) > 1 and len({each.unavailable for each in deployables}) == 1:
        notes = [f"No deployable takes binds: {deployables[0].unavailable}"]
    for each in deployables:
        if each.wiping and each.wiping["reserved"] and not each.unavailable:
            project = each.wiping["project_id"] or "that last used it"
            notes.append(f"{each.name}: until it is wiped, it serves only the project {project}")
        if each.wiping and each.wiping["remedy"]:
            notes.append(f"{each.name}: {each.wiping['remedy']}")
        if each.supply.get("scheduler"):
            state, offer = each.supply["state"], _offer_display_name(each, each.supply["offer"])
            notes.append(f"{each.name}: {state} as {offer} for {each.supply['scheduler']}")
        if shown := each.placement:
            notes += [
                f"{each.name}: {_offer_display_name(each, o)} is not in Placement: {why}"
                for o, why in shown["left_out"].items()
            ]
            if shown["fault"]:
                notes.append(f"{each.name}: {shown['fault']}")
    return notes


@host.command()
@name_argument
@click.option("--reason", metavar="TEXT", help="Shown with the host, and kept in the history.")
@click.option(
    "--wait",
    type=click.IntRange(0, FOR_EVER),
    is_flag=False,
    flag_value=FOR_EVER,
    default=0,
    metavar="[SECONDS]",
    help="Wait until no guest has a unit there, by default with no limit. "
    f"If SECONDS run out, exit with {ExitStatus.IN_PROGRESS}.",
)
@format_option
def drain(name: str, reason: str | None, wait: int, form: str) -> None:
    """Keep new binds off a host, and show where its instances could go.

    Nothing is moved, reserved or released. Repeat it to see what is left. To test the host before
    you resume it:

    \b
    accel bind PROFILE --instance UUID --host NAME --allow-drained
    """
    client = connect()
    with suggest_host(client, name):
        client.drain_host(name, reason)
    found = client.host(name)
    if wait and form != "json" and (destinations := _find_destinations(client, found.name)):
        _print_destinations(destinations)
    held = _wait_until_empty(client, found.name, wait)
    if form == "json":
        destinations = _find_destinations(client, found.name)
        print_json({**vars(found), "vans": held, "destinations": destinations})
    elif held:
        say(f"Host {found.name} is drained, and still holds:")
        print_vans(held)
        if not wait and (destinations := _find_destinations(client, found.name)):
            say("")
            _print_destinations(destinations)
    else:
        say(f"Host {found.name} is drained, and holds no units.")
    if wait and _count_in_use(held):
        say("The wait ran out, and the host stays drained.", err=True)
        raise click.exceptions.Exit(ExitStatus.IN_PROGRESS)


@host.command()
@name_argument
def resume(name: str) -> None:
    """Let a drained host take binds again."""
    client = connect()
    found = find_host(client, name)
    client.resume_host(name)
    change = "is no longer drained" if found.drained else "was not drained"
    say(f"Host {found.name} {change}{'' if found.alive else ', but it is silent'}.")


@host.command()
@name_argument
@click.argument("boot_id")
def choose(name: str, boot_id: str) -> None:
    """Choose which of the machines that use a host's name is the host.

    `accel host show` lists their boot ids. The host's units are made on the chosen machine, and
    the others keep what they have.
    """
    client = connect()
    found = find_host(client, name)
    client.choose_host(found.name, boot_id)
    say(f"Host {found.name} is the machine with boot id {boot_id}.")
    say("Give any other machine a name of its own, or stop its agent.")


@host.command()
@name_argument
def forget(name: str) -> None:
    """Remove a host that is gone for good.

    It must be silent, and no instance may hold a unit there. Its history stays.
    """
    client = connect()
    found = find_host(client, name)
    held = client.vans(hostname=found.name)
    client.forget_host(found.name)
    say(f"Host {found.name} is forgotten.")
    warn_of_uncleaned(held)


def _unowned_van_notes(client: "Client", hostname: str) -> list[str]:
    """Return a line for each VAN on the host that has no owner."""
    from accel.model import states
    from accel.model.reporting import audit

    return [
        f"{van.deployable_name}: {van.display_name} {audit.describe_unowned(van.uuid)}"
        for van in client.vans(hostname=hostname)
        if states.is_unowned(van.state, van.instance_uuid)
    ]


def _offer_display_name(deployable: "Deployable", offer_id: str | None) -> str | None:
    names = {offer.name: offer.display_name for offer in deployable.offers}
    return names.get(offer_id or "") or offer_id


def _print_clones(found: "Host") -> None:
    if found.clones:
        say(f"It is the machine with boot id {found.boot_id}. Clones, which get no orders:")
        rows = ((each["boot_id"], format_time(each["seen_at"])) for each in found.clones)
        print_table(["Boot id", "Last heard (UTC)"], rows)
        say(
            "A machine's boot id is in /proc/sys/kernel/random/boot_id. Rename or stop each clone, "
            f"or switch with: accel host choose {found.name} BOOT_ID"
        )


def _state_text(found: "Host") -> str:
    reason = f" ({found.drain_reason})" if found.drain_reason else ""
    words = ["alive" if found.alive else "silent"]
    if found.clones:
        words.append("cloned")
    if found.drained:
        words.append(f"drained{reason}")
    return ", ".join(words)


def _find_destinations(client: "Client", name: str) -> list["Destination"] | None:
    """Return where the host's instances could go, or warn: the drain has succeeded either way."""
    from accel.client import ClientError

    try:
        return client.destinations(name)
    except ClientError as error:
        say(f"Cannot tell where its instances could go: {error}", err=True)
        return None


def _print_destinations(found: Sequence["Destination"]) -> None:
    """Print the command that moves each instance, and why the others have no place."""
    placed = [each for each in found if each.hostname and not each.moving]
    if placed:
        say("These moves fit together now, in this order. Nothing is reserved for them:")
    for each in placed:
        command = shlex.join(["accel", "move", each.instance_uuid, "--to", str(each.hostname)])
        say(f"  {command}  # {format_units(each.units)}")
    if moving := [each for each in found if each.moving]:
        say("These are under way. Confirm each once its guest has moved:")
    for each in moving:
        say(f"  accel move {each.instance_uuid} --confirm  # to {each.hostname}")
    for each in found:
        if each.reason:
            say(f"Instance {each.instance_uuid} cannot move: {each.reason}.")


def _wait_until_empty(client: "Client", name: str, seconds: float) -> list["Van"]:
    """Wait until no unit of the host is in use or time runs out. Return the VANs left."""
    deadline, last_count = time.monotonic() + seconds, 0
    while True:
        held, left = client.vans(hostname=name), deadline - time.monotonic()
        if not (count := _count_in_use(held)) or left <= 0:
            return held
        if not client.host(name).drained:
            raise CommandError(f"Host {name} has been resumed meanwhile.")
        if count != last_count:
            say(f"Waiting for {format_units(count)} on {name}", err=True)
            last_count = count
        time.sleep(min(POLL, left))


def _count_in_use(held: Sequence["Van"]) -> int:
    """Count the VANs that a drain waits for. A quarantine may be the drain's very reason."""
    return sum(van.state != "Quarantined" for van in held)
