"""accel bind"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING
from uuid import uuid4

import click
from click.core import ParameterSource

from accel.cli import completion, names, options, progress, values
from accel.cli.binding_output import (
    describe,
    failure_hint,
    follow_up_hint,
    print_binding,
    refusal_with_reasons,
)
from accel.cli.exit_status import ExitStatus, note_if_outcome_unknown
from accel.cli.output import connect, format_option, say
from accel.cli.suggestions import suggest_host, suggest_profile

if TYPE_CHECKING:
    from accel.client import Binding, Client


@click.command()
@click.argument("profile", shell_complete=completion.profiles)
@options.instance(
    "The VM's or container's UUID. To try accel, make one with `uuidgen`.", required=True
)
@options.host("Use this host's devices.")
@click.option("--numa-node", type=int, help="Use devices on this NUMA node.")
@click.option(
    "--numa-policy",
    type=click.Choice(["required", "preferred"], case_sensitive=False),
    help="Keep all the units on one NUMA node: that of --numa-node, or else any.",
)
@options.handle_types("Use only units with this type of handle, such as PCI.")
@click.option(
    "--deployable",
    metavar="NAME",
    shell_complete=completion.deployables,
    help="Use this deployable: its name, its UUID or, with --host, its PCI address.",
)
@click.option(
    "--allow-drained",
    is_flag=True,
    help="Test a drained host, which --host or --deployable names. For admins.",
)
@click.option("--uuid", metavar="UUID", help="The binding's UUID; it makes the call repeatable.")
@options.project("Bind for this project. For admins and services.")
@click.option(
    "--for",
    "duration",
    type=values.seconds,
    metavar="DURATION",
    help="A lease, such as 90m or 8h. Then it is released, once no guest has it.",
)
@click.option("--queue", is_flag=True, help="Wait for room. Ctrl-C leaves the queue.")
@click.option(
    "--queue-timeout",
    type=values.seconds,
    metavar="DURATION",
    help="Wait for room as --queue does, but fail after this long.",
)
@options.wait(
    300,
    f"0 leaves the bind to run. If it runs out, the status is {ExitStatus.IN_PROGRESS}. "
    "With --queue, there is no limit by default.",
)
@format_option
def bind(
    profile: str,
    instance: str,
    hostname: str | None,
    numa_node: int | None,
    numa_policy: str | None,
    handle_types: Sequence[str],
    deployable: str | None,
    allow_drained: bool,
    uuid: str | None,
    project: str | None,
    duration: int | None,
    queue: bool,
    queue_timeout: int | None,
    wait: float,
    form: str,
) -> None:
    """Bind a profile's accelerators to an instance."""
    from accel.client import BindError

    client, chosen = connect(), uuid or str(uuid4())
    queue = queue or bool(queue_timeout)
    if deployable:
        deployable = names.deployable(client, deployable, hostname)
    try:
        with (
            _cancel_if_interrupted(client, chosen) if queue else nullcontext(),
            note_if_outcome_unknown(
                f"If the service took the bind, it goes on. {follow_up_hint(chosen)}"
            ),
            suggest_profile(client, profile),
            suggest_host(client, hostname),
        ):
            with nullcontext() if queue else progress.show_binding_progress(client, chosen):
                made = client.bind(
                    instance,
                    profile,
                    wait=0 if queue else wait,
                    uuid=chosen,
                    hostname=hostname,
                    numa_node=numa_node,
                    numa_policy=numa_policy,
                    deployable_uuid=deployable,
                    handle_types=handle_types,
                    project_id=project,
                    duration=duration,
                    queue=queue,
                    queue_timeout=queue_timeout,
                    allow_drained=allow_drained,
                )
            if queue and wait:
                made = _wait_in_queue(client, made, wait)
    except BindError as error:
        if error.code == "bind_failed":
            error.add_note(failure_hint(chosen))
        elif error.code == "over_quota" and not queue:
            error.add_note(
                "An admin changes the limits with `accel quota set`. "
                "If a release would make room, --queue waits for one."
            )
        elif refusal := refusal_with_reasons(error):
            explain = f"`accel explain {profile}` shows an operator more."
            refusal.add_note(f"If the cards are only busy, --queue waits for them. {explain}")
            if (hostname or deployable) and any(" is drained" in each for each in error.reasons):
                refusal.add_note("With --allow-drained, an admin can test the drained host.")
            raise refusal from error
        raise
    print_binding(made, form, awaited=bool(wait))


def _wait_in_queue(client: "Client", made: "Binding", wait: float) -> "Binding":
    """Wait until a binding has been served and has ended, or for as long as `--wait` was given."""
    from accel.client import ApiError

    if click.get_current_context().get_parameter_source("wait") is ParameterSource.DEFAULT:
        wait = math.inf
    if made.state == "Queued":
        say(*describe(made), "Waiting for room; Ctrl-C cancels the request.", err=True)
    try:
        with progress.show_binding_progress(client, made.uuid):
            return client.binding(made.uuid, wait=wait)
    except ApiError as error:
        if error.code == "not_found":
            error.add_note("It was cancelled or released during the wait.")
        elif error.code:
            error.add_note(f"The request stays. {follow_up_hint(made.uuid)}")
        raise


@contextmanager
def _cancel_if_interrupted(client: "Client", uuid: str) -> Iterator[None]:
    """On Ctrl-C, cancel the binding if it is still queued, lest it take cards that nobody awaits.

    If it has been served, or cannot be cancelled, the interrupt keeps its notes.
    """
    from accel.client import ClientError

    try:
        yield
    except KeyboardInterrupt as interrupt:
        with suppress(ClientError):
            if client.binding(uuid).state == "Queued":
                client.release(uuid)
                interrupt.__notes__ = [f"Binding {uuid} is cancelled, and holds nothing."]
        raise
