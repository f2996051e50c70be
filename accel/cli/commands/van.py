"""accel van"""

import click

from accel.cli import adopt, cleaning, completion, options, progress
from accel.cli.exit_status import ExitStatus, note_if_outcome_unknown
from accel.cli.output import connect, format_option, print_json, print_record, print_vans, say
from accel.cli.suggestions import require_host


@click.group()
def van() -> None:
    """Show, reprogram, clean and adopt VANs: the units' attach handles."""


@van.command("list")
@options.instance("Only this instance's.")
@options.host("Only those on this host.")
@format_option
def list_(instance: str | None, hostname: str | None, form: str) -> None:
    """List the VANs, with those that are released and not yet clean."""
    client = connect()
    if not (found := client.vans(instance, hostname=hostname)):
        require_host(client, hostname)
    (print_json if form == "json" else print_vans)(found)


@van.command()
@click.argument("uuid", shell_complete=completion.vans)
@format_option
def show(uuid: str, form: str) -> None:
    """Show a VAN."""
    (print_json if form == "json" else print_record)(connect().van(uuid))


@van.command()
@click.argument("uuid", shell_complete=completion.vans)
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


van.add_command(adopt.adopt)
van.add_command(cleaning.clean)
van.add_command(cleaning.mark_clean)
