"""The `Nvml` interface on a simulated machine. Each call sees the card's current state."""

import errno
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from accel.drivers.contract.nvml import GpuStatus, MigLayout, NvLink, Nvml, XidEntry
from accel.sim.sysfs_tree import Tree, os_error


@dataclass
class SimulatedNvml(Nvml):
    """Forwards each call to the simulated card. Faults are set on `nvml/ADDRESS/METHOD`."""

    address: str
    read_tree: Callable[[str], Tree]
    run_operation: Callable[[str, Callable[[Tree], Any]], Any]

    def is_installed(self) -> bool:
        return "nvidia-smi" in self.read_tree(f"nvml/{self.address}/is_installed").tools

    def status(self) -> GpuStatus:
        return self._card(self.read_tree(f"nvml/{self.address}/status")).status()

    def layout(self) -> MigLayout:
        return self._card(self.read_tree(f"nvml/{self.address}/layout")).layout()

    def nvlinks(self) -> tuple[NvLink, ...]:
        return self._card(self.read_tree(f"nvml/{self.address}/nvlinks")).nvlinks()

    def set_mig(self, on: bool) -> None:
        self._change("set_mig", lambda card: card.set_mig(on))

    def enable_persistence(self) -> None:
        self._change("enable_persistence", lambda card: card.enable_persistence())

    def make_nodes(self, paths: Sequence[str]) -> None:
        self._card(self.read_tree(f"nvml/{self.address}/make_nodes")).make_nodes(paths)

    def kernel_log(self, as_root: bool) -> tuple[XidEntry, ...]:
        return self._card(self.read_tree(f"nvml/{self.address}/kernel_log")).kernel_log(as_root)

    def log_reset(self) -> None:
        self._change("log_reset", lambda card: card.log_reset())

    def create(self, profile: int, start: int) -> None:
        self._change("create", lambda card: card.create(profile, start))

    def destroy(self, instance: int) -> None:
        self._change("destroy", lambda card: card.destroy(instance))

    def lock_for_unbind(self) -> bool:
        return bool(self._change("lock_for_unbind", lambda card: card.lock_for_unbind()))

    def unlock(self) -> None:
        self._change("unlock", lambda card: card.unlock())

    def _change(self, name: str, operation: Callable[[Nvml], object]) -> object:
        """Run an operation that changes the card, and store the result."""
        return self.run_operation(
            f"nvml/{self.address}/{name}", lambda tree: operation(self._card(tree))
        )

    def _card(self, tree: Tree) -> Nvml:
        if self.address not in tree.nvml:
            raise os_error(errno.EIO, self.address)
        return tree.nvml[self.address]
