"""accel van clean and mark-clean"""

from typing import TYPE_CHECKING

import click

from accel.cli import completion, options
from accel.cli.exit_status import CommandError, ExitStatus
from accel.cli.output import connect, format_option, print_json, say

if TYPE_CHECKING:
    from accel.client import Van

uuid_argument = click.argument("uuid", shell_complete=completion.vans)
wait_option = options.wait(
    300, f"0 returns at once. If a longer wait runs out, the status is {ExitStatus.IN_PROGRESS}."
)


@click.command()
@uuid_argument
@wait_option
@format_option
def clean(uuid: str, wait: int, form: str) -> None:
    """Have a quarantined VAN's cleaning tried again now."""
    advice = "Mend the cause and try again, or clean it by hand and run `accel van mark-clean`."
    _report(connect().clean(uuid, wait=wait), wait, form, advice)


@click.command("mark-clean")
@uuid_argument
@click.option("--reason", required=True, metavar="TEXT", help="What you did, for the history.")
@wait_option
@format_option
def mark_clean(uuid: str, reason: str, wait: int, form: str) -> None:
    """Free a quarantined place that you cleaned or replaced.

    Its next owner gets whatever is left there. A unit that is still open is never freed.
    """
    advice = "It was not marked clean; run this again once the cause is gone."
    _report(connect().mark_clean(uuid, reason, wait=wait), wait, form, advice)


def _report(van: "Van", wait: int, form: str, advice: str) -> None:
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
            advice = "It is cleaned once its guest has let go of it."
        raise CommandError(
            f"VAN {van.uuid} is {van.state}: {van.fault or 'it is being cleaned'}.", advice
        )
