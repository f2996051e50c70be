"""accel van"""

from typing import TYPE_CHECKING

import click

from accel.cli import completion, options, progress
from accel.cli.exit_status import CommandError, ExitStatus, note_if_outcome_unknown
from accel.cli.output import (
    connect,
    format_option,
    format_units,
    print_json,
    print_record,
    print_vans,
    say,
)
from accel.cli.suggestions import require_host

if TYPE_CHECKING:
    from accel.client import Van

uuid_argument = click.argument("uuid", shell_complete=completion.vans)
cleaning_wait_option = options.wait(
    300, f"0 returns at once. If a longer wait runs out, the status is {ExitStatus.IN_PROGRESS}."
)


@click.group()
def van() -> None:
    """Show, reprogram, clean and adopt VANs: the units' attach handles."""


@van.command("list")
@options.instance("Only this instance's.", by_guest=True)
@options.host("Only those on this host.")
@format_option
def list_(instance: str | None, hostname: str | None, form: str) -> None:
    """List the VANs, with those that are released and not yet clean."""
    client = connect()
    if not (found := client.vans(instance, hostname=hostname)):
        require_host(client, hostname)
    (print_json if form == "json" else print_vans)(found)


@van.command()
@uuid_argument
@format_option
def show(uuid: str, form: str) -> None:
    """Show a VAN."""
    (print_json if form == "json" else print_record)(connect().van(uuid))


@van.command()
@uuid_argument
@options.bitstream("The bitstream to load.")
@options.function("Or the function to load.")
@options.wait(300, f"0 leaves it to run. If it runs out, the status is {ExitStatus.IN_PROGRESS}.")
@format_option
def program(uuid: str, bitstream: str | None, function: str | None, wait: int, form: str) -> None:
    """Give a VAN that has its FPGA region to itself another bitstream."""
    if bool(bitstream) == bool(function):
        raise click.UsageError("Give either --bitstream or --function.")
    client, follow_up = connect(), f"See it with `accel van show {uuid}`."
    with (
        note_if_outcome_unknown(
            f"If the service took the request, the programming goes on. {follow_up}"
        ),
        progress.show_bind_progress(client, lambda: [client.van(uuid)]),
    ):
        done = client.program(uuid, bitstream_id=bitstream, function_name=function, wait=wait)
    (print_json if form == "json" else print_record)(done)
    if wait and done.state != "Ready":
        say(f"The wait ran out, and the programming goes on. {follow_up}", err=True)
        raise click.exceptions.Exit(ExitStatus.IN_PROGRESS)


@van.command()
@click.argument("uuids", metavar="VAN...", nargs=-1, required=True, shell_complete=completion.vans)
@options.instance("The instance that has the units.", required=True)
@options.project("The instance's project. Nova knows a server's.")
@click.option(
    "--profile",
    metavar="NAME",
    shell_complete=completion.profiles,
    help="The profile with which they were bound. A pod's may have none.",
)
@click.option(
    "--scheduler",
    type=click.Choice(["nova", "kubernetes"]),
    help="Who bound them. Nova is recognised by its allocations in Placement.",
)
@click.option("--binding", metavar="UUID", help="The UUID by which its client knows the binding.")
@format_option
def adopt(
    uuids: tuple[str, ...],
    instance: str,
    project: str | None,
    profile: str | None,
    scheduler: str | None,
    binding: str | None,
    form: str,
) -> None:
    """Give VANs that have no owner to an instance.

    These are the units that were bound after the backup from which the database was restored.
    Name all the VANs of one bind together. Their guest is not disturbed.
    """
    adopted = connect().adopt(
        uuids, instance, profile, project_id=project, scheduler=scheduler, binding_uuid=binding
    )
    if form == "json":
        print_json(adopted)
    else:
        say(f"Instance {instance} has adopted {format_units(len(adopted))}.")
        print_vans(adopted)


@van.command()
@uuid_argument
@cleaning_wait_option
@format_option
def clean(uuid: str, wait: int, form: str) -> None:
    """Have a quarantined VAN's cleaning tried again now."""
    advice = "Fix the cause and try again, or clean it by hand and run `accel van mark-clean`."
    _print_cleaning_result(connect().clean(uuid, wait=wait), wait, form, advice)


@van.command("mark-clean")
@uuid_argument
@click.option("--reason", required=True, metavar="TEXT", help="What you did, for the history.")
@cleaning_wait_option
@format_option
def mark_clean(uuid: str, reason: str, wait: int, form: str) -> None:
    """Free a quarantined place that you cleaned or replaced.

    Its next owner gets whatever is left there. A unit that is still open is never freed.
    """
    advice = "It was not marked clean; run this again once the cause is gone."
    _print_cleaning_result(connect().mark_clean(uuid, reason, wait=wait), wait, form, advice)


def _print_cleaning_result(van: "Van", wait: int, form: str, advice: str) -> None:
    """Print how the cleaning went, and fail with `advice` if the VAN is not released."""
    if form == "json":
        print_json(van)
    elif van.retrying:
        say(f"The agent of {van.hostname} has yet to answer; see `accel van show {van.uuid}`.")
    elif van.state == "Released":
        say(f"VAN {van.uuid} is Released, and its place on {van.deployable_name} is free.")
    if van.retrying:
        raise click.exceptions.Exit(ExitStatus.IN_PROGRESS if wait else 0)
    if van.state != "Released":
        if van.state == "Withheld":
            advice = "It is cleaned once its guest has closed it."
        raise CommandError(
            f"VAN {van.uuid} is {van.state}: {van.fault or 'it is being cleaned'}.", advice
        )
