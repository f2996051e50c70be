"""accel bind, and accel binding, which shows its result"""

from collections.abc import Sequence
from typing import TYPE_CHECKING
from uuid import uuid4

import click

from accel.cli import completion, options, progress
from accel.cli.exit_status import CommandError, ExitStatus, note_if_outcome_unknown
from accel.cli.output import (
    connect,
    format_option,
    format_time,
    print_json,
    print_table,
    print_vans,
    say,
)
from accel.cli.suggestions import require_host, suggest_host, suggest_profile

if TYPE_CHECKING:
    from accel.client import BindError, Binding


@click.command()
@click.argument("profile", shell_complete=completion.profiles)
@options.instance("The instance to bind to.", required=True)
@options.host("Use this host's devices.")
@click.option("--numa-node", type=int, help="Use devices on this NUMA node.")
@click.option(
    "--numa-policy",
    type=click.Choice(["required", "preferred"], case_sensitive=False),
    help="Keep all the units on one NUMA node: that of --numa-node, or else any.",
)
@options.handle_types("Use only units with this type of handle, such as PCI.")
@click.option("--deployable", metavar="UUID", help="Use this deployable.")
@click.option("--uuid", metavar="UUID", help="The binding's UUID; it makes the call repeatable.")
@options.wait(
    300, f"0 leaves the bind to run. If it runs out, the status is {ExitStatus.IN_PROGRESS}."
)
@format_option
def bind(
    profile: str,
    instance: str,
    hostname: str | None,
    numa_node: int | None,
    numa_policy: str | None,
    handle_types: Sequence[str],
    deployable: str | None,
    uuid: str | None,
    wait: int,
    form: str,
) -> None:
    """Bind a profile's accelerators to an instance."""
    from accel.client import BindError

    client, chosen = connect(), uuid or str(uuid4())
    try:
        with (
            note_if_outcome_unknown(
                f"If the service took the bind, it goes on. {_follow_up_hint(chosen)}"
            ),
            suggest_profile(client, profile),
            suggest_host(client, hostname),
            progress.show_bind_progress(client, lambda: client.binding(chosen).vans),
        ):
            made = client.bind(
                instance,
                profile,
                wait=wait,
                uuid=chosen,
                hostname=hostname,
                numa_node=numa_node,
                numa_policy=numa_policy,
                deployable_uuid=deployable,
                handle_types=handle_types,
            )
    except BindError as error:
        if error.code != "refused":
            error.add_note(f"It stays listed until `accel release {chosen}`.")
        elif refusal := _refusal_with_reasons(error, profile):
            raise refusal from error
        raise
    _print_binding(made, form, awaited=bool(wait))


@click.group()
def binding() -> None:
    """Show bindings, and why one failed."""


@binding.command("list")
@options.instance("Only this instance's.")
@options.host("Only those on this host.")
@click.option("--failed", is_flag=True, help="Only those that failed.")
@format_option
def list_(instance: str | None, hostname: str | None, failed: bool, form: str) -> None:
    """List the bindings. One that failed stays until it is released."""
    client = connect()
    if not (found := client.bindings(instance, hostname=hostname)):
        require_host(client, hostname)
    found = [each for each in found if each.state == "BindFailed" or not failed]
    if form == "json":
        print_json(found)
        return
    rows = (
        (
            b.uuid,
            b.state,
            b.device_profile_name,
            b.hostname,
            b.instance_uuid,
            format_time(b.created_at),
        )
        for b in found
    )
    print_table(["Binding", "State", "Profile", "Host", "Instance", "Created (UTC)"], rows)
    say(*(f"{each.uuid}: {each.fault}" for each in found if each.fault))


@binding.command()
@click.argument("uuid", shell_complete=completion.bindings)
@options.wait(0, "Wait while it is in progress, and end with the status that `bind` would.")
@format_option
def show(uuid: str, wait: int, form: str) -> None:
    """Show a binding, with its VANs or its fault."""
    client = connect()
    with progress.show_bind_progress(client, lambda: client.binding(uuid).vans):
        found = client.binding(uuid, wait=wait)
    _print_binding(found, form, awaited=bool(wait))


def _refusal_with_reasons(error: "BindError", profile: str) -> CommandError | None:
    """Return an error with a line for each device's reason, or None if no device is the cause."""
    start, found, _ = str(error).partition(" fits nowhere: ")
    if not (found and error.reasons):
        return None
    return CommandError(
        f"{start} fits nowhere:",
        *(f"  {reason}" for reason in error.reasons),
        f"`accel explain {profile}` shows where it fits, and why not elsewhere.",
        status=ExitStatus.REFUSED,
    )


def _print_binding(found: "Binding", form: str, *, awaited: bool) -> None:
    """Print a binding. If it was waited for, exit with a status that says how it ended."""
    if form == "json":
        print_json(found)
    else:
        why = f": {found.fault}" if found.fault else ""
        say(f"Binding {found.uuid} is {found.state} on {found.hostname}{why}.")
        if found.vans:
            print_vans(found.vans)
        for name in dict.fromkeys(van.partition for van in found.vans if van.partition):
            say(f"Partition of linked devices: {name}")
    if awaited and found.state == "BindStarted":
        say(f"The wait ran out, and the bind goes on. {_follow_up_hint(found.uuid)}", err=True)
        raise click.exceptions.Exit(ExitStatus.IN_PROGRESS)
    if awaited and found.state != "Bound":
        raise click.exceptions.Exit(ExitStatus.FAILED)


def _follow_up_hint(uuid: str) -> str:
    return f"See it with `accel binding show {uuid}`, or end it with `accel release {uuid}`."
