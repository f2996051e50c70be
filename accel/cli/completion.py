"""Completers for `shell_complete=`, which fetch names from the service."""

import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from accel.client import Client

TIMEOUT = 2
"""Seconds for which the prompt may hang on a service that does not answer."""
# The shell puts a completion on the command line as it is, unquoted.
SHELL_SAFE = re.compile(r"\w[\w.:+-]*", re.ASCII)
MODEL_WORD = re.compile(r"[A-Za-z]*[0-9][A-Za-z0-9]*")

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def from_service(fetch: Callable[["Client"], Iterable[str | None]]) -> Completer:
    """Return a completer that offers the names which `fetch` gets from the service.

    If the service is down or refuses, it offers nothing and prints nothing.
    """

    def complete(_ctx: click.Context, _param: click.Parameter, typed: str) -> list[str]:
        from accel.client import Client, ClientError

        names: set[str | None] = set()

        def ask() -> None:
            with suppress(ClientError), Client.from_environment() as client:
                names.update(fetch(client))

        # A client's timeout covers neither the name lookup nor Keystone.
        asking = threading.Thread(target=ask, daemon=True)
        asking.start()
        asking.join(TIMEOUT)
        return sorted(
            n for n in names.copy() if n and n.startswith(typed) and SHELL_SAFE.fullmatch(n)
        )

    return complete


def affinities(_ctx: click.Context, _param: click.Parameter, typed: str) -> list[str]:
    from accel.model.profile_values import Affinity

    return [str(each) for each in Affinity if each.startswith(typed)]


def quota_keys(_ctx: click.Context, _param: click.Parameter, typed: str) -> list[str]:
    from accel.model.profiles import STANDARD_CLASSES

    keys = ("cards", "max_duration", "self_service", *STANDARD_CLASSES)
    return [each for each in keys if each.startswith(typed)]


profiles = from_service(lambda client: (each.name for each in client.profiles()))
hosts = from_service(lambda client: (each.name for each in client.hosts()))
bindings = from_service(lambda client: (each.uuid for each in client.bindings()))
vans = from_service(lambda client: (each.uuid for each in client.vans()))
instances = from_service(lambda client: (each.instance_uuid for each in client.arqs()))
deployables = from_service(lambda client: (each.name for each in client.deployables()))
tokens = from_service(lambda client: (each.uuid for each in client.tokens()))
projects = from_service(lambda client: (each.project_id for each in client.quotas()))
bitstreams = from_service(lambda client: (each.id for each in client.bitstreams()))
functions = from_service(lambda client: (each.function_name for each in client.bitstreams()))
resource_classes = from_service(lambda client: [*client.traits(), "GPU"])
# The first word with a digit names the model: "A100" of "NVIDIA A100-SXM4-80GB".
models = from_service(
    lambda client: (word for name in client.products() for word in MODEL_WORD.findall(name)[:1])
)
traits = from_service(
    lambda client: (t for each in client.traits().values() for t in each if t.startswith("CUSTOM_"))
)
