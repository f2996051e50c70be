"""Hosts with PCIe trees, links and partitions, as the planner is given them."""

from dataclasses import replace

from accel.model.hardware import Deployable, Holding, Offer, Position, Tenure
from accel.model.profiles import Request
from accel.model.scheduling.state import DeployableState
from accel.model.topology import NVLINK, Link, Location, Partition, Partitioning

GPU, NIC = Request("PGPU"), Request("CUSTOM_PCI")


def address(name):
    """Return the address of a device that is named like "gpu3" or "nic12"."""
    return f"000{int(name.startswith('nic'))}:{int(name[3:]):02x}:00.0"


def device(name, node, path, *, links=(), vfs=0, product="", partitioning=Partitioning.NONE):
    offer = Offer(
        name="unit",
        resource_class=(NIC if name.startswith("nic") else GPU).resource_class,
        handle_type="PCI",
        positions=tuple(Position(f"{name}.{n}") for n in range(vfs or 1)),
        product_name=product,
        partitioning=partitioning,
    )
    location = Location(address(name), tuple(path), tuple(links))
    return DeployableState(
        Deployable(name=name, offers=(offer,)), numa_node=node, location=location
    )


def below(root, *ports):
    """Return the path through a root port, and then through these ports of nested switches."""
    path = [f"pci0000:{root:02x}", f"0000:{root:02x}:01.0"]
    for depth, port in enumerate(ports):
        bus = f"{root:02x}{depth}{ports[depth - 1] if depth else 0}"
        path += [f"{bus}:01:00.0", f"{bus}:02:{port:02x}.0"]
    return path


def with_partitions(states, sets):
    """Return the states with a partition for each set of names."""
    partitions = [Partition(str(n), tuple(map(address, names))) for n, names in enumerate(sets)]

    def joined(state):
        own = tuple(each for each in partitions if state.location.address in each.members)
        return replace(state, location=replace(state.location, partitions=own))

    return {name: joined(state) for name, state in states.items()}


def hgx(gpus=8, *, vfs=0, partitioning=Partitioning.NONE, per_switch=1):
    """GPUs on NVSwitches, each with a NIC on its PCIe switch. Partitions cut across the nodes."""
    states = {}
    for n in range(gpus):
        node, root, port = 2 * n // gpus, n // per_switch, 2 * (n % per_switch)
        links = [Link(NVLINK, None, 18)]
        states[f"gpu{n}"] = device(
            f"gpu{n}", node, below(root, port), links=links, partitioning=partitioning
        )
        states[f"nic{n}"] = device(f"nic{n}", node, below(root, port + 1), vfs=vfs)
    modules = [f"gpu{n}" for start in (0, 1) for n in range(start, gpus, 2)]
    sizes = {Partitioning.REQUIRED: (1, 2, 4, 8), Partitioning.FOR_LINKS: (gpus,)}
    sets = [modules[n : n + k] for k in sizes.get(partitioning, ()) for n in range(0, gpus, k)]
    return with_partitions(states, sets)


def with_vfs(states, count):
    """Return the states with each NIC as the PCI drivers offer its VFs: a deployable for each."""
    found = {name: state for name, state in states.items() if not name.startswith("nic")}
    for name in states.keys() - found.keys():
        for vf in (f"{name}.{n}" for n in range(count)):
            offer = replace(states[name].deployable.offers[0], positions=(Position(vf),))
            found[vf] = replace(states[name], deployable=Deployable(name=vf, offers=(offer,)))
    return found


def dgx2():
    """Sixteen GPUs on NVSwitches, in pairs below two levels of PCIe switch."""
    links = [Link(NVLINK, None, 6)]
    return {
        f"gpu{n}": device(f"gpu{n}", n // 8, below(n // 4, n // 2 % 2, n % 2), links=links)
        for n in range(16)
    }


def directly_linked(pairs, gpus=8):
    """GPUs and NICs as in `hgx`, with links only between the given pairs: (one, other, count)."""
    states = hgx(gpus, per_switch=2)
    for n in range(gpus):
        links = tuple(Link(NVLINK, address(f"gpu{b}"), count) for a, b, count in pairs if a == n)
        state = states[f"gpu{n}"]
        states[f"gpu{n}"] = replace(state, location=replace(state.location, links=links))
    return states


def cube_mesh():
    """Two fully linked sets of four, and a link from each GPU to one of the other set."""
    quads = [(a, b, 1 + (a ^ b == 3)) for a in range(8) for b in range(a) if a // 4 == b // 4]
    return directly_linked([*quads, *((n, n + 4, 2) for n in range(4))])


def taking(states, *names):
    """Return the states with one more unit in use on each of these devices."""
    states = dict(states)
    for name in names:
        state = states[name]
        offer = state.deployable.offers[0]
        unit = Holding("", offer.at(offer.positions[len(state.held)]), Tenure.OWNED)
        states[name] = replace(state, held=(*state.held, unit))
    return states
