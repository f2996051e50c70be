"""VANs that no ledger holds, for a hypervisor plugin on its own."""

from dataclasses import fields, replace

from accel.client import Van
from accel.hypervisor import bars
from accel.model.handles import COMPANIONS, CPUSET, Handle, mdev_handle, pci_handle
from tests.support.api import new_uuid


def _van(handle, slot):
    unset = {**dict.fromkeys(field.name for field in fields(Van)), "pci_path": ()}
    return Van(**{**unset, **vars(handle), "uuid": new_uuid(), "state": "Ready", "slot": slot})


def mdev_van(slot=0, **details):
    return _van(mdev_handle("0000:06:00.0", "labgpu-small", **details), slot)


def function_van(address="0000:03:00.1", slot=0, **details):
    return _van(pci_handle(address, **details), slot)


def cpuset_van(cpus, slot=0, **details):
    return _van(Handle(CPUSET, {"cpus": cpus, "pool": "fast"}, details), slot)


def behind(van, *switches):
    """The VAN, on a host where it is below these switches, given by their bus numbers."""
    bridges = (f"0000:{bus + step:02x}:00.0" for bus in switches for step in (0, 1))
    return replace(van, pci_path=("pci0000:00", f"0000:00:{switches[0] // 8:02x}.0", *bridges))


def hgx_vans():
    """Eight GPUs, then eight NICs, a pair to a switch. The first GPU brings four NVSwitches."""
    nvswitches = {COMPANIONS: ",".join(f"0000:f{n}:00.0" for n in range(4))}
    vans = []
    for slot in range(16):
        kind, pair = divmod(slot, 8)
        van = function_van(f"0000:{pair + 1}{3 + kind}:00.0", slot, **({} if slot else nvswitches))
        van = replace(van, numa_node=pair // 4, resource_class="CUSTOM_PCI" if kind else "PGPU")
        vans.append(behind(van, 0x10 * (pair + 1)))
    return vans


def write_bars(directory, vans, monkeypatch):
    """Make `directory` sysfs's PCI devices: a PGPU has an H100's BARs, and any other a NIC's."""
    monkeypatch.setattr(bars, "DEVICES", directory)
    for van in vans:
        sizes = [1 << 24, 0, 1 << 37, 0, 1 << 25] if van.resource_class == "PGPU" else [1 << 25]
        lines = [
            f"{1 << 44:#018x} {(1 << 44) + size - 1:#018x} 0x000000000014220c"
            if size
            else "0x0 0x0 0x0"
            for size in sizes
        ]
        device = directory / "{domain}:{bus}:{device}.{function}".format(**van.info)
        device.mkdir()
        (device / "resource").write_text("\n".join(lines))
