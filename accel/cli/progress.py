"""Tells someone at a terminal what a bind is waiting for."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING

from accel.errors import escape_unprintable
from accel.model.sharing.durations import format_duration

if TYPE_CHECKING:
    from accel.client import Client, Van

INTERVAL = 0.5
LONGEST_INTERVAL = 10


def show_bind_progress(
    client: "Client", vans: Callable[[], Sequence["Van"]]
) -> AbstractContextManager[None]:
    """While the block runs, show what the VANs that `vans` fetches are waiting for."""
    return _show_status(lambda: _status_line(client, vans()))


def show_binding_progress(client: "Client", uuid: str) -> AbstractContextManager[None]:
    """While the block runs, show a binding's place in the queue, or what its VANs wait for."""

    def describe() -> str:
        binding = client.binding(uuid)
        if binding.state == "Queued":
            return f"at position {binding.position} of the queue: {binding.reason}"
        return _status_line(client, binding.vans)

    return _show_status(describe)


@contextmanager
def _show_status(describe: Callable[[], str]) -> Iterator[None]:
    """While the block runs, keep a line up to date on a terminal's stderr, and then remove it."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.text import Text

    from accel.client import ClientError

    done, started = threading.Event(), time.monotonic()
    status = Console(stderr=True).status("")

    def watch() -> None:
        interval = INTERVAL
        while not done.wait(interval):
            # A wait in the queue can take hours.
            interval = min(interval * 1.02, LONGEST_INTERVAL)
            # The call that waits will report a service that has gone.
            with suppress(ClientError):
                waited = format_duration(time.monotonic() - started)
                status.update(Text(escape_unprintable(f"{waited}: {describe()}")))

    with status:
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()


def _status_line(client: "Client", vans: Sequence["Van"]) -> str:
    """Describe the first VAN that is not ready, and count those that are."""
    pending = [van for van in vans if van.state in ("Preparing", "Programming")]
    if not pending:
        return "the accelerators are ready" if vans else "waiting for the service"
    van, ready = pending[0], sum(each.state == "Ready" for each in vans)
    count = f" ({ready} of {len(vans)} ready)" if len(vans) > 1 else ""
    return f"waiting for {van.hostname}{_describe_work(client, van)}{count}"


def _describe_work(client: "Client", van: "Van") -> str:
    """Return what the VAN's host is doing, as the end of "waiting for HOST"."""
    from accel.client import ApiError

    with suppress(ApiError):  # Not every role may see hosts.
        if not client.host(van.hostname).alive:
            return ", whose agent is silent"
    beside = (each for each in client.vans(hostname=van.hostname) if each.state == "Releasing")
    if any(each.deployable_uuid == van.deployable_uuid for each in beside):
        return f" to clean {van.deployable_name} after its last owner"
    if van.bitstream:
        content = van.bitstream["function_name"] or van.bitstream["id"]
        return f" to load {content} into {van.deployable_name}"
    return f" to prepare {van.label} on {van.deployable_name}"
