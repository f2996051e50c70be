"""accel quota"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

from accel.cli import completion
from accel.cli.files import quota_settings
from accel.cli.output import connect, format_option, print_json, print_table, say
from accel.errors import Invalid
from accel.model.sharing.durations import format_duration

if TYPE_CHECKING:
    from accel.client import Quota

project_argument = click.argument("project", shell_complete=completion.projects)


@click.group()
def quota() -> None:
    """Limit what each project holds, and let its members bind."""


@quota.command("set")
@project_argument
@click.argument(
    "settings",
    metavar="KEY=VALUE...",
    nargs=-1,
    required=True,
    shell_complete=completion.quota_keys,
)
@format_option
def set_(project: str, settings: Sequence[str], form: str) -> None:
    """Set some keys of a project's quota. Lowering one takes nothing away.

    \b
    cards=4            GPUs and FPGAs; a slice counts as its share of one
    cards:H100=1.5     The same, of one model
    PGPU=2             Units of a resource class
    max_duration=8h    The longest lease
    self_service=true  Members may bind what the quota lists
    KEY=none           Removes a key
    """
    limits: dict[str, float | None] = {}
    for setting in settings:
        key, value = _parse_setting(setting)
        if key in limits:
            raise click.UsageError(f"{key} is given twice.")
        limits[key] = value
    client = connect()
    _print_quota(client.set_quota(project, limits), form)
    warnings = quota_settings.list_warnings(client, [k for k in limits if limits[k] is not None])
    say(*(f"Warning: {each}" for each in warnings), err=True)


@quota.command()
@project_argument
@format_option
def show(project: str, form: str) -> None:
    """Show a project's quota, and what it holds against it."""
    _print_quota(connect().quota(project), form)


@quota.command("list")
@format_option
def list_(form: str) -> None:
    """List the quotas. A member sees that of its own project."""
    (print_json if form == "json" else _print_table)(connect().quotas())


@quota.command()
@project_argument
def delete(project: str) -> None:
    """Delete a project's quota. It keeps what it holds."""
    connect().delete_quota(project)
    say(f"Project {project} has no quota now: it has no limit, and its members cannot bind.")


def _parse_setting(setting: str) -> tuple[str, float | None]:
    """Read KEY=VALUE. The service judges the key, and the range of the value."""
    typed, found, text = (each.strip() for each in setting.partition("="))
    if not (typed and found):
        raise click.UsageError(f"{setting!r} is not KEY=VALUE, such as cards=4.")
    key = quota_settings.normalize_key(typed)
    try:
        return key, quota_settings.parse_value(key, text)
    except Invalid as error:
        raise click.UsageError(f"{key}: {error} {key}=none removes the key.") from error


def _print_quota(found: "Quota", form: str) -> None:
    if form == "json":
        print_json(found)
    else:
        _print_table([found])


def _print_table(quotas: Sequence["Quota"]) -> None:
    rows = [(each.project_id, *row) for each in quotas for row in _rows(each)]
    print_table(["Project", "Key", "Limit", "Held", "Note"], rows, optional=["Note"])


def _rows(found: "Quota") -> Iterator[tuple[str, str | None, str, str]]:
    """Yield each key that is set or held, with its limit, what is held, and a note."""
    for key in {**found.limits, **found.held}:
        limit, held = found.limits.get(key), found.held.get(key, 0)
        if limit is None:
            yield key, None, _format_amount(held), ""
        elif key == "max_duration":
            yield key, format_duration(limit), "", ""
        elif key == "self_service":
            yield key, str(limit).lower(), "", ""
        else:
            note = "over the limit" if round(held, 2) > round(limit, 2) else ""
            if key in found.unmatched:
                note = note or "the fleet lacks this"
            yield key, _format_amount(limit), _format_amount(held), note


def _format_amount(amount: float) -> str:
    return f"{round(amount, 2):.10g}"
