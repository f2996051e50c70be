"""accel history"""

import click

from accel.cli import completion, options
from accel.cli.output import connect, format_option, format_time, print_json, print_table, say


@click.command()
@options.instance("Only this instance's.", by_guest=True)
@click.option("--van", metavar="UUID", shell_complete=completion.vans, help="Only this VAN's.")
@options.host("Only this host's.")
@click.option("--request", metavar="ID", help="Only what this API request led to.")
@click.option(
    "--last",
    type=click.IntRange(1, 1_000_000),
    default=200,
    metavar="COUNT",
    show_default=True,
    help="Show no more than so many, the newest.",
)
@format_option
def history(
    instance: str | None,
    van: str | None,
    hostname: str | None,
    request: str | None,
    last: int,
    form: str,
) -> None:
    """Show what has happened, with the ids of the requests.

    A request's id is in the logs of the API, the conductor and the agent.
    """
    found = connect().history(
        instance, van_uuid=van, hostname=hostname, request_id=request, last=last + 1
    )
    events = found[-last:]
    if form == "json":
        print_json(events)
    elif events:
        rows = (
            (
                format_time(e.created_at),
                e.event,
                e.hostname,
                e.subject,
                e.van_uuid,
                e.request_id,
                e.detail,
            )
            for e in events
        )
        print_table(["Time (UTC)", "Event", "Host", "Subject", "VAN", "Request", "Detail"], rows)
    else:
        say("No event matches.", err=True)
    if len(found) > last:
        say(f"These are the last {last}; --last shows more.", err=True)
