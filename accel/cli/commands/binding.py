"""accel binding"""

import click

from accel.cli import completion, options, progress, values
from accel.cli.binding_output import describe, print_binding, print_bindings
from accel.cli.exit_status import note_if_outcome_unknown
from accel.cli.output import connect, format_option, print_json, say
from accel.cli.suggestions import require_host

uuid_argument = click.argument("uuid", shell_complete=completion.bindings)


@click.group()
def binding() -> None:
    """Show bindings and the queue, and extend leases."""


@binding.command("list")
@options.instance("Only this instance's.", by_guest=True)
@options.host("Only those on this host.")
@options.project("Only this project's.")
@click.option("--failed", is_flag=True, help="Only those that failed.")
@click.option("--queued", is_flag=True, help="Only those in the queue, in its order.")
@click.option("--overdue", is_flag=True, help="Only those that have outlasted their lease.")
@click.option("--moving", is_flag=True, help="Only those at either end of a move.")
@format_option
def list_(
    instance: str | None,
    hostname: str | None,
    project: str | None,
    failed: bool,
    queued: bool,
    overdue: bool,
    moving: bool,
    form: str,
) -> None:
    """List the bindings. One that failed stays until it is released.

    Given several of --failed, --queued, --overdue and --moving, it lists each kind.
    """
    client = connect()
    if not (found := client.bindings(instance, hostname=hostname)):
        require_host(client, hostname)
    found = [each for each in found if project in (None, each.project_id)]
    if failed or queued or overdue or moving:
        states = ["BindFailed"] * failed + ["Queued"] * queued
        found = [
            each
            for each in found
            if each.state in states
            or (overdue and each.overdue)
            or (moving and (each.replaces or each.moving_to))
        ]
    found.sort(key=lambda each: each.position or 0)
    (print_json if form == "json" else print_bindings)(found)


@binding.command()
@uuid_argument
@options.wait(0, "Wait while it is queued or in progress, and end as `bind` would.")
@format_option
def show(uuid: str, wait: int, form: str) -> None:
    """Show a binding, with its VANs, its fault or its place in the queue."""
    client = connect()
    with progress.show_binding_progress(client, uuid):
        found = client.binding(uuid, wait=wait)
    print_binding(found, form, awaited=bool(wait))


@binding.command()
@uuid_argument
@click.option(
    "--for",
    "duration",
    type=values.seconds,
    required=True,
    metavar="DURATION",
    help="How much longer, such as 90m or 8h.",
)
@format_option
def extend(uuid: str, duration: int, form: str) -> None:
    """Add to a binding's lease: from its end, or from now if it is overdue."""
    client = connect()
    with note_if_outcome_unknown(
        f"It may have been extended; see `accel binding show {uuid}` before you repeat this."
    ):
        extended = client.extend(uuid, duration)
    if form == "json":
        print_json(extended)
    else:
        say(*describe(extended))
