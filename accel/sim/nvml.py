"""The NVML port on a simulated machine. Each call goes to the card as it is at that moment."""

import errno
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from accel.drivers.contract.nvml import GpuStatus, MigLayout, Nvml, XidEntry
from accel.sim.sysfs_tree import Tree, os_error


@dataclass
class SimulatedNvml(Nvml):
    """Faults are planted on `nvml/ADDRESS/METHOD`."""

    address: str
    look: Callable[[str], Tree]
    change: Callable[[str, Callable[[Tree], Any]], Any]

    def is_installed(self) -> bool:
        return "nvidia-smi" in self.look(f"nvml/{self.address}/is_installed").tools

    def status(self) -> GpuStatus:
        return self._card(self.look(f"nvml/{self.address}/status")).status()

    def layout(self) -> MigLayout:
        return self._card(self.look(f"nvml/{self.address}/layout")).layout()

    def set_mig(self, on: bool) -> None:
        self._do("set_mig", lambda card: card.set_mig(on))

    def enable_persistence(self) -> None:
        self._do("enable_persistence", lambda card: card.enable_persistence())

    def make_nodes(self, paths: Sequence[str]) -> None:
        self._card(self.look(f"nvml/{self.address}/make_nodes")).make_nodes(paths)

    def kernel_log(self, as_root: bool) -> tuple[XidEntry, ...]:
        return self._card(self.look(f"nvml/{self.address}/kernel_log")).kernel_log(as_root)

    def log_reset(self) -> None:
        self._do("log_reset", lambda card: card.log_reset())

    def create(self, profile: int, start: int) -> None:
        self._do("create", lambda card: card.create(profile, start))

    def destroy(self, instance: int) -> None:
        self._do("destroy", lambda card: card.destroy(instance))

    def lock_for_unbind(self) -> bool:
        return bool(self._do("lock_for_unbind", lambda card: card.lock_for_unbind()))

    def unlock(self) -> None:
        self._do("unlock", lambda card: card.unlock())

    def _do(self, name: str, operation: Callable[[Nvml], object]) -> object:
        return self.change(f"nvml/{self.address}/{name}", lambda tree: operation(self._card(tree)))

    def _card(self, tree: Tree) -> Nvml:
        if self.address not in tree.nvml:
            raise os_error(errno.EIO, self.address)
        return tree.nvml[self.address]
