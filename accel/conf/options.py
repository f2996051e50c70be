"""accel's own options. Those that Cyborg has keep its names."""

import socket
from typing import Any

from oslo_config import cfg, types

HOST_NAME = types.String(regex=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$", max_length=255)


class Choice(types.String):
    """A choice that is converted to lower case. `ignore_case` would pass `NoAuth` on as it is."""

    def __call__(self, value: object) -> str:
        return super().__call__(str(value).lower())


GENERAL = [
    cfg.Opt(
        "host",
        type=HOST_NAME,
        default=socket.gethostname(),
        sample_default="<this machine's name>",
        help="The name of this host. It names an agent's devices, so it must not change. "
        "accel-agent takes at most 243 characters.",
    ),
    cfg.StrOpt(
        "state_path",
        default="/var/lib/accel",
        help="Where an agent keeps its journal and its copies of bitstreams.",
    ),
    cfg.IntOpt(
        "periodic_interval",
        default=60,
        min=1,
        help="Seconds between an agent's inspections of its devices, and between a conductor's "
        "sweeps of Placement and of abandoned requests.",
    ),
    cfg.IntOpt(
        "heartbeat_interval",
        default=10,
        min=1,
        help="Seconds between an agent's heartbeats.",
    ),
    cfg.IntOpt(
        "host_timeout",
        default=60,
        min=2,
        help="Seconds without a heartbeat after which a host is silent and takes no new binds. "
        "It must be at least twice heartbeat_interval.",
    ),
    cfg.IntOpt(
        "bind_timeout",
        default=240,
        min=1,
        help="Seconds after which an unfinished bind fails and its units are released. "
        "Keep it below Nova's arq_binding_timeout.",
    ),
    cfg.IntOpt(
        "database_timeout",
        default=20,
        min=2,
        help="Seconds for which the API and the conductor wait for the database to answer. After "
        "half as long, the database ends a transaction whose service has gone quiet.",
    ),
    cfg.IntOpt(
        "unbound_expiry",
        default=3600,
        min=0,
        help="Seconds after which a request that is not bound, or a binding that has failed, "
        "is deleted. 0 keeps them.",
    ),
    cfg.IntOpt(
        "retention_days",
        default=90,
        min=0,
        max=36500,
        help="Days for which the history, released VANs and the guest addresses of instances "
        "without requests are kept. 0 keeps them for ever.",
    ),
]

API = [
    cfg.HostAddressOpt("host_ip", default="127.0.0.1", help="The address to listen on."),
    cfg.PortOpt("port", default=6666, help="The port to listen on."),
    cfg.IntOpt("api_workers", default=1, min=1, help="The number of API processes."),
    cfg.IntOpt(
        "threads",
        default=64,
        min=2,
        help="Requests that one process serves at once. Three quarters of them may wait "
        "for a bind; further ones are answered at once.",
    ),
    cfg.IntOpt(
        "max_queued",
        default=256,
        min=0,
        help="Requests that may queue for a thread in one process. Further ones get 503.",
    ),
    cfg.IntOpt(
        "queue_timeout",
        default=10,
        min=1,
        help="Seconds after which a request that is still queued gets 503.",
    ),
    cfg.IntOpt(
        "max_idle_connections",
        default=512,
        min=2,
        help="Connections on which one process waits for the client: idle, or slow to send "
        "or to read. A further one closes the one that has been waited for longest.",
    ),
    cfg.IntOpt(
        "client_timeout",
        default=30,
        min=1,
        help="Seconds that a client has for each of sending its headers, sending its body and "
        "reading the reply. An idle connection is closed after as long.",
    ),
    cfg.URIOpt(
        "public_endpoint",
        schemes=["http", "https"],
        help="The URL, without /v2, that links in replies start with. "
        "The default is the URL of the request.",
    ),
    cfg.BoolOpt(
        "enable_ssl_api",
        default=False,
        help="Serve HTTPS, with [ssl] cert_file and key_file.",
    ),
    cfg.Opt(
        "auth_strategy",
        default="keystone",
        type=Choice(
            choices=[
                ("keystone", "Validate tokens as [keystone_authtoken] says."),
                (
                    "token",
                    "Accept the secret in token_file, with every role, and projects' tokens.",
                ),
                ("noauth", "Believe the identity headers. For loopback only."),
            ]
        ),
        help="How callers are identified.",
    ),
    cfg.Opt(
        "fill",
        default="pack",
        type=Choice(
            choices=[
                ("pack", "Fill the cards in use, and keep idle ones free to become anything."),
                ("spread", "Use idle cards first, and then the emptiest."),
            ]
        ),
        help="Which card a binding gets, and Nova's weigher prefers, when several are as ready.",
    ),
    cfg.StrOpt("token_file", help="The file that holds the secret of the token strategy."),
]

SSL = [
    cfg.StrOpt("cert_file", help="The API's certificate chain, in PEM."),
    cfg.StrOpt("key_file", help="The API's private key, in PEM."),
]

AGENT = [
    cfg.ListOpt(
        "enabled_drivers",
        help="The drivers to load. If two find the same device, the earlier one has it. "
        "Without it, accel-agent stops and names the drivers that see cards.",
    ),
    cfg.Opt(
        "resource_provider_name",
        type=HOST_NAME,
        help="The hypervisor's name for this host, if it is neither the host option "
        "nor that name with or without a domain.",
    ),
    cfg.IntOpt(
        "operation_timeout",
        default=120,
        min=1,
        help="Seconds after which a driver call is reported as hung. "
        "Its device takes no binds until the call returns.",
    ),
    cfg.ListOpt(
        "blank_bitstreams",
        default=[],
        help="Bitstream files on this host, at most one for each interface. A region with "
        "such an interface is programmed with its file when its last unit is released.",
    ),
    cfg.ListOpt(
        "wiping_bitstreams",
        default=[],
        help="Like blank_bitstreams, for designs that overwrite all of the card's memory once "
        "they are loaded. Without one, an FPGA region goes only to the project that last used "
        "it, and is not offered to Nova or Kubernetes.",
    ),
    cfg.FloatOpt(
        "wiping_time",
        default=10,
        min=0,
        max=3600,
        help="Seconds for which a wiping bitstream runs before its region counts as wiped.",
    ),
    cfg.BoolOpt(
        "allow_unwiped_fpgas",
        default=False,
        help="Give FPGA regions, and their single functions, to any project, although it can "
        "then read what another left in the card's memory. Simulated machines default to true.",
    ),
    cfg.BoolOpt(
        "simulate",
        default=False,
        help="Run the drivers on simulated cards, kept in state_path, instead of this machine.",
    ),
    cfg.StrOpt(
        "simulated_machine",
        help="The simulated machine: default, hgx-h100, hgx-h100-shared, l40s, alveo, or the "
        "path of a machine file. It implies simulate, and sets the defaults of enabled_drivers "
        "and of the drivers' options. If unset, it is the machine that state_path holds, or else "
        "default.",
    ),
]

BITSTREAMS = [
    cfg.StrOpt(
        "directory",
        default="$state_path/bitstreams",
        help="The directory of bitstreams, which the API and the agents all read. "
        "It is not used if [glance] is filled in.",
    ),
    cfg.IntOpt(
        "cache_size_mb",
        default=4096,
        min=0,
        help="MiB of bitstreams that an agent keeps. Those in use are kept regardless.",
    ),
    cfg.IntOpt(
        "max_size_mb",
        default=2048,
        min=1,
        help="MiB above which a bitstream is refused without being read.",
    ),
    cfg.StrOpt(
        "trust_store",
        help="A directory of public keys in PEM, named *.pem or *.pub. A signed bitstream is "
        "refused unless one of them made the signature. The API and each agent read their own.",
    ),
    cfg.BoolOpt(
        "require_signature",
        default=False,
        help="Refuse unsigned bitstreams too.",
    ),
]


PLACEMENT = [
    cfg.BoolOpt(
        "publish_unmanaged",
        default=False,
        help="Also offer PCI functions that must stay on their vendor's VFIO driver. Nova has "
        "libvirt manage them, which works only where libvirt picks that driver itself.",
    ),
    cfg.IntOpt(
        "spare_units",
        default=2,
        min=1,
        help="Free units to keep on offer of each type that a profile asks for.",
    ),
    cfg.IntOpt(
        "blank_deployables",
        default=4,
        min=0,
        max=16,
        help="Idle deployables of each model to keep blank, where profiles ask for several of its "
        "types. A blank one takes any type at once; an open one has to wait drain_time.",
    ),
    cfg.IntOpt(
        "drain_time",
        default=10,
        min=1,
        help="Seconds for which a provider is reserved before it changes its type. "
        "Keep it above the time that Placement may take over a claim.",
    ),
    cfg.IntOpt(
        "supply_wait",
        default=20,
        min=0,
        max=300,
        help="Seconds for which Nova's fetch of a profile may wait for a deployable to take the "
        "type. It waits for a retype only if this is above drain_time.",
    ),
    cfg.IntOpt(
        "hold_time",
        default=60,
        min=1,
        help="Seconds for which a deployable is left alone after its retype was called off, and "
        "for which Kubernetes keeps an idle one that Nova could use.",
    ),
]

QUEUE = [
    cfg.IntOpt(
        "max_per_project",
        default=10000,
        min=0,
        help="Bindings that one project may have queued. A further one gets 409.",
    ),
    cfg.IntOpt(
        "timeout",
        default=86400,
        min=1,
        max=365 * 86400,
        help="Seconds after which a queued binding fails, unless it gives a queue_timeout.",
    ),
    cfg.IntOpt(
        "hold_time",
        default=86400,
        min=0,
        max=365 * 86400,
        help="Seconds for which cards are held back for a queued binding. If it is not served by "
        "then, their host is left open for as long again. 0 holds nothing back.",
    ),
    cfg.IntOpt(
        "max_held_percent",
        default=20,
        min=1,
        max=100,
        help="Once this part of the cards that could serve a queued binding is held back for its "
        "project, or twice as much for all projects, it waits for a hold of its own.",
    ),
]

NOVA = [
    cfg.IntOpt(
        "oldest_compute_release",
        min=1,
        help="The oldest release of Nova on a compute node, such as 33. Nova is offered mdevs "
        "only from 34 on. If unset, compute nodes are taken to be as new as Nova's API, which "
        "accel asks. Set it while they lag, or if this section has no credentials.",
    ),
    cfg.IntOpt(
        "event_expiry",
        default=3600,
        min=1,
        help="Seconds for which accel keeps telling Nova how a bind ended.",
    ),
    cfg.IntOpt(
        "orphan_grace",
        default=600,
        min=0,
        help="Seconds for which a server and its allocations must have been gone before "
        "its requests are released. 0 never releases them.",
    ),
]

GLANCE = [
    cfg.IntOpt("num_retries", default=0, min=0, help="How often a failed call is repeated."),
]


def list_opts() -> list[tuple[str, list[Any]]]:
    """Return accel's options by section, for registration and for the sample file."""
    return [
        ("DEFAULT", GENERAL),
        ("agent", AGENT),
        ("api", API),
        ("bitstreams", BITSTREAMS),
        ("glance", GLANCE),
        ("nova", NOVA),
        ("placement", PLACEMENT),
        ("queue", QUEUE),
        ("ssl", SSL),
    ]
