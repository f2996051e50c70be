"""GPU servers with NICs, links and partitions, reported to the ledger without an agent."""

import itertools
from dataclasses import replace

from accel.drivers.nvidia import offers
from accel.model.hardware import Deployable, Device, Offer
from accel.model.messages import DeviceReport, Report
from accel.model.topology import NVLINK, Link, Partition, Partitioning
from accel.sim.cards.nvidia_models import MODELS
from tests.support import fleet

FILLS = ("idle", "half full", "scattered", "nearly full")
NIC_OFFER = Offer(name="15b3:1021", resource_class="CUSTOM_PCI", handle_type="PCI", draws={"n": 1})
_serials = itertools.count(1)


def gpus(count=1, resource_class="PGPU", **keys):
    """Return a group. Each of `keys` is an `accel:` key."""
    return {
        f"resources:{resource_class}": "1",
        "accel:count": str(count),
        **{f"accel:{key}": value for key, value in keys.items()},
    }


def nics(count=1, **keys):
    return gpus(count, "CUSTOM_PCI", **keys)


def gpu_address(number):
    return f"0000:{16 + 2 * number:02x}:00.0"


def nic_address(number):
    return f"0000:{17 + 2 * number:02x}:00.0"


def card(model, partitioning=Partitioning.NONE):
    """Return a card's deployable, with the offers that NVIDIA's driver makes."""
    known = MODELS[model]
    product, profiles, types = known["product"], known.get("profiles", ()), known.get("types", ())
    whole = offers.whole_card(product, known["name"], known["memory_mb"])
    found = [replace(whole, partitioning=partitioning)]
    found += [offers.mig_instance(product, each) for each in profiles]
    found += [offers.time_sliced(product, each, "MDEV", range(32)) for each in types[-4:]]
    counters = offers.mig_counters(profiles) | {offers.size_mode(t): t.limit for t in types}
    return Deployable(name="", offers=tuple(found), counters={**counters, "whole": 1})


def server(models, links=None, per_switch=1, with_nics=True):
    """Return the devices of a host: a GPU of each model, a NIC for each, and two NUMA nodes.

    `links` is None, "pairs", "switched" or "partitioned". `per_switch` GPUs share a PCIe switch
    with their NICs; with 0, each device is on a root port.
    """
    count, devices = len(models), []
    addresses = [gpu_address(n) for n in range(count)]
    partitions = [
        Partition(f"{size}-{start}", tuple(addresses[start : start + size]))
        for size in (8, 4, 2, 1)
        for start in range(0, count - size + 1, size)
        if links == "partitioned"
    ]

    def placed(number, address):
        root = f"pci0000:{0x80 * (2 * number // count):02x}"
        switch = per_switch and number // per_switch
        bridges = [f"0000:a{switch:x}:01.0", f"0000:b{switch:x}:00.0"] if per_switch else []
        path = (root, *bridges, address.replace("0000:", "0001:"))
        return {"address": address, "numa_node": 2 * number // count, "pci_path": path}

    for n, model in enumerate(models):
        peer = gpu_address(n ^ 1) if links == "pairs" else None
        rule = Partitioning.REQUIRED if partitions else Partitioning.NONE
        gpu = Device(
            **placed(n, addresses[n]),
            type="GPU",
            vendor="10de",
            model=MODELS[model]["product"],
            product_name=MODELS[model]["name"],
            deployables=(card(model, rule),),
            links=(Link(NVLINK, peer, 12),) if links else (),
            partitions=tuple(each for each in partitions if addresses[n] in each.members),
        )
        devices.append(gpu.with_named_offers())
        if with_nics:
            nic = Deployable(name="", offers=(NIC_OFFER,), counters={"n": 1})
            where = placed(n, nic_address(n))
            devices.append(
                Device(**where, type="NIC", vendor="15b3", model="1021", deployables=(nic,))
            )
    return devices


def report(rig, host, devices):
    """Tell the conductor that the host has these devices. Nothing will answer its orders."""
    named = (
        replace(each, deployables=(replace(each.deployables[0], name=f"{host}_{each.address}"),))
        for each in devices
    )
    serial = next(_serials)
    reports = tuple(
        DeviceReport(driver="test", device=each, deployables=(), digest=str(serial))
        for each in named
    )
    addresses = tuple(each.address for each in devices)
    rig.conductor.receive(
        Report(
            host=host, node=host, boot_id=host, serial=serial, addresses=addresses, devices=reports
        )
    )


TEMPLATES = {
    "partitioned": server(["h100"] * 8, "partitioned"),
    "switched": server(["h200"] * 8, "switched"),
    "pairs": server(["a100"] * 8, "pairs", per_switch=2),
    "plain": server(["l40s"] * 8, per_switch=0),
}
# The numbers of the GPUs and of the NICs that are taken on each template.
TAKEN = {
    "idle": ((), ()),
    "half full": (range(4), range(4)),
    "scattered": (range(0, 8, 2), range(1, 8, 2)),
    "nearly full": (range(7), range(7)),
}
# The profiles, and what a bind must answer. Only the last host is idle in every fleet.
PROFILES = {
    "any GPU": ([gpus(1, "GPU")], 202),
    "20 GB": ([gpus(1, "GPU", min_memory="20G")], 202),
    "4 x 40 GB": ([gpus(4, "GPU", min_memory="40G")], 202),
    "a card": ([gpus()], 202),
    "a second choice": ([gpus(model="T4,A100")], 202),
    "a rare model": ([gpus(model="B200,H100")], 202),
    "4 cards": ([gpus(4)], 202),
    "8 cards": ([gpus(8)], 202),
    "4 cards, by model": ([gpus(4, model="H100,B200")], 202),
    "2 cards, nvlink": ([gpus(2, affinity="nvlink")], 202),
    "8 cards, nvlink": ([gpus(8, affinity="nvlink")], 202),
    "4 cards, numa": ([gpus(4, affinity="numa")], 202),
    "a card, a NIC, switch": ([gpus(affinity="switch"), nics(affinity="switch")], 202),
    "4 cards, 4 NICs, numa": ([gpus(4, affinity="numa"), nics(4, affinity="numa")], 202),
    "8 cards, 8 NICs": ([gpus(8, affinity="nvlink"), nics(8)], 202),
    "refused: model": ([gpus(model="T4")], 409),
    "refused: memory": ([gpus(1, "GPU", min_memory="400G")], 409),
    "refused: 9 cards": ([gpus(9)], 409),
    "refused: 17 x 64 GB": ([gpus(17, "GPU", min_memory="64G")], 409),
    "refused: no partition": ([gpus(3, model="H100")], 409),
    "refused: no island": ([gpus(4, model="A100,L40S", affinity="nvlink")], 409),
    "refused: no switch": ([gpus(model="L40S", affinity="switch"), nics(affinity="switch")], 409),
    "refused: no node": ([gpus(5, affinity="numa")], 409),
}


def build(rig, size, fill="half full"):
    """Make `size` hosts of 16 deployables, rounded down to a multiple of four plus one."""
    add_templates(rig, fill)
    grow(rig, size)


def add_templates(rig, fill):
    """Report and fill one host of each template."""
    taken_gpus, taken_nics = TAKEN[fill]
    profiles = rig.api.profile(gpus()), rig.api.profile(nics())
    for host, devices in TEMPLATES.items():
        report(rig, host, devices)
        uuids = {each["name"]: each["uuid"] for each in rig.api.all("deployables")}
        taken = map(gpu_address, taken_gpus), map(nic_address, taken_nics)
        for profile, addresses in zip(profiles, taken, strict=True):
            for address in addresses:
                reply = rig.api.try_bind(
                    device_profile_name=profile, deployable_uuid=uuids[f"{host}_{address}"]
                )
                assert reply.status == 202, reply.body


def grow(rig, size):
    """Copy the templates, and add the last host."""
    if times := (size - 1) // len(TEMPLATES) - 1:
        fleet.copy(rig, times)
    report(rig, fleet.LAST, server(["b200"] * 8, "partitioned"))
    rig.messages.clear()
