"""Simulated NVIDIA cards of each kind, and the ways in which tests drive them."""

from contextlib import closing, contextmanager

from accel.drivers import Unit
from accel.drivers.contract.nvml import VgpuType
from accel.model.scheduling import fit
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.nvidia_models import PROFILES
from accel.sim.machine import Machine
from accel.sim.pci_bus import Function
from tests.support.api import new_uuid
from tests.support.benches import simulated_bench
from tests.support.rig import Rig

CARD, OTHER = "0000:41:00.0", "0000:42:00.0"
WHOLE = {"resources:PGPU": "1"}
CONTAINER = {**WHOLE, "accel:attach_target": "container"}
BACKED = (
    VgpuType(474, "GRID A100-1-5C", 5120, 7, 1, 19),
    VgpuType(476, "GRID A100-3-20C", 20480, 2, 1, 9),
    VgpuType(472, "GRID A100-20C", 20480, 2, 1),
)


def gpu(model, **fields):
    return NvidiaGpu(address=CARD, model=model, **fields)


def with_audio(address=CARD, **fields):
    audio = Function(address=f"{address[:-1]}1", driver="snd_hda_intel", group=address)
    return NvidiaGpu(address=address, product="1eb8", group=address, audio=audio, **fields)


def vgpu_card(interface, address=CARD, **fields):
    return NvidiaGpu(address=address, interface=interface, **fields)


def mig_card(interface=None, **fields):
    """With an interface its instances are behind vGPUs, and without one they are device nodes."""
    fields = {"product": "20f1", "types": BACKED, "profiles": PROFILES, **fields}
    return NvidiaGpu(address=CARD, interface=interface, **fields)


def mig(name, amount=1):
    return {"resources:CUSTOM_MIG": str(amount), f"trait:CUSTOM_MIG_{name}": "required"}


@contextmanager
def running(directory, *cards, config="", **machine):
    drivers = "[agent]\nenabled_drivers = nvidia_gpu_driver, mdev_driver\n"
    with closing(Rig(directory, config=drivers + config)) as rig:
        rig.start_agent(machine=Machine(nvidia=list(cards), **machine))
        yield rig


def bench(directory, *cards, config="", **machine):
    machine = Machine(nvidia=list(cards), **machine)
    return simulated_bench(directory, "nvidia_gpu_driver", machine, CARD, config)


def reasons(bench, address=CARD):
    return {each.offer.name: each.reason for each in shape(bench, address).not_offered}


def change(rig, **fields):
    with rig.hardware["one"].machine() as machine:
        vars(machine.nvidia[0]).update(fields)


def card_of(rig, number=0):
    with rig.hardware["one"].machine() as machine:
        return machine.nvidia[number]


def shape(bench, address=CARD):
    return bench.driver.inspect(address, (), None).deployables[0]


def free(bench, address=CARD):
    part = shape(bench, address)
    return {offer.name: fit.free_units(part, (), offer) for offer in part.offers}


def first_unit(bench, name):
    offer = shape(bench).offer(name)
    return Unit(uuid=new_uuid(), deployable="", place=offer.at(next(iter(offer.positions), None)))
