"""Simulated machines made from NCCL's and hwloc's descriptions of real servers."""

import re
from itertools import count
from xml.etree import ElementTree

from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from tests.support.samples import sample

# Azure's files give no ids. These stand in for their GPUs and NICs.
AZURE = {"azure-ndv4-topo": ("20b0", "101c"), "azure-ndv5-topo": ("2330", "1021")}
MODELS = {"20b0": "a100", "2330": "h100"}
NVSWITCH = {"vendor": "10de", "product": "1ac2", "kind": "068000", "driver": "nvidia-nvswitch"}
NVLINK_MB_PER_SECOND = {"15f9": 20_000, "1db8": 25_000}


def machine(name):
    root = ElementTree.parse(sample(f"topology/{name}.xml")).getroot()
    cards = list(from_hwloc(root) if root.tag == "topology" else from_nccl(root, AZURE.get(name)))
    made = Machine(
        nvidia=[card for card in cards if isinstance(card, NvidiaGpu)],
        plain=[card for card in cards if isinstance(card, PlainCard)],
    )
    made.system.numa_nodes = 1 + max(card.numa_node for card in cards)
    return made


def from_nccl(root, products):
    """NCCL leaves out root complexes and ports, so those get made-up addresses."""
    ports = (f"eeee:{number:02x}:00.0" for number in count())

    def below(parent, path, node):
        for each in parent.findall("pci"):
            address, kind = each.get("busid"), each.get("class")[2:]
            if kind.startswith("0604"):
                yield from below(each, (*path, next(ports), address), node)
                continue
            # Hyper-V gives each device of a flat guest a root bus of its own.
            own = (*path, next(ports)) if path[1:] else (f"pci{address[:7]}",)
            place = {"address": address, "numa_node": node, "pci_path": own}
            is_nvidia = kind.startswith("03")
            product = products[not is_nvidia] if products else each.get("device")[2:]
            if is_nvidia:
                yield NvidiaGpu(model=MODELS[product], **place)
            else:
                vendor, hive = each.get("vendor", "0x15b3")[2:], len(each.findall("gpu/xgmi"))
                assert hive in (0, 7), "each file has one hive of eight"
                yield PlainCard(
                    vendor=vendor, product=product, kind=kind, xgmi_hive=hive or None, **place
                )

    for cpu in root.findall("cpu"):
        node = int(cpu.get("numaid"))
        yield from below(cpu, (f"pcieeee:f{node}",), node)


def from_hwloc(root):
    """Return the GPUs and NVSwitches, with the links of the file's bandwidth matrix."""
    cards = {}

    def key(element):
        return f"{element.get('type')}:{element.get('gp_index')}"

    def walk(parent, path, node):
        for each in parent.findall("object"):
            address = each.get("pci_busid")
            place = {"address": address, "numa_node": node, "pci_path": path}
            if each.get("type") == "Bridge":
                name = address or "pci" + each.get("bridge_pci").replace("[", "")[:7]
                walk(each, (*path, name), node)
            elif each.get("subtype") == "NVSwitch":  # The ids of one of them are missing.
                cards[key(each)] = PlainCard(**NVSWITCH, **place)
            elif ids := re.match(r"0302 \[10de:(\w+)", each.get("pci_type", "")):
                gpu = next(o for o in each.findall("object") if o.get("name").startswith("nvml"))
                name = gpu.find("info[@name='GPUModel']").get("value")
                cards[key(gpu)] = NvidiaGpu(product=ids[1], name=name, **place)
            else:
                numa = each.find("object[@type='NUMANode']")
                walk(each, path, node if numa is None else int(numa.get("os_index")))

    walk(root, (), 0)
    matrix = root.find("distances2hetero[@name='NVLinkBandwidth']")
    ends, values = (
        " ".join(each.text for each in matrix.findall(tag)).split()
        for tag in ("indexes", "u64values")
    )
    for number, bandwidth in enumerate(map(int, values)):
        gpu, peer = (cards.get(ends[n]) for n in divmod(number, len(ends)))
        if bandwidth and isinstance(gpu, NvidiaGpu) and peer and peer is not gpu:
            links = bandwidth // NVLINK_MB_PER_SECOND[gpu.product]
            if isinstance(peer, NvidiaGpu):
                gpu.nvlinks[peer.address] = links
            else:
                gpu.nvswitch_links += links
    return cards.values()
