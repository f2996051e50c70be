"""The process that keeps VFIO devices' interrupts on their CPUs, for as long as it has rules.

VFIO requests an IRQ only when the guest enables INTx, MSI or MSI-X, and frees it at each change.
The kernel announces neither, and forgets an MSI's affinity, so this polls.

It runs as a script, with only the standard library: `irq_watcher.py RULES LOCK_FD ROOT`.
A rule is a JSON file in RULES that is named after a PCI function.
"""

import fcntl
import json
import sys
import time
from contextlib import suppress
from pathlib import Path

POLL_SECONDS = 0.5


def read_rules(directory: Path) -> dict[str, dict[str, str]]:
    """Return the rules by PCI address. Each has `cpus`, and the `vans` that it is for."""
    rules = {}
    for path in directory.glob("*.json"):
        with suppress(OSError, ValueError):
            rules[path.stem] = json.loads(path.read_text())
    return rules


def steer(root: Path, address: str, cpus: str) -> None:
    """Move to `cpus` each IRQ that VFIO now has for the function. Raise OSError if refused."""
    for irq in _vfio_irqs(root, address):
        with suppress(FileNotFoundError):  # The guest has just disabled it.
            affinity = irq / "smp_affinity_list"
            if affinity.read_text().strip() != cpus:
                with affinity.open("w") as file:
                    # The number may have been reused meanwhile. An open file stays with its IRQ.
                    if _is_vfios(irq, address):
                        file.write(cpus)


def try_lock(descriptor: int) -> bool:
    """Take the lock that the one watcher of a host holds, and return whether it was free."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def watch(directory: Path, lock: int, root: Path) -> None:
    """Apply the rules until there are none."""
    while try_lock(lock):
        while rules := read_rules(directory):
            for address, rule in rules.items():
                with suppress(OSError):  # Such as a CPU that is offline for now.
                    steer(root, address, rule["cpus"])
            time.sleep(POLL_SECONDS)
        # Whoever wrote a rule just now found the lock taken, and started no other watcher.
        fcntl.flock(lock, fcntl.LOCK_UN)
        if not read_rules(directory):
            return


def _vfio_irqs(root: Path, address: str) -> list[Path]:
    """Return the directory in /proc/irq of each IRQ that VFIO has for the function."""
    device = root / "sys/bus/pci/devices" / address
    numbers = set()
    with suppress(FileNotFoundError):
        numbers.add((device / "irq").read_text().strip())
        numbers.update(each.name for each in (device / "msi_irqs").iterdir())
    return [irq for number in numbers if _is_vfios(irq := root / "proc/irq" / number, address)]


def _is_vfios(irq: Path, address: str) -> bool:
    """Return whether the IRQ's only handler is VFIO's for the function: INTx may be shared."""
    handlers = []
    with suppress(FileNotFoundError):
        handlers = [each.name for each in irq.iterdir() if each.is_dir()]
    ours = (name.startswith("vfio-") and name.endswith(f"({address})") for name in handlers)
    return bool(handlers) and all(ours)


if __name__ == "__main__":
    watch(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
