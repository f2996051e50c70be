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

SETTINGS = """\b
Settings of libvirt and qemu, for --set:
  timeout=SECONDS   How long a guest has to close each device (60).
  display=on        Make an mdev a display; libvirt then needs <graphics>.
  switches=off      Give each device a root port, and no virtual switch.
  reserve_gb=N      Have free root ports reserve room for a BAR of N GiB;
                    0 reserves nothing (the guest's largest device).
  irqs=node|cpuset  Steer interrupts to the device's NUMA node, or to the
                    guest's pinned CPUs (off).

\b
Settings of libvirt:
  managed=yes       Have libvirt rebind a PCI function at each start and stop,
                    unless it is a vGPU on NVIDIA's own VFIO driver.
  numa=off          Ignore the device's NUMA node.
  spare_ports=N     Free ports to leave for later hot-plugs (4).
  vcpus=N           How many vCPUs `render` pins (one for each exclusive CPU).

\b
Settings of qemu:
  machine=pc        The machine to render for (q35). A running guest is asked.
  qmp_timeout=SECONDS
                    How long QEMU has to answer a command (30).

\b
Settings of cdi, which writes to the --connect directory (/var/run/cdi):
  nvidia_spec=PATH  NVIDIA's CDI file, or a directory that has it (the
                    --connect directory, then /var/run/cdi, then /etc/cdi).
  host_root=DIR     Where the host's files are, if accel is in a container (/).
  sysfs=DIR         Where to read IOMMU groups and NVIDIA's version (/sys).
"""

instance_option = options.instance("The instance, if it is not the guest's own UUID.")
readdress_option = click.option(
    "--readdress", is_flag=True, help="Use any free addresses, not those it had before."
)


@click.command(epilog=SETTINGS)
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
    """Give a guest, running or not, its instance's accelerators.

    GUEST is a libvirt domain's name or UUID; a QMP socket's path, or its name in the --connect
    directory; or a name for a container's CDI file.
    """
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
    """Print an instance's VANs as a hypervisor's configuration.

    It fails unless all of them are Ready, and none of the instance's requests has failed.
    """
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
