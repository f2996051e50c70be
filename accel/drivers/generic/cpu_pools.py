"""Named pools of CPUs. A device is a NUMA node, and its deployables are the pools on it."""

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
    def __call__(self, value: object) -> str:
        if value:
            parse_pool(str(value))
        return str(value)


class CpuPoolDriver(Driver):
    """It only keeps the books. The hypervisor plugin confines a guest to its CPUs."""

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
        lines = ((mode, line) for mode in CLASSES for line in conf.cpu_pools[mode] if line)
        self._pools = [
            CpuPool(name, mode, on) for mode, line in lines for name, on in [parse_pool(line)]
        ]
        for one, other in combinations(self._pools, 2):
            both = f"[cpu_pools] {one.name} and {other.name}"
            if trait(one.name) == trait(other.name):
                raise Invalid(f"{both} are two pools of one name")
            if common := one.cpus & other.cpus:
                raise Invalid(f"{both} both have {cpuset.describe(common)}")
        # What depends on the host closes only that pool: the agent has other units to restore.
        for refusal in filter(None, map(self._refusal, self._pools)):
            LOG.error("%s", refusal)

    def scan(self) -> Sequence[str]:
        return [f"cpus-node{n}" for n in sorted({n for p in self._pools for n in self._parts(p)})]

    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        node = _node(address)
        if node not in self._nodes():
            raise Missing(f"this host has no NUMA node {node}")
        # A pool that is no longer configured stays for as long as it has owners.
        shapes = {unit.deployable: Deployable(name=unit.deployable, offers=()) for unit in ours}
        for pool in self._pools:
            if (here := self._parts(pool).get(node)) is not None:
                name = f"{self.conf.host}_{address}_{pool.name}"
                shapes[name] = self._describe(name, pool, here, ours)
        return Device(
            address=address,
            type="CPU",
            vendor="host",
            model=f"NUMA node {node}",
            numa_node=node,
            deployables=tuple(shapes[name] for name in sorted(shapes)),
        )

    def prepare(self, address: str, unit: Unit) -> Handle:
        if unit.handle:  # Its guest is pinned to those CPUs, whatever the pool has become.
            if fault := self._fault(_held(unit)):
                raise Unsuitable(f"it {fault}")
            return unit.handle
        pool = next((each for each in self._pools if each.name == unit.place.offer), None)
        here = self._parts(pool).get(_node(address)) if pool else None
        given = _held(unit) or here
        if not (pool and pool.mode == unit.place.mode and here and given and given <= here):
            raise Unsuitable(f"pool {unit.place.offer} has been changed; bind again")
        if refusal := self._refusal(pool):
            raise Unsuitable(refusal)
        info = {"cpus": cpuset.to_text(given), "pool": pool.name}
        return Handle(CPUSET, info, {} if pool.mode == EXCLUSIVE else SHARED)

    def verify(self, address: str, unit: Unit) -> bool:
        return self._fault(_held(unit)) is None

    def release(self, address: str, unit: Unit) -> None:
        """Nothing was made, but an exclusive core must not still have its owner pinned to it."""
        if unit.handle is None or unit.place.mode != EXCLUSIVE:
            return
        core = _held(unit)
        pooled = core.union(*(pool.cpus for pool in self._pools))
        if pinned := self.host.pinned_processes(sorted(core), sorted(pooled)):
            raise InUse(
                f"threads of {describe_holders(pinned)} are still pinned to {cpuset.describe(core)}"
            )

    def _describe(
        self, name: str, pool: CpuPool, here: frozenset[int], ours: Sequence[Unit]
    ) -> Deployable:
        whole = pool.mode == EXCLUSIVE
        cores = sorted({self._core(cpu) for cpu in here}, key=min) if whole else []
        offer = Offer(
            name=pool.name,
            resource_class=CLASSES[pool.mode],
            handle_type=CPUSET,
            traits=(trait("cpu_pool", pool.name),),
            mode=pool.mode,
            positions=tuple(map(_position, cores)),
            draws={} if whole else {"shares": 1},
        )
        # CPUs that have passed to this pool may still be held through another. That takes their
        # cores from an exclusive pool, and by its mode the whole of a shared one.
        inherited = (
            Holding(unit.uuid, Place(unit.place.offer, EXCLUSIVE, position=_position(common)))
            for unit in ours
            if unit.deployable != name and (common := _held(unit) & here)
        )
        return Deployable(
            name=name,
            offers=(offer,) if here else (),
            counters={} if whole else {"shares": len(here) * self.conf.cpu_pools.shares_per_cpu},
            foreign=tuple(inherited),
            closed=self._refusal(pool),
        )

    def _refusal(self, pool: CpuPool) -> str | None:
        fault = self._fault(pool.cpus)
        if not fault and pool.mode == EXCLUSIVE:
            lacking = {sibling for cpu in pool.cpus for sibling in self._core(cpu)} - pool.cpus
            fault = f"has only part of a core; add {cpuset.describe(lacking)}" if lacking else None
        return fault and f"CPU pool {pool.name} is refused: it {fault}"

    def _fault(self, wanted: frozenset[int]) -> str | None:
        if absent := wanted - self._listed("cpu/online"):
            return f"names {cpuset.describe(absent)}, which this host does not have online"
        directory = self.conf.cpu_pools.kubelet_directory
        try:
            managed = wanted & self.host.kubelet_cpus(directory)
        except OSError as error:
            return f"cannot be checked against the kubelet's state in {directory}: {error.strerror}"
        if managed:
            return (
                f"names {cpuset.describe(managed)}, which the kubelet's CPU manager uses; give that "
                "reservedSystemCPUs with strict-cpu-reservation, or the policy none"
            )
        return None

    def _parts(self, pool: CpuPool) -> dict[int, frozenset[int]]:
        """Its online CPUs by node. One that has none goes under the first, to show its refusal."""
        nodes, online = self._nodes(), pool.cpus & self._listed("cpu/online")
        parts = {node: online & theirs for node, theirs in nodes.items() if online & theirs}
        return parts or {min(nodes): frozenset()}

    def _nodes(self) -> dict[int, frozenset[int]]:
        """A kernel without NUMA shows none."""
        numbers = self._listed("node/online")
        found = {node: self._listed(f"node/node{node}/cpulist") for node in numbers}
        return found or {0: self._listed("cpu/online")}

    def _core(self, cpu: int) -> frozenset[int]:
        return self._listed(f"cpu/cpu{cpu}/topology/thread_siblings_list") | {cpu}

    def _listed(self, attribute: str) -> frozenset[int]:
        return cpuset.parse(self.host.read_optional(f"{SYSTEM}/{attribute}") or "")


def _node(address: str) -> int:
    return int(address.removeprefix("cpus-node"))


def _position(threads: frozenset[int]) -> Position:
    return Position(cpuset.to_text(threads), tuple(map(str, sorted(threads))))


def _held(unit: Unit) -> frozenset[int]:
    if unit.handle:
        return cpuset.parse(unit.handle.info["cpus"])
    return cpuset.parse(unit.place.position.name if unit.place.position else "")
