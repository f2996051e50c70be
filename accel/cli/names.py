"""Turns the names that tables print into the ids that the API takes.

An id is passed on as it is. `instance` and `bitstream` are callbacks of parameters. They also pass
on a name that they cannot look up, for the command's own request to report.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING
from uuid import UUID

import click

from accel.cli.exit_status import CommandError, ExitStatus
from accel.cli.output import connect
from accel.cli.suggestions import find_host
from accel.cli.values import matches_address
from accel.spelling import nearest_same_model

if TYPE_CHECKING:
    from accel.client import Client

MAX_CANDIDATES = 20


def instance(ctx: click.Context, _param: click.Parameter, typed: str | None) -> str | None:
    """Return the UUID of the instance whose units are attached to the guest of this name."""
    from accel.client import ClientError

    if typed and not (ctx.resilient_parsing or _is_uuid(typed)):
        with suppress(ClientError):
            vans = [van for van in connect().vans(guest=typed) if van.slot is not None]
            found = {str(v.instance_uuid): f"on {v.hostname}, of {v.project_id}" for v in vans}
            return _only("guest", typed, found) or typed
    return typed


def bitstream(ctx: click.Context, _param: click.Parameter, typed: str | None) -> str | None:
    """Return the id of the bitstream that has this id, or else this name."""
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
            typed, (), "`accel host show HOST` lists them; an address needs --host."
        )
    hostname = find_host(client, hostname).name
    cards = {d.uuid for d in client.devices(hostname=hostname) if matches_address(typed, d.address)}
    on_host = client.deployables(hostname=hostname)
    at_address = {each.name: each.uuid for each in on_host if each.device_uuid in cards}
    if name := _only("deployable", typed, dict.fromkeys(at_address, "")):
        return at_address[name]
    raise _no_deployable(typed, (each.name for each in on_host), "`accel host show` lists them.")


def _no_deployable(typed: str, known: Iterable[str], advice: str) -> CommandError:
    near = nearest_same_model(typed, known)
    hint = f"Did you mean {near}?" if near else advice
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
