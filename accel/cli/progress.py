"""Tells someone at a terminal what a bind is waiting for."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from accel.cli.output import printable

if TYPE_CHECKING:
    from accel.client import Client, Van

INTERVAL = 0.5


@contextmanager
def show_bind_progress(client: "Client", vans: Callable[[], Sequence["Van"]]) -> Iterator[None]:
    """One line on stderr, which is gone afterwards. `vans` reads those that are awaited."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.text import Text

    from accel.client import ClientError

    done, started = threading.Event(), time.monotonic()
    status = Console(stderr=True).status("")

    def watch() -> None:
        while not done.wait(INTERVAL):
            # The call that waits will report a service that has gone.
            with suppress(ClientError):
                waited = f"{time.monotonic() - started:.0f} s"
                status.update(Text(printable(f"{waited}: {_awaited(client, vans())}")))

    with status:
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()


def _awaited(client: "Client", vans: Sequence["Van"]) -> str:
    pending = [van for van in vans if van.state in ("Preparing", "Programming")]
    if not pending:
        return "the accelerators are ready" if vans else "waiting for the service"
    van, ready = pending[0], sum(each.state == "Ready" for each in vans)
    count = f" ({ready} of {len(vans)} ready)" if len(vans) > 1 else ""
    return f"waiting for {van.hostname}{_task(client, van)}{count}"


def _task(client: "Client", van: "Van") -> str:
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
