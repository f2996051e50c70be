"""The accel-kube command. It is a client of the API, and reads no service's configuration."""

import logging
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

import click

T = TypeVar("T")
PATH = click.Path(path_type=Path)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="accel")
@click.option(
    "--node", envvar="NODE_NAME", help="The node's name. [default: NODE_NAME, or the host's]"
)
@click.option("--host", help="Its name in accel. [default: the node's]")
@click.option(
    "--resource",
    "resources",
    multiple=True,
    metavar="NAME=OFFER[@PROFILE]",
    help="Serve an offer through the device plugin, and not through DRA. OFFER is an offer's "
    "name, a resource class or a trait, or several, with commas, that must all match. "
    "A whole GPU for CUDA matches only if one of them is `container`. PROFILE loads a bitstream. "
    "Repeatable; the first match takes the offer.",
)
@click.option(
    "--project",
    "projects",
    multiple=True,
    metavar="NAMESPACE=PROJECT",
    help="Count a namespace's pods against this project. NAMESPACE may have * and ?, and PROJECT "
    "may have {namespace}. Repeatable; the first match wins. [default: the namespace's name, "
    "or namespace:NAME if that looks like a Keystone project's id]",
)
@click.option("--dra/--no-dra", default=True, help="Serve all other offers through DRA.")
@click.option(
    "--retire",
    is_flag=True,
    help="Take the host's idle devices from Kubernetes, and end. For a node that no longer runs "
    "accel-kube; it needs only accel.",
)
@click.option("--kubeconfig", type=PATH, help="[default: the pod's account, or KUBECONFIG]")
@click.option(
    "--kubelet-dir",
    type=PATH,
    default="/var/lib/kubelet",
    help="The kubelet's directory. accel-kube keeps its records there, in plugins/accel.local. "
    "In a pod, mount this and --cdi-dir at their paths on the host.",
)
@click.option("--cdi-dir", type=PATH, default="/var/run/cdi", help="Where to write CDI files.")
@click.option("--sysfs-root", "sysfs", type=PATH, default="/sys", help="Where sysfs is mounted.")
@click.option(
    "--host-root",
    envvar="ACCEL_HOST_ROOT",
    show_envvar=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default="/",
    help="Where the host's files are mounted. NVIDIA's CDI specification is checked against them.",
)
@click.option(
    "--nvidia-spec",
    type=PATH,
    help="NVIDIA's CDI specification, or its directory. "
    "[default: in --cdi-dir, or the host's /var/run/cdi or /etc/cdi]",
)
@click.option(
    "--interval",
    type=click.FloatRange(0.1, 30),
    default=5,
    help="Seconds between polls of accel and Kubernetes.",
)
@click.option(
    "--grace",
    type=click.FloatRange(1, 3600),
    default=30,
    help="Seconds for which a unit must have had no pod before it is released. "
    "A retype waits a third of this for the scheduler.",
)
def main(**options: Any) -> None:
    """Serve this host's accelerators to its kubelet.

    accel is found through ACCEL_URL and ACCEL_TOKEN, the OS_* variables, or a local `accel serve`.
    """
    try:
        import accel.kube.node
        from accel.kube.errors import EXPECTED_ERRORS
    except ImportError as error:
        raise click.ClickException(f"{error}; install accel with its `kube` extra.") from error
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger(accel.kube.__name__).setLevel(logging.INFO)
    try:
        _run(**options)
    except EXPECTED_ERRORS as error:
        raise click.ClickException(str(error)) from error


def _parse_each(option: str, parse: Callable[[str], T], values: Sequence[str]) -> tuple[T, ...]:
    try:
        return tuple(map(parse, values))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=option) from None


def _run(
    node: str | None,
    host: str | None,
    resources: tuple[str, ...],
    projects: tuple[str, ...],
    kubeconfig: Path | None,
    kubelet_dir: Path,
    interval: float,
    retire: bool,
    **others: Any,
) -> None:
    """Serve the node until a signal comes, or with `retire` take its idle devices back."""
    from accel.client.kube_supply import SupplyClient
    from accel.kube.errors import LOG
    from accel.kube.k8s_client import K8sClient
    from accel.kube.node import Node
    from accel.kube.projects import ProjectRule
    from accel.kube.settings import KUBERNETES, PluginResource, Settings

    plugin_resources = _parse_each("--resource", PluginResource.parse, resources)
    if not (plugin_resources or others["dra"]):
        raise click.UsageError("With --no-dra, name at least one --resource.")
    node = (node or socket.gethostname()).strip().lower()
    settings = Settings(
        node=node,
        host=(host or node).strip(),
        resources=plugin_resources,
        project_rules=_parse_each("--project", ProjectRule.parse, projects),
        kubelet_dir=kubelet_dir.absolute(),
        **others,
    )
    stop = threading.Event()
    with ExitStack() as stack:
        client = stack.enter_context(SupplyClient.from_environment())
        if retire:
            supply = client.supply(settings.host, retire=True)
            left = [each.name for each in supply.deployables if each.scheduler == KUBERNETES]
            if left:
                raise click.ClickException(
                    f"Still in use: {', '.join(left)}. Release their VANs, and repeat this."
                )
            click.echo(f"Kubernetes has nothing of {supply.hostname}.")
            return
        k8s = stack.enter_context(closing(K8sClient(node, kubeconfig)))
        server = Node(settings, client, k8s, stack)

        def step_until_stopped() -> None:
            while not stop.is_set():
                server.step()
                stop.wait(interval)

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.default_int_handler)
        loop = threading.Thread(target=step_until_stopped, name="step", daemon=True)
        loop.start()
        LOG.info("accel-kube is serving node %s", node)
        try:
            while loop.is_alive():
                server.register()
                loop.join(0.2)
        except KeyboardInterrupt:
            stop.set()
        else:
            raise click.ClickException("It has stopped following accel and Kubernetes; see above.")
