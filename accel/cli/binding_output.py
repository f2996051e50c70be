"""Prints bindings, and ends a command that has waited for one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from accel.cli.exit_status import CommandError, ExitStatus
from accel.cli.output import format_time, print_json, print_table, print_vans, say

if TYPE_CHECKING:
    from accel.client import BindError, Binding


def print_bindings(bindings: Sequence["Binding"]) -> None:
    """Print a table of bindings, and then why each one is failed, queued or overdue."""
    rows = (
        (
            b.uuid,
            ", ".join(filter(None, [b.state, b.overdue and "overdue", _move_text(b)])),
            b.position,
            b.device_profile_name,
            b.hostname,
            b.instance_uuid,
            format_time(b.created_at),
            b.expires_at and format_time(b.expires_at),
            b.project_id,
        )
        for b in bindings
    )
    headings = ["Binding", "State", "Position", "Profile", "Host", "Instance", "Created (UTC)"]
    optional = ["Position", "Lease ends (UTC)", "Project"]
    print_table([*headings, *optional[1:]], rows, optional=optional)
    say(*(f"{b.uuid}: {why}" for b in bindings for why in (b.fault, b.reason, b.overdue) if why))


def print_binding(found: "Binding", form: str, *, awaited: bool = False) -> None:
    """Print a binding. If it was waited for, exit with a status that says how it ended."""
    if form == "json":
        print_json(found)
    else:
        say(*describe(found))
        if found.vans:
            print_vans(found.vans)
        for name in dict.fromkeys(van.partition for van in found.vans if van.partition):
            say(f"It holds its host's NVLink partition {name}.")
    if not awaited or found.state == "Bound":
        return
    if found.state == "BindFailed":
        say(failure_hint(found.uuid), err=True)
        raise click.exceptions.Exit(ExitStatus.FAILED)
    left = "the request stays in the queue" if found.state == "Queued" else "the bind goes on"
    say(f"The wait ran out, and {left}. {follow_up_hint(found.uuid)}", err=True)
    raise click.exceptions.Exit(ExitStatus.IN_PROGRESS)


def describe(found: "Binding") -> list[str]:
    """Return the lines that give a binding's state, lease, move and place in the queue."""
    where = f" on {found.hostname}" if found.hostname else ""
    where += f" at position {found.position}" if found.position else ""
    why = found.fault or found.reason
    lines = [f"Binding {found.uuid} is {found.state}{where}{f': {why}' if why else ''}"]
    if found.queue_expires_at:
        lines.append(f"It waits until {format_time(found.queue_expires_at)} UTC at the latest")
    if found.expires_at:
        end = f"{format_time(found.expires_at)} UTC"
        overdue = f"Its lease ended at {end}, and it is overdue: {found.overdue}"
        lines.append(overdue if found.overdue else f"Its lease ends at {end}")
    if found.moving_to or found.replaces:
        command = f"accel move {found.instance_uuid}"
        end = f"End that with `{command} --confirm`, or undo it with `{command} --revert`"
        lines += [f"Its instance is {_move_text(found)}", end]
    return [f"{line.removesuffix('.')}." for line in lines]


def _move_text(found: "Binding") -> str | None:
    if found.replaces:
        return f"moving from {found.moving_from or 'another host'}"
    return found.moving_to and f"moving to {found.moving_to}"


def refusal_with_reasons(error: "BindError") -> CommandError | None:
    """Return an error with a line for each device's reason, or None if no device is the cause."""
    start, found, _ = str(error).partition(" fits nowhere: ")
    if not (found and error.reasons):
        return None
    reasons = (f"  {reason}" for reason in error.reasons)
    return CommandError(f"{start} fits nowhere:", *reasons, status=ExitStatus.REFUSED)


def follow_up_hint(uuid: str) -> str:
    return f"See it with `accel binding show {uuid}`, or end it with `accel release {uuid}`."


def failure_hint(uuid: str) -> str:
    return f"It stays listed until `accel release {uuid}`."
