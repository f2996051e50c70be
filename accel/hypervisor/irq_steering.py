"""Steers VFIO devices' interrupts: writes the rules of `irq_watcher`, and starts that.

A rule outlasts a guest that stops, until its VAN is detached or the function is attached anew.
Steering is off by default, because irqbalance would move the interrupts back.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Collection, Sequence
from pathlib import Path

from accel import files
from accel.client import Van
from accel.hypervisor import irq_watcher
from accel.hypervisor.base import HypervisorError
from accel.model.devices import cpuset
from accel.model.handles import CPUSET

ROOT = Path("/")
RULES = "run/accel-irqs"


def steer(
    sources: Sequence[tuple[str, Van]], vans: Sequence[Van], own_cpus: Collection[int] | None
) -> None:
    """Keep each PCI function's interrupts on its NUMA node, or on the instance's `own_cpus`.

    Of those, the ones on the device's node are taken if there are any. `vans` are the instance's.
    """
    directory = ROOT / RULES
    cpu_vans = [van.uuid for van in vans if van.type == CPUSET and own_cpus]
    try:
        wanted = [(address, van, _cpus_for(van, own_cpus)) for address, van in sources]
        if not any(cpus for _, _, cpus in wanted):
            return
        # The watcher has nobody to report to, so this finds out whether it will be allowed.
        os.close(os.open(ROOT / "proc/irq/default_smp_affinity", os.O_WRONLY))
        directory.mkdir(mode=0o755, parents=True, exist_ok=True)
        for address, van, cpus in wanted:
            if cpus:
                rule = {"cpus": cpus, "vans": " ".join([van.uuid, *cpu_vans])}
                with files.atomic_write(directory / f"{address}.json", mode=0o644) as file:
                    file.write(json.dumps(rule).encode())
                irq_watcher.steer(ROOT, address, cpus)
        _start_watcher(directory)
    except OSError as error:
        raise HypervisorError(
            f"Interrupts cannot be steered ({error}); attach as root on the guest's host, "
            "or set irqs=off."
        ) from error


def stop(van: Van) -> None:
    """Stop steering the VAN's interrupts, or steering any to its CPUs."""
    for address, rule in irq_watcher.read_rules(ROOT / RULES).items():
        if van.uuid in rule["vans"].split():
            _remove(address)


def drop_stale(address: str, van: Van) -> None:
    """Remove a rule that an earlier VAN of this function left, as after a forced release."""
    rule = irq_watcher.read_rules(ROOT / RULES).get(address)
    if rule and van.uuid not in rule["vans"].split():
        _remove(address)


def _remove(address: str) -> None:
    try:
        (ROOT / RULES / f"{address}.json").unlink(missing_ok=True)
    except OSError as error:
        raise HypervisorError(
            f"The interrupts of {address} are still steered ({error}); repeat this as root."
        ) from error


def _cpus_for(van: Van, own_cpus: Collection[int] | None) -> str:
    """Return the CPUs for a device's interrupts, or nothing if any will do."""
    near: frozenset[int] = frozenset()
    if van.numa_node is not None:
        node = ROOT / f"sys/devices/system/node/node{van.numa_node}"
        near = cpuset.parse((node / "cpulist").read_text())
    return cpuset.to_text(near if own_cpus is None else near.intersection(own_cpus) or own_cpus)


def _start_watcher(directory: Path) -> None:
    """Start the host's watcher, unless it runs. It inherits the lock, and outlives this process."""
    with open(directory / "lock", "w", opener=_open_privately) as lock:
        if not irq_watcher.try_lock(lock.fileno()):
            return
        script = [sys.executable, "-I", "-S", irq_watcher.__file__]
        watcher = subprocess.Popen(
            [*script, str(directory), str(lock.fileno()), str(ROOT)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    # A compute manager may outlive the watcher, and must then reap it.
    threading.Thread(target=watcher.wait, name="accel-irq-watcher", daemon=True).start()


def _open_privately(path: str, flags: int) -> int:
    """Whoever could open the lock could hold it, and so keep a watcher from starting."""
    return os.open(path, flags, 0o600)
