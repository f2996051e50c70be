"""accel move"""

import shlex
from typing import TYPE_CHECKING

import click

from accel.cli import completion, names, options, progress
from accel.cli.binding_output import print_bindings, refusal_with_reasons
from accel.cli.exit_status import ExitStatus, note_if_outcome_unknown
from accel.cli.output import connect, format_option, print_json, print_vans, say
from accel.cli.suggestions import suggest_host

if TYPE_CHECKING:
    from accel.client import Binding, Client


@click.command()
@click.argument("instance", callback=names.instance, shell_complete=completion.instances)
@click.option(
    "--to",
    "hostname",
    metavar="HOST",
    shell_complete=completion.hosts,
    help="The destination. By default, the best other host with room for all its units.",
)
@click.option("--confirm", is_flag=True, help="End the move: release the old host's units.")
@click.option("--revert", is_flag=True, help="Undo the move: release the new host's units.")
@options.wait(300, f"0 leaves it to run. If it runs out, the status is {ExitStatus.IN_PROGRESS}.")
@format_option
def move(
    instance: str, hostname: str | None, confirm: bool, revert: bool, wait: int, form: str
) -> None:
    """Move an instance's accelerators to another host.

    It binds a replacement for each of the instance's bindings, or for none if they do not all fit.
    The instance holds both until you confirm or revert. Each step is safe to repeat.

    accel moves neither the guest nor the data in a card's memory or on a drive. Use Nova to move
    its servers, and Kubernetes for its pods. INSTANCE is a UUID, or the name of an attached guest.

    \b
    accel move INSTANCE --to node2
    accel detach GUEST       # on the old host; then move the guest
    accel attach GUEST       # on node2
    accel move INSTANCE --confirm
    """
    if sum((hostname is not None, confirm, revert)) > 1:
        raise click.UsageError("Give only one of --to, --confirm and --revert.")
    if confirm or revert:
        _end(connect(), instance, confirm, form)
    else:
        _start(connect(), instance, hostname, wait, form)


def _start(client: "Client", instance: str, hostname: str | None, wait: int, form: str) -> None:
    from accel.client import BindError

    command = f"accel move {instance}"
    try:
        with (
            note_if_outcome_unknown(f"If the move began, it goes on. Repeat `{command}` to see."),
            suggest_host(client, hostname),
            progress.show_bind_progress(
                client, lambda: [van for van in client.vans(instance) if van.incoming]
            ),
        ):
            new = client.move(instance, hostname, wait=wait)
    except BindError as error:
        if error.code == "bind_failed":
            error.add_note(f"The instance keeps its old units. Run: {command} --revert")
        elif refusal := refusal_with_reasons(error):
            raise refusal from error
        raise
    is_ready = all(each.state == "Bound" for each in new)
    if form == "json":
        print_json(new)
    elif not new:
        say(f"Instance {instance} is on {hostname} already.")
    else:
        say(f"Instance {instance} is moving from {new[0].moving_from} to {new[0].hostname}:")
        print_vans([van for each in new for van in each.vans])
        if is_ready:
            say("", *_next_steps(client, instance, new[0]))
        else:
            say("", f"Its new units are not ready yet. To wait for them, run: {command}")
    if wait and not is_ready:
        raise click.exceptions.Exit(ExitStatus.IN_PROGRESS)


def _next_steps(client: "Client", instance: str, new: "Binding") -> list[str]:
    """Return the commands that are left, with the guest's own name if it is still attached."""
    from accel.model.reporting.remedies import plugin_options

    source, destination = new.moving_from, new.hostname
    old = (van.attachment for van in client.vans(instance) if not van.incoming)
    if attachment := next(filter(None, old), None):
        # The old host's connection may not be the new one's.
        plugin = plugin_options(attachment.hypervisor, location="")
        words = shlex.join([attachment.guest, "--instance", instance, *plugin])
        steps = [
            f"On {source}, stop the guest and run: accel detach {words}",
            f"On {destination}, define the guest and run: accel attach {words}",
        ]
    else:
        steps = [f"If it has a guest, define it on {destination} and run `accel attach` there."]
    return [
        "It holds units on both hosts until the move ends. Next:",
        *(f"  {step}" for step in steps),
        f"  Then release the units on {source}: accel move {instance} --confirm",
        f"Or release those on {destination}: accel move {instance} --revert",
    ]


def _end(client: "Client", instance: str, confirm: bool, form: str) -> None:
    """Confirm or revert the move, and show the bindings that are left."""
    from accel.client import ApiError

    before = client.bindings(instance)
    if not (before or client.vans(instance)):
        message = f"Instance {instance} holds no units."
        raise ApiError(message, 404, "not_found")
    try:
        (client.confirm_move if confirm else client.revert_move)(instance)
    except ApiError as error:
        if error.code == "attached":
            error.add_note(f"On that host, run: accel detach --instance {instance}")
        raise
    left = client.bindings(instance)
    new = next((each for each in before if each.replaces), None)
    if form == "json":
        print_json(left)
        return
    if new is None:
        say(f"Instance {instance} has no move under way.")
    elif confirm:
        say(f"Instance {instance} has moved to {new.hostname}, and its old units are released.")
    else:
        say(f"The move of instance {instance} to {new.hostname} is reverted.")
    if left:
        print_bindings(left)
