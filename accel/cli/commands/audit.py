"""accel audit"""

from typing import Any

import click

from accel.cli import completion
from accel.cli.exit_status import ExitStatus
from accel.cli.hypervisors import hypervisor_options, open_hypervisor
from accel.cli.output import connect, format_option, print_json, say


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
    """Look for drift between ledger, hardware, Placement and guests."""
    from accel import hypervisor

    report = hypervisor.audit(
        connect(), open_hypervisor(**plugin), hostname=hostname, only=only, repair=repair
    )
    left = [each for each in report.findings if not each.repaired]
    if form == "json":
        print_json(report)
    else:
        lines = [f"unchecked: {each.source}: {each.reason}" for each in report.unchecked]
        unrepaired = "left" if repair else "drift"
        for each in report.findings:
            word = "repaired" if each.repaired else unrepaired
            lines.append(f"{word}: {each.hostname}: {each.kind}: {each.detail}")
            if not each.repaired:
                hint = " (--repair does that)" if each.repairable and not repair else ""
                lines.append(f"    {each.remedy}{hint}")
        lines.append(f"Hosts audited: {len(report.hosts)}. Drift: {len(left) or 'none'}.")
        say(*lines)
    if left:
        raise click.exceptions.Exit(ExitStatus.DRIFT)
