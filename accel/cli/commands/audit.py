"""accel audit"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from accel.cli import completion
from accel.cli.exit_status import ExitStatus
from accel.cli.hypervisors import hypervisor_options, open_hypervisor
from accel.cli.output import connect, format_option, print_json, say

if TYPE_CHECKING:
    from accel.client import Audit

GAPS = ("failed", "timed_out", "silent")
"""The causes for which a source that should have been compared was not."""


@click.command(epilog=f"The exit status is {ExitStatus.DRIFT} if any drift is left.")
@click.option(
    "--host", "only", metavar="NAME", shell_complete=completion.hosts, help="Audit only this host."
)
@click.option(
    "--repair", is_flag=True, help="Repair what is safe. Nothing is released or unplugged."
)
@hypervisor_options
@format_option
def audit(only: str | None, repair: bool, hostname: str | None, form: str, **plugin: Any) -> None:
    """Look for drift between ledger, hardware, Placement and guests.

    It says what it compared, why anything was not compared, and what to do about each finding.
    """
    from accel import hypervisor

    report = hypervisor.audit(
        connect(), open_hypervisor(**plugin), hostname=hostname, only=only, repair=repair
    )
    left = [each for each in report.findings if not each.repaired]
    if form == "json":
        print_json(report)
    else:
        say(*_describe_coverage(report), *_describe_findings(report, repair))
        is_partial = any(each.cause in GAPS for each in report.unchecked)
        caveat = ", but not everything could be compared" if is_partial else ""
        say(f"Hosts audited: {len(report.hosts)}. Drift: {len(left) or 'none'}{caveat}.")
    if left:
        raise click.exceptions.Exit(ExitStatus.DRIFT)


def _describe_coverage(report: "Audit") -> Iterator[str]:
    for each in report.compared:
        what = each.what.removesuffix("s") if each.count == 1 else each.what
        hosts = f"{len(each.hosts)} of {len(report.hosts)} host{'s' * (len(report.hosts) != 1)}"
        yield f"compared: {each.source}: {each.count} {what} on {hosts}"
    for gap in report.unchecked:
        yield f"unchecked: {gap.source}: {gap.reason}"
        if gap.cause in GAPS and gap.remedy:
            yield f"    {gap.remedy}"


def _describe_findings(report: "Audit", repair: bool) -> Iterator[str]:
    unrepaired = "left" if repair else "drift"
    for each in report.findings:
        word = "repaired" if each.repaired else unrepaired
        yield f"{word}: {each.hostname}: {each.kind}: {each.detail}"
        if not each.repaired:
            yield f"    {each.remedy}"
            for command in each.commands:
                yield f"    {command.purpose}:"
                yield f"      {command.command}"
