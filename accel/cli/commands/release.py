"""accel release"""

from contextlib import suppress
from typing import TYPE_CHECKING

import click

from accel.cli import completion, options
from accel.cli.exit_status import CommandError
from accel.cli.output import connect, format_units, say

if TYPE_CHECKING:
    from accel.client import Client


@click.command()
@click.argument("binding", required=False, shell_complete=completion.bindings)
@options.instance("Release all of this instance's bindings.")
@click.option(
    "--force", is_flag=True, help="With --instance: also if attached, or Nova's. For admins."
)
@click.option("--arq", metavar="UUID", help="Release one accelerator request. For admins.")
@click.option(
    "--van",
    metavar="UUID",
    shell_complete=completion.vans,
    help="Release one VAN, with its request. For admins.",
)
def release(
    binding: str | None, instance: str | None, force: bool, arq: str | None, van: str | None
) -> None:
    """Release a binding, an instance's units, or a stuck request.

    A queued binding is cancelled. Hardware that a guest still has open is withheld until the
    guest closes it. An instance that holds nothing is no error. Without --force, it fails if a
    binding is attached, or if units that Nova bound remain.
    """
    if sum(map(bool, (binding, instance, arq, van))) != 1:
        raise click.UsageError("Give one of BINDING, --instance, --arq and --van.")
    client = connect()
    if binding:
        _release_binding(client, binding)
        say(f"Binding {binding} is released.")
    elif instance:
        held = _count_held_units(client, instance)
        queued = [each.uuid for each in client.bindings(instance) if each.state == "Queued"]
        if force:
            client.force_release(instance_uuid=instance)
        else:
            client.release_instance(instance)
            if _count_held_units(client, instance):
                raise CommandError("What Nova bound to it stays; --force releases that too.")
        say(*(f"Binding {uuid} is cancelled." for uuid in queued))
        if held:
            say(f"Released {format_units(held)} of instance {instance}.")
        else:
            say(f"Instance {instance} held no units.")
    else:
        client.force_release(arq=arq, van=van)
        say(f"{'VAN' if van else 'Request'} {van or arq} is released.")


def _release_binding(client: "Client", uuid: str) -> None:
    """Release a binding. If the UUID is an instance's instead, the error says what to run."""
    from accel.client import ApiError, ClientError

    try:
        client.release(uuid)
    except ApiError as error:
        with suppress(ClientError):
            if error.code == "not_found" and client.bindings(uuid):
                error.add_note(f"That is an instance. Run: accel release --instance {uuid}")
        raise


def _count_held_units(client: "Client", instance: str) -> int:
    """Count the instance's VANs that are still bound to it; released ones have no slot."""
    return sum(each.slot is not None for each in client.vans(instance))
