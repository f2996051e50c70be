"""accel token"""

from datetime import datetime, timedelta

import click

from accel.cli import completion, options, values
from accel.cli.exit_status import note_if_outcome_unknown
from accel.cli.output import connect, format_option, format_time, print_json, print_table, say


@click.group()
def token() -> None:
    """Create, list and revoke tokens, for projects without Keystone."""


@token.command()
@options.project("The project that it acts for.", required=True)
@click.option(
    "--role",
    type=click.Choice(["reader", "member", "manager", "service", "admin"], case_sensitive=False),
    required=True,
    help="What it may do.",
)
@click.option(
    "--expires",
    type=values.time_or_duration,
    metavar="WHEN",
    help="After a duration (30d), or at a time in UTC (2027-06-01). By default, never.",
)
@format_option
def create(project: str, role: str, expires: datetime | timedelta | None, form: str) -> None:
    """Create a token, and print its secret. That is never shown again.

    Only the secret goes to stdout. Its holder puts it in ACCEL_TOKEN. Under the default policy,
    the roles are:

    \b
    reader   Sees its project's bindings, quota and usage
    member   Also binds, if the project's quota has self_service=true
    manager  Also sees hosts, devices and metrics
    service  Binds for any project, and reads all metrics
    admin    Does everything, in every project
    """
    client = connect()
    with note_if_outcome_unknown("If `accel token list` shows the new token, revoke it."):
        made = client.create_token(
            project,
            role,
            expires_at=expires if isinstance(expires, datetime) else None,
            duration=int(expires.total_seconds()) if isinstance(expires, timedelta) else None,
        )
    if form == "json":
        print_json(made)
        return
    until = f"until {format_time(made.expires_at)} UTC" if made.expires_at else "until revoked"
    say(f"Token {made.uuid} has the role {made.role} in {made.project_id}, {until}.", err=True)
    say("Its secret is shown only this once:", err=True)
    say(made.token)


@token.command("list")
@options.project("Only this project's.")
@format_option
def list_(project: str | None, form: str) -> None:
    """List the tokens, without their secrets."""
    found = connect().tokens(project)
    if form == "json":
        print_json(found)
        return
    rows = (
        (
            each.uuid,
            each.project_id,
            each.role,
            format_time(each.created_at),
            format_time(each.expires_at) if each.expires_at else "never",
        )
        for each in found
    )
    print_table(["Token", "Project", "Role", "Created (UTC)", "Expires (UTC)"], rows)


@token.command()
@click.argument("uuid", shell_complete=completion.tokens)
def revoke(uuid: str) -> None:
    """Revoke a token at once. What was bound with it stays."""
    connect().revoke_token(uuid)
    say(f"Token {uuid} is revoked.")
