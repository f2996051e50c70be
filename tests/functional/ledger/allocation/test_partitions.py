"""Every claim on a partitioned host is exactly one partition, whoever makes it."""

from collections import Counter

import pytest

from accel.db import tables
from tests.support import gpu_fleet
from tests.support.api import ARQS, bind_patch, new_uuid
from tests.support.gpu_fleet import gpu_address, gpus, nics
from tests.support.rig import Rig


@pytest.fixture
def rig(tmp_path):
    """One host of four GPUs, whose partitions are 0-3, 0-1, 2-3 and each alone."""
    made = Rig(tmp_path)
    gpu_fleet.report(made, "one", gpu_fleet.server(["h100"] * 4, "partitioned"))
    yield made
    made.close()


def bind(rig, *groups, **fields):
    reply = rig.api.try_bind(*groups, **fields)
    assert reply.status == 202, reply.body
    return reply.json


def partitions(rig, instance):
    """Return the partition of each of the instance's units, as their agent was told."""
    units = (row["unit"] for row in rig.dump()[tables.vans] if row["instance_uuid"] == instance)
    return [(each.get("partition") or {}).get("name") for each in units]


def patch(rig, *numbers):
    instance, arqs = new_uuid(), rig.api.arqs(gpus(len(numbers)))
    patches = [bind_patch(rig.api.deployable(gpu_address(n)), instance) for n in numbers]
    return instance, rig.api.send("PATCH", ARQS, dict(zip(arqs, patches, strict=True)))


def test_a_binding_is_a_partition_and_its_nics_are_no_part_of_it(rig):
    bind(rig, gpus())
    instance = bind(rig, gpus(2), nics(2))["instance_uuid"]
    assert Counter(partitions(rig, instance)) == {"2-2": 2, None: 2}


def test_a_size_that_no_partition_has_is_refused_with_those_that_would_do(rig):
    reply = rig.api.try_bind(gpus(3))
    reason = "no host has 3 free GPUs on one NVLink partition: ask for 1, 2 or 4"
    assert reply.json["reasons"] == [reason]


def test_free_gpus_of_different_partitions_are_refused(rig):
    for number in (0, 3):
        bind(rig, gpus(), deployable_uuid=rig.api.deployable(gpu_address(number))["uuid"])
    reply = rig.api.try_bind(gpus(2))
    assert reply.json["reasons"] == ["no host has 2 free GPUs on one NVLink partition"]


def test_nova_gets_a_partition_or_is_told_of_one(rig):
    _, reply = patch(rig, 1, 2)
    assert reply.status == 409
    assert f"{gpu_address(0)}, {gpu_address(1)} would do" in reply.fault

    instance, reply = patch(rig, 3, 2)
    assert (reply.status, partitions(rig, instance)) == (202, ["2-2", "2-2"])


def test_a_partition_cannot_grow_but_its_instance_can_have_nics_and_a_new_one(rig):
    first = bind(rig, gpus(2))
    same = {"instance_uuid": first["instance_uuid"]}

    assert "bind all its GPUs with one profile" in rig.api.try_bind(gpus(2), **same).fault
    assert bind(rig, nics(), **same)["vans"][0]["deployable_name"].endswith(
        gpu_fleet.nic_address(0)
    )
    rig.api.release(first)
    bind(rig, gpus(4), **same)
    assert partitions(rig, first["instance_uuid"])[-4:] == ["4-0"] * 4


def test_a_move_within_the_host_takes_another_partition(rig):
    old = bind(rig, gpus(2))
    bind(rig, gpus(2), instance_uuid=old["instance_uuid"], replaces=old["uuid"], hostname="one")
    assert partitions(rig, old["instance_uuid"]) == ["2-0", "2-0", "2-2", "2-2"]


def test_a_member_that_is_released_alone_goes_to_nobody_until_the_rest_do(rig):
    binding = bind(rig, gpus(4))
    rig.api.expect(204, "DELETE", f"/v2/vans/{binding['vans'][0]['uuid']}")

    why = "it is in partition 4-0, whose other devices are still in use"
    assert why in rig.api.try_bind(gpus()).fault
    assert why in patch(rig, 0)[1].fault
    rig.api.release(binding)
    bind(rig, gpus())


def test_the_units_of_a_partition_are_adopted_by_one_instance(rig):
    binding = bind(rig, gpus(2))
    backup = rig.dump()
    # As after a restore: the units are there, and nobody has them.
    unowned = {"instance_uuid": None, "arq_uuid": None, "state": "Ready"}
    for table, rows in backup.items():
        if table in (tables.arqs, tables.bindings):
            backup[table] = []
        elif table is tables.vans:
            backup[table] = [{**row, **unowned} for row in rows]
    rig.restore(backup)
    body = {"device_profile_name": rig.api.profile(gpus()), "project_id": "tenant"}

    def adopt(number, instance):
        vans = [binding["vans"][number]["uuid"]]
        return rig.api.send(
            "POST", "/v2/adoptions", {**body, "van_uuids": vans, "instance_uuid": instance}
        )

    owner = new_uuid()
    assert adopt(0, owner).status == 200
    assert "must go to one instance" in adopt(1, new_uuid()).fault
    assert adopt(1, owner).status == 200
    assert partitions(rig, owner) == ["2-0", "2-0"]
