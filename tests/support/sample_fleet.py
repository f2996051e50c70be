"""A small fleet of simulated cards with something of everything on it, for the map."""

import uuid
from types import SimpleNamespace

from accel.db.tables import hosts
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.nvidia_models import PROFILES
from accel.sim.machine import Machine
from tests.support.api import function, vgpu
from tests.support.fleet import machine

CONFIG = "enabled_drivers = mdev_driver, intel_fpga_driver, nvidia_gpu_driver\n"
SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")
# Those of the cards that `machine` makes.
FIRST, SECOND, THIRD, FOURTH, FIFTH = (f"0000:{16 + 2 * n:02x}:00.0" for n in range(5))


def mig(name, amount=1):
    return {"resources:CUSTOM_MIG": str(amount), f"trait:CUSTOM_MIG_{name}": "required"}


def as_role(api, role, project="vision"):
    return api.with_headers({"X-Roles": role, "X-Project-Id": project})


def rename_silent(rig, name):
    """Stop the only agent and rename its host in the database, where odd names can get in."""
    rig.stop_agent()
    rig.seconds += 120
    with rig.ledger.database.engine.begin() as connection:
        connection.execute(hosts.update().values(name=name))


def bind(rig, host, address, group, project="vision", profile=None):
    """Claim; the agent works only once the rig settles."""
    fields = {"device_profile_name": profile} if profile else {}
    card = rig.api.deployable(f"{host}_{address}")["uuid"]
    reply = as_role(rig.api, "admin", project).try_bind(group, deployable_uuid=card, **fields)
    assert reply.status == 202, reply.body
    return reply.json


def build(rig):
    """Returns the bindings that tests look for. The rig must not be settled afterwards."""
    profiles = tuple(each for each in PROFILES if each.name in ("1g.5gb", "3g.20gb"))
    sliced = [
        NvidiaGpu(address=address, model="a100", profiles=profiles, mig=True)
        for address in (FIRST, SECOND, THIRD)
    ]
    gpus = ["simgpu"] * 6
    machines = {
        "fpga-01": machine(4, 4, 4, 1, 1),
        "gpu-01": machine(*gpus),
        "gpu-02": machine(*gpus),
        "gpu-03": machine(*gpus[:3]),
        "mig-01": Machine(nvidia=sliced),
        "mixed-01": machine("simgpu", "simgpu", 4),
    }
    for name, cards in machines.items():
        rig.start_agent(name, cards)
    rig.api.expect(201, "POST", "/v2/device_profiles", [{"name": "render", "groups": [LARGE]}])
    made = SimpleNamespace(
        ours=bind(rig, "gpu-01", FIRST, LARGE, profile="render"),
        theirs=bind(rig, "fpga-01", FIRST, function("crypto", 3), "payments"),
        quarantined=bind(rig, "fpga-01", SECOND, function("gzip"), "payments"),
        withheld=bind(rig, "gpu-02", SECOND, SMALL),
        lost=bind(rig, "gpu-02", FOURTH, LARGE, "payments"),
        releasing=bind(rig, "gpu-01", THIRD, SMALL),
    )
    for host, address, group in [
        ("fpga-01", SECOND, function("gzip", 2)),
        ("fpga-01", FOURTH, function("inference")),
        ("gpu-01", SECOND, vgpu("simgpu-small", 4)),
        ("gpu-01", THIRD, vgpu("simgpu-small", 2)),
        ("gpu-01", FOURTH, vgpu("simgpu-large", 2)),
        ("gpu-02", FIRST, vgpu("simgpu-small", 3)),
        ("gpu-02", SECOND, SMALL),
        ("gpu-03", FIRST, vgpu("simgpu-small", 2)),
        ("mig-01", FIRST, mig("3G_20GB")),
        ("mig-01", FIRST, mig("1G_5GB", 2)),
        ("mig-01", SECOND, mig("1G_5GB", 5)),
        ("mixed-01", FIRST, LARGE),
    ]:
        bind(rig, host, address, group)
    rig.settle()
    _break_things(rig, made)
    rig.api.release(made.releasing)
    made.preparing = bind(rig, "fpga-01", THIRD, function("gzip", 2))
    return made


def _break_things(rig, made):
    with rig.hardware["gpu-01"].fault("*/create", "fail"):
        made.failed = bind(rig, "gpu-01", FIFTH, SMALL, "payments")
        rig.settle()
    with rig.hardware["fpga-01"].machine() as cards:
        cards.faults[f"*{SECOND[:-1]}1/reset"] = "fail"
    with rig.hardware["gpu-02"].machine() as cards:
        cards.opened.append(made.withheld["vans"][0]["uuid"])
        cards.gpus[2].mdevs[str(uuid.uuid4())] = "simgpu-small"
        cards.gpus[3].present, cards.gpus[3].mdevs = False, {}
    for binding in (made.quarantined, made.withheld):
        rig.release(binding)
    card = rig.api.deployable(f"mixed-01_{THIRD}")["device_uuid"]
    rig.api.expect(204, "POST", f"/v2/devices/{card}/disable")
    rig.stop_agent("gpu-03")
    rig.advance(120, step=60)
    rig.api.expect(204, "POST", "/v2/hosts/mixed-01/drain", {"reason": "new firmware"})
