"""accel usage"""

from datetime import datetime

import click

from accel.cli import options, values
from accel.cli.output import connect, format_time, print_json, print_table, say

COLUMNS = {"project": "project_id", "model": "model", "instance": "instance_uuid"}


def _split_groupings(text: str) -> list[str]:
    names = [each.strip().lower() for each in text.split(",")]
    if unknown := [each for each in names if each not in COLUMNS]:
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(COLUMNS)}.")
    return names


@click.command()
@click.option(
    "--from",
    "start",
    type=values.past_time,
    metavar="WHEN",
    help="The start of the period. By default, that of the month in which it ends.",
)
@click.option(
    "--to",
    "end",
    type=values.past_time,
    metavar="WHEN",
    help="Its end, which is not included. By default, now.",
)
@click.option(
    "--by",
    "groupings",
    type=_split_groupings,
    multiple=True,
    metavar="NAME[,NAME]",
    help="A row for each project, model or instance. By default, project.",
)
@options.project("Only this project's.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "json", "csv"], case_sensitive=False),
    default="table",
    help="How to print the result.",
)
def usage(
    start: datetime | None,
    end: datetime | None,
    groupings: tuple[list[str], ...],
    project: str | None,
    form: str,
) -> None:
    """Report the card-hours and unit-hours that projects held.

    WHEN is a month (2026-11), a day (2026-11-01), a time (2026-11-01T08:00), all in UTC, or how
    long ago (7d). So November is --from 2026-11 --to 2026-12. A slice counts as its share of a
    card. A member sees its own project.
    """
    if start and start == end:
        raise click.UsageError(
            "The period is empty, as --to is not included: November is --from 2026-11 --to 2026-12."
        )
    by = list(dict.fromkeys(name for each in groupings for name in each)) or ["project"]
    client = connect()
    if form == "csv":
        # The service has escaped the names. As bytes, they stay UTF-8 in any locale.
        click.echo(client.usage_csv(start, end, by=by, project_id=project).encode(), nl=False)
        return
    report = client.usage(start, end, by=by, project_id=project)
    fields = [COLUMNS[name] for name in by]
    if form == "json":
        fields += ["card_hours", "unit_hours"]
        shown = [{name: getattr(row, name) for name in fields} for row in report.usage]
        print_json({"from": report.start, "to": report.end, "usage": shown})
        return
    say(f"From {format_time(report.start)} to {format_time(report.end)} UTC:")
    rows = (
        [*(getattr(row, name) for name in fields), f"{row.card_hours:.2f}", f"{row.unit_hours:.2f}"]
        for row in report.usage
    )
    print_table([*map(str.title, by), "Card-hours", "Unit-hours"], rows)
