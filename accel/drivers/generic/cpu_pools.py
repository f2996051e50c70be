"""Offers named pools of CPUs. A device is a NUMA node, and its deployables are the pools on it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import ClassVar

from oslo_config import cfg, types
from oslo_log import log

from accel.drivers.contract.driver import Driver, InUse, Missing, Unsuitable, trait
from accel.drivers.contract.full_host import FullHost
from accel.drivers.contract.host import describe_holders
from accel.errors import Invalid
from accel.model.devices import cpuset
from accel.model.handles import CPUSET, SHARED, Handle
from accel.model.hardware import Deployable, Device, Holding, Offer, Place, Position, Unit

LOG = log.getLogger(__name__)
SYSTEM = "/sys/devices/system"
EXCLUSIVE = "exclusive"
CLASSES = {EXCLUSIVE: "CUSTOM_CPU_CORE", "shared": "CUSTOM_CPU_SHARE"}


@dataclass(frozen=True)
class CpuPool:
    name: str
    mode: str
    cpus: frozenset[int]


def parse_pool(line: str) -> tuple[str, frozenset[int]]:
    """Parse `NAME:CPUS` into a pool's name and its CPUs, or raise ValueError."""
    found = re.fullmatch(r"\s*([A-Za-z][A-Za-z0-9_-]{0,39})\s*[:=](.*)", line, re.DOTALL)
    if not found:
        raise ValueError(f"{line!r} is not a pool's name and its CPUs, such as fast:4-7,12")
    try:
        listed = cpuset.parse(found[2].replace("\n", ","))
    except ValueError as error:
        raise ValueError(f"pool {found[1]}: {error}; repeat the option for each pool") from None
    if not listed:
        raise ValueError(f"pool {found[1]} has no CPUs")
    return found[1].lower(), listed


class PoolType(types.MultiString):
    """The oslo.config type of a `NAME:CPUS` line."""

    def __call__(self, value: object) -> str:
        if value:
            parse_pool(str(value))
        return str(value)


class CpuPoolDriver(Driver):
    """`cpu_pool_driver`: it only accounts for CPUs; the hypervisor plugin pins the guest."""

    host: FullHost
    options: ClassVar = {
        "cpu_pools": [
            cfg.MultiOpt(
                "exclusive",
                item_type=PoolType(),
                default=[],
                help="A pool whose cores each go to one owner, with all their threads, as "
                "NAME:CPUS, such as fast:4-7,12-15. Repeat it for each pool.",
            ),
            cfg.MultiOpt(
                "shared",
                item_type=PoolType(),
                default=[],
                help="A pool whose owners all run on all its CPUs of a NUMA node, as NAME:CPUS. "
                "Repeat it for each pool.",
            ),
            cfg.IntOpt(
                "shares_per_cpu",
                default=4,
                min=1,
                max=100,
                help="How many units a shared pool has for each of its CPUs.",
            ),
            cfg.StrOpt(
                "kubelet_directory",
                default="/var/lib/kubelet",
                regex="^/",
                help="The kubelet's --root-dir. A pool is refused if the CPU manager's state "
                "there has any of its CPUs.",
            ),
        ]
    }

    def __init__(self, host: FullHost, conf: cfg.ConfigOpts) -> None:
        super().__init__(host, conf)
        if conf.cpu_pools.shares_per_cpu is None:
            raise Invalid("[cpu_pools] shares_per_cpu is empty; give a number, or remove it")
        self._pools: list[CpuPool] = []
        for mode in CLASSES:
            for line in filter(None, conf.cpu_pools[mode]):
                name, cpus = parse_pool(line)
                self._pools.append(CpuPool(name, mode, cpus))
        for one, other in combinations(self._pools, 2):
            both = f"[cpu_pools] {one.name} and {other.name}"
            if trait(one.name) == trait(other.name):
                raise Invalid(f"{both} are two pools of one name")
            if common := one.cpus & other.cpus:
                raise Invalid(f"{both} both have {cpuset.describe(common)}")
        # A pool that does not suit this host is only closed: the agent must start, to restore
        # its other units.
        for refusal in filter(None, map(self._why_pool_refused, self._pools)):
            LOG.error("%s", refusal)

    def scan(self) -> Sequence[str]:
        nodes = {node for pool in self._pools for node in self._cpus_by_node(pool)}
        return [f"cpus-node{node}" for node in sorted(nodes)]

    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        node = _node_number(address)
        if node not in self._numa_nodes():
            raise Missing(f"this host has no NUMA node {node}")
        # A pool that is no longer configured stays for as long as it has owners.
        deployables = {
            unit.deployable: Deployable(name=unit.deployable, offers=()) for unit in ours
        }
        for pool in self._pools:
            if (here := self._cpus_by_node(pool).get(node)) is not None:
                name = f"{self.conf.host}_{address}_{pool.name}"
                deployables[name] = self._describe_pool(name, pool, here, ours)
        return Device(
            address=address,
            type="CPU",
            vendor="host",
            model=f"NUMA node {node}",
            numa_node=node,
            deployables=tuple(deployables[name] for name in sorted(deployables)),
        )

    def prepare(self, address: str, unit: Unit) -> Handle:
        if unit.handle:  # Its guest is pinned to those CPUs, whatever the pool has become.
            if fault := self._why_cpus_unusable(_unit_cpus(unit)):
                raise Unsuitable(f"it {fault}")
            return unit.handle
        pool = next((each for each in self._pools if each.name == unit.place.offer), None)
        here = self._cpus_by_node(pool).get(_node_number(address)) if pool else None
        given = _unit_cpus(unit) or here
        if not (pool and pool.mode == unit.place.mode and here and given and given <= here):
            raise Unsuitable(f"pool {unit.place.offer} has been changed; bind again")
        if refusal := self._why_pool_refused(pool):
            raise Unsuitable(refusal)
        info = {"cpus": cpuset.to_text(given), "pool": pool.name}
        return Handle(CPUSET, info, {} if pool.mode == EXCLUSIVE else SHARED)

    def verify(self, address: str, unit: Unit) -> bool:
        return self._why_cpus_unusable(_unit_cpus(unit)) is None

    def release(self, address: str, unit: Unit) -> None:
        self.require_unused(address, unit)  # Nothing is removed.

    def require_unused(self, address: str, unit: Unit) -> None:
        """Raise InUse while threads are pinned to an exclusive core. A share cannot be held."""
        if unit.handle is None or unit.place.mode != EXCLUSIVE:
            return
        core = _unit_cpus(unit)
        pooled = core.union(*(pool.cpus for pool in self._pools))
        if pinned := self.host.pinned_processes(sorted(core), sorted(pooled)):
            raise InUse(
                f"threads of {describe_holders(pinned)} are still pinned to {cpuset.describe(core)}"
            )

    def _describe_pool(
        self, name: str, pool: CpuPool, here: frozenset[int], ours: Sequence[Unit]
    ) -> Deployable:
        """Return the deployable for `here`, the pool's CPUs on one NUMA node."""
        exclusive = pool.mode == EXCLUSIVE
        cores = sorted({self._core_threads(cpu) for cpu in here}, key=min) if exclusive else []
        offer = Offer(
            name=pool.name,
            resource_class=CLASSES[pool.mode],
            handle_type=CPUSET,
            traits=(trait("cpu_pool", pool.name),),
            mode=pool.mode,
            positions=tuple(map(_core_position, cores)),
            draws={} if exclusive else {"shares": 1},
        )
        # CPUs that the options have moved here may still be held by a unit of their old pool.
        # That blocks their cores in an exclusive pool, and all of a shared pool, by its mode.
        inherited = (
            Holding(unit.uuid, Place(unit.place.offer, EXCLUSIVE, position=_core_position(common)))
            for unit in ours
            if unit.deployable != name and (common := _unit_cpus(unit) & here)
        )
        shares = len(here) * self.conf.cpu_pools.shares_per_cpu
        return Deployable(
            name=name,
            offers=(offer,) if here else (),
            counters={} if exclusive else {"shares": shares},
            foreign=tuple(inherited),
            closed=self._why_pool_refused(pool),
        )

    def _why_pool_refused(self, pool: CpuPool) -> str | None:
        """Return why the pool cannot be offered on this host, or None."""
        fault = self._why_cpus_unusable(pool.cpus)
        if not fault and pool.mode == EXCLUSIVE:
            threads = {thread for cpu in pool.cpus for thread in self._core_threads(cpu)}
            if lacking := threads - pool.cpus:
                fault = f"has only part of a core; add {cpuset.describe(lacking)}"
        return fault and f"CPU pool {pool.name} is refused: it {fault}"

    def _why_cpus_unusable(self, wanted: frozenset[int]) -> str | None:
        """Return a phrase that says which CPUs are offline or used by the kubelet, or None."""
        if absent := wanted - self._read_cpu_list("cpu/online"):
            return f"names {cpuset.describe(absent)}, which this host does not have online"
        directory = self.conf.cpu_pools.kubelet_directory
        try:
            managed = wanted & self.host.kubelet_cpus(directory)
        except OSError as error:
            return f"cannot be checked against the kubelet's state in {directory}: {error.strerror}"
        if managed:
            return (
                f"names {cpuset.describe(managed)}, which the kubelet's CPU manager uses; "
                "give that reservedSystemCPUs with strict-cpu-reservation, or the policy none"
            )
        return None

    def _cpus_by_node(self, pool: CpuPool) -> dict[int, frozenset[int]]:
        """Return the pool's online CPUs by NUMA node.

        A pool that has none is listed under the first node, so that its refusal is shown.
        """
        nodes, online = self._numa_nodes(), pool.cpus & self._read_cpu_list("cpu/online")
        parts = {node: online & theirs for node, theirs in nodes.items() if online & theirs}
        return parts or {min(nodes): frozenset()}

    def _numa_nodes(self) -> dict[int, frozenset[int]]:
        """Return the CPUs of each NUMA node. Without NUMA, all are on node 0."""
        numbers = self._read_cpu_list("node/online")
        found = {node: self._read_cpu_list(f"node/node{node}/cpulist") for node in numbers}
        return found or {0: self._read_cpu_list("cpu/online")}

    def _core_threads(self, cpu: int) -> frozenset[int]:
        """Return all the CPUs that are threads of the same core as `cpu`."""
        return self._read_cpu_list(f"cpu/cpu{cpu}/topology/thread_siblings_list") | {cpu}

    def _read_cpu_list(self, attribute: str) -> frozenset[int]:
        """Read a list such as `0-3,8` from under /sys/devices/system. An absent file is empty."""
        return cpuset.parse(self.host.read_optional(f"{SYSTEM}/{attribute}") or "")


def _node_number(address: str) -> int:
    return int(address.removeprefix("cpus-node"))


def _core_position(threads: frozenset[int]) -> Position:
    """Return the position of a core, with one cell for each of its threads."""
    return Position(cpuset.to_text(threads), tuple(map(str, sorted(threads))))


def _unit_cpus(unit: Unit) -> frozenset[int]:
    """Return the unit's CPUs: from its handle, or else from its position, if it has one."""
    if unit.handle:
        return cpuset.parse(unit.handle.info["cpus"])
    return cpuset.parse(unit.place.position.name if unit.place.position else "")
