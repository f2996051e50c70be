"""accel van adopt"""

import click

from accel.cli import completion, options
from accel.cli.output import connect, format_option, format_units, print_json, print_vans, say


@click.command()
@click.argument("uuids", metavar="VAN...", nargs=-1, required=True, shell_complete=completion.vans)
@options.instance("The instance that has the units.", required=True)
@click.option("--project", metavar="ID", help="The instance's project. Nova knows a server's.")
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
