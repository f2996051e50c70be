"""accel attach, detach and render"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from accel.cli import completion, options, progress
from accel.cli.hypervisors import hypervisor_options, open_hypervisor
from accel.cli.output import connect, format_option, print_json, print_table, say
from accel.cli.suggestions import suggest_profile
from accel.model.handles import PCI

if TYPE_CHECKING:
    from accel.hypervisor import Hypervisor

GPU_AS_VFIO = (
    "Note: the container gets the GPU as VFIO nodes, for a VM inside it; "
    "CUDA needs a profile made with --for-container."
)


instance_option = options.instance("The instance, if it is not the guest's own UUID.")
readdress_option = click.option(
    "--readdress", is_flag=True, help="Use any free addresses, not those it had before."
)


@click.command()
@click.argument("guest")
@click.option(
    "--profile",
    metavar="NAME",
    shell_complete=completion.profiles,
    help="Bind this profile first, unless the instance has it.",
)
@instance_option
@readdress_option
@hypervisor_options
@format_option
def attach(
    guest: str,
    profile: str | None,
    instance: str | None,
    readdress: bool,
    hostname: str | None,
    form: str,
    **plugin: Any,
) -> None:
    """Give a guest, running or not, its instance's accelerators."""
    from accel.hypervisor import Instance

    hypervisor = open_hypervisor(**plugin)
    client, uuid = connect(), instance or _instance_uuid_of(hypervisor, guest)
    owner = Instance(client, uuid, hypervisor, hostname=hostname)
    try:
        with (
            suggest_profile(client, profile),
            progress.show_bind_progress(client, lambda: client.vans(uuid)),
        ):
            owner.attach(guest, profile=profile, readdress=readdress)
    except KeyboardInterrupt as error:
        error.add_note(
            "Unlike `bind`, `attach` takes back what it began. "
            f"See what is left with `accel van list --instance {uuid}`."
        )
        raise
    vans = owner.vans()
    if form == "json":
        print_json(vans)
    else:
        rows = [(v.slot, v.uuid, v.label, v.attachment and v.attachment.address) for v in vans]
        print_table(["Slot", "VAN", "Offer", "Address"], rows)
    if hypervisor.name == "cdi" and any((v.resource_class, v.type) == ("PGPU", PCI) for v in vans):
        say(GPU_AS_VFIO, err=True)


@click.command()
@click.argument("guest", required=False)
@instance_option
@click.option(
    "--van",
    "vans",
    multiple=True,
    metavar="UUID",
    shell_complete=completion.vans,
    help="Detach only this VAN.",
)
@click.option("--release", is_flag=True, help="Then release the instance's bindings.")
@hypervisor_options
def detach(
    guest: str | None,
    instance: str | None,
    vans: Sequence[str],
    release: bool,
    hostname: str | None,
    **plugin: Any,
) -> None:
    """Take an instance's accelerators from its guest. They stay bound.

    For a guest that no longer exists, give --instance alone.
    """
    from accel.hypervisor import Instance

    if vans and release:
        raise click.UsageError("--release is for all of an instance's VANs, so it takes no --van.")
    hypervisor = open_hypervisor(**plugin)
    if not (uuid := instance or (guest and _instance_uuid_of(hypervisor, guest))):
        raise click.UsageError("Give GUEST or --instance.")
    owner = Instance(connect(), uuid, hypervisor, hostname=hostname)
    owner.detach(guest, vans=[each.lower() for each in vans] or None)
    if release:
        owner.release()


@click.command()
@options.instance("The instance whose VANs to print.", required=True)
@readdress_option
@hypervisor_options
def render(instance: str, readdress: bool, hostname: str | None, **plugin: Any) -> None:
    """Print an instance's VANs as a hypervisor's configuration."""
    from accel.hypervisor import Instance

    hypervisor = open_hypervisor(**plugin)
    click.echo(
        Instance(connect(), instance, hypervisor, hostname=hostname).render(readdress=readdress)
    )


def _instance_uuid_of(hypervisor: "Hypervisor", guest: str) -> str:
    """Return the guest's own UUID, or fail with a hint to give --instance."""
    if uuid := hypervisor.guest(guest).instance_uuid:
        return uuid
    raise click.UsageError(f"Guest {guest!r} has no UUID of its own; give --instance.")
