"""Turns the names that tables print into the ids that the API takes.

An id is passed on as it is. `instance` and `bitstream` are callbacks of parameters.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING
from uuid import UUID

import click

from accel.cli.exit_status import CommandError, ExitStatus
from accel.cli.output import connect
from accel.cli.suggestions import find_host
from accel.cli.values import matches_address

if TYPE_CHECKING:
    from accel.client import Client

MAX_CANDIDATES = 20


def instance(ctx: click.Context, _param: click.Parameter, typed: str | None) -> str | None:
    """Return the UUID of the instance whose units are attached to the guest of this name."""
    if not typed or ctx.resilient_parsing or _is_uuid(typed):
        return typed
    vans = [van for van in connect().vans(guest=typed) if van.slot is not None]
    found = {str(van.instance_uuid): f"on {van.hostname}, of {van.project_id}" for van in vans}
    if uuid := _only("guest", typed, found):
        return uuid
    raise CommandError(
        f"{typed!r} is not a UUID, nor the name of a guest that has units attached.",
        "`accel van list` shows the instances and their guests.",
    )


def bitstream(ctx: click.Context, _param: click.Parameter, typed: str | None) -> str | None:
    """Return the id of the bitstream that has this id, or else this name.

    Any other text is passed on: a profile may name a bitstream that is not there yet.
    """
    from accel.client import ClientError

    if typed and not (ctx.resilient_parsing or _is_uuid(typed)):
        with suppress(ClientError):
            known = connect().bitstreams()
            if all(each.id != typed for each in known):
                named = (each for each in known if each.name == typed)
                found = {each.id: f"with function {each.function_name}" for each in named}
                return _only("bitstream", typed, found) or typed
    return typed


def deployable(client: "Client", typed: str, hostname: str | None) -> str:
    """Return the UUID of the deployable with this name, or at this PCI address of the host."""
    if _is_uuid(typed):
        return typed
    if named := client.deployables(name=typed):
        return named[0].uuid
    if hostname is None:
        raise _no_deployable(
            typed, "`accel host show HOST` lists them. A PCI address needs --host."
        )
    hostname = find_host(client, hostname).name
    cards = {d.uuid for d in client.devices(hostname=hostname) if matches_address(typed, d.address)}
    on_host = client.deployables(hostname=hostname)
    at_address = {each.name: each.uuid for each in on_host if each.device_uuid in cards}
    if name := _only("deployable", typed, dict.fromkeys(at_address, "")):
        return at_address[name]
    raise _no_deployable(typed, f"`accel host show {hostname}` lists them.")


def _no_deployable(typed: str, hint: str) -> CommandError:
    return CommandError(f"There is no deployable {typed!r}.", hint, status=ExitStatus.NOT_FOUND)


def _only(noun: str, typed: str, found: Mapping[str, str]) -> str | None:
    """Return the one key of `found`, if any. If it has several, fail with them and their values."""
    if len(found) > 1:
        lines = [f"  {key} {note}".rstrip() for key, note in found.items()]
        more = [f"  and {len(lines) - MAX_CANDIDATES} more"] * (len(lines) > MAX_CANDIDATES)
        start = f"{typed!r} names more than one {noun}; give one of these:"
        raise CommandError(start, *lines[:MAX_CANDIDATES], *more)
    return next(iter(found), None)


def _is_uuid(text: str) -> bool:
    try:
        UUID(text)
    except ValueError:
        return False
    return True
