"""What a simulated machine has besides cards: CPUs, and the kernel's own device nodes."""

from dataclasses import dataclass, field

from accel.model.devices import cpuset
from accel.sim.sysfs_tree import Tree

SYSTEM = "/sys/devices/system"


@dataclass
class System:
    """The machine's CPUs and nodes. As on x86, one thread of every core is numbered first."""

    numa_nodes: int = 2
    cores_per_node: int = 4
    threads: int = 2
    offline: list[int] = field(default_factory=list)
    nodes: list[str] = field(default_factory=lambda: ["/dev/kvm", "/dev/net/tun", "/dev/hwrng"])
    kubelet_state: str | None = None
    """The text of the kubelet's cpu_manager_state."""

    def populate(self, tree: Tree) -> None:
        """Add the CPU topology and the device nodes to the tree."""
        cores = self.numa_nodes * self.cores_per_node
        online = [cpu for cpu in range(cores * self.threads) if cpu not in self.offline]
        lists = {"cpu/online": online, "node/online": list(range(self.numa_nodes))}
        siblings: dict[int, list[int]] = {}
        for cpu in online:
            core = cpu % cores
            lists.setdefault(f"node/node{core // self.cores_per_node}/cpulist", []).append(cpu)
            siblings.setdefault(core, []).append(cpu)
            lists[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings[core]
        tree.add_attributes(
            SYSTEM, {name: cpuset.to_text(listed) for name, listed in lists.items()}
        )
        for path in self.nodes:
            name = path.removeprefix("/dev/")
            tree.add(f"/sys/class/misc/{name.replace('/', '!')}/uevent", f"DEVNAME={name}")
