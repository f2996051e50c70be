"""Nothing depends on the order of a JSON object's keys, which MySQL changes."""

import json

import pytest

from accel.db import tables
from tests.support.api import ARQS, function, vgpu

TWO_CLASSES = {"resources:CUSTOM_LOCAL_MEMORY": "1", "resources:FPGA": "2"}


def reversed_keys(value):
    return json.loads(json.dumps(value), object_pairs_hook=lambda pairs: dict(reversed(pairs)))


def reorder_all_keys(rig):
    dump = rig.dump()
    for table, rows in dump.items():
        names = [column.name for column in table.c if column.type is tables.JSON]
        dump[table] = [{**row, **{n: reversed_keys(row[n]) for n in names}} for row in rows]
    rig.restore(dump)


@pytest.mark.short
def test_the_requests_of_a_group_of_two_classes_come_in_one_order(rig, api):
    def classes(profile):
        made = api.expect(201, "POST", ARQS, {"device_profile_name": profile}).json["arqs"]
        stored = {row["uuid"]: row["resource_class"] for row in rig.dump()[tables.arqs]}
        return [stored[each["uuid"]] for each in made]

    profile = api.profile(TWO_CLASSES)
    first = classes(profile)
    reorder_all_keys(rig)

    assert classes(profile) == classes(api.profile(reversed_keys(TWO_CLASSES))) == first


def test_stored_records_in_another_order_are_not_taken_for_changes(rig, api):
    rig.bind(vgpu("simgpu-small"), function("gzip"))
    rig.stop_agent()
    before = [api.all(name) for name in ("history", "vans", "deployables")]

    reorder_all_keys(rig)
    rig.start_agent()

    assert [api.all(name) for name in ("history", "vans", "deployables")] == before
