"""What makes a ledger whole, judged from its rows."""

import json
from collections import Counter
from contextlib import closing

from accel.db import tables
from accel.model.profiles import parse_groups
from accel.model.states import WANTED

AT_REST = ("Ready", "Released")


def rows(rig):
    """As the driver gives them: `rig.dump` would take longer than the request did."""
    found = {}
    with (
        rig.ledger.database.reading() as connection,
        connection.begin(),  # Or nothing would end the transaction that the cursor begins.
        closing(connection.connection.cursor()) as cursor,
    ):
        for table in tables.metadata.tables:
            cursor.execute(f"SELECT * FROM {table} ORDER BY id")
            names = [column[0] for column in cursor.description]
            found[table.removeprefix("accel_")] = [
                dict(zip(names, row, strict=True)) for row in cursor.fetchall()
            ]
    return found


def live_bindings(ledger):
    """A released binding stays as a record, without requests."""
    return [binding for binding in ledger["bindings"] if binding["state"] != "Released"]


def check_whole(ledger):
    vans = {van["uuid"]: van for van in ledger["vans"]}
    arqs = {arq["uuid"]: arq for arq in ledger["arqs"]}
    deployables = {row["id"]: row for row in ledger["deployables"]}
    for arq in arqs.values():
        holds = arq["state"] in ("BindStarted", "Bound")
        assert holds == bool(arq["van_uuid"]), arq
        if holds:
            van = vans[arq["van_uuid"]]
            assert van["state"] in WANTED, (arq, van)
            assert (van["arq_uuid"], van["instance_uuid"]) == (arq["uuid"], arq["instance_uuid"])
            assert deployables[van["deployable_id"]]["rp_uuid"] == arq["rp_uuid"], (arq, van)
            assert None not in (arq["instance_uuid"], arq["hostname"], arq["slot"]), arq
    for van in vans.values():
        if van["state"] in WANTED and van["arq_uuid"]:
            assert arqs[van["arq_uuid"]]["van_uuid"] == van["uuid"], van
        if van["state"] not in AT_REST:
            assert deployables[van["deployable_id"]]["due_at"], f"nobody will see to {van}"
    named = {arq["binding_uuid"] for arq in arqs.values()} - {None}
    # One that has never left the queue has no host, and no requests.
    assert named == {binding["uuid"] for binding in live_bindings(ledger) if binding["hostname"]}
    running = Counter(row["van_uuid"] for row in ledger["usage"] if row["ended"] is None)
    owned = (van for van in vans.values() if van["state"] in WANTED and van["instance_uuid"])
    assert running == Counter(van["uuid"] for van in owned)


def check_made_whole(before, after):
    """One request makes all of a profile's ARQs, or none."""
    old = {arq["uuid"] for arq in before["arqs"]}
    new = [arq for arq in after["arqs"] if arq["uuid"] not in old]
    groups = {profile["id"]: profile["groups"] for profile in after["profiles"]}
    made = Counter((arq["profile_id"], arq["binding_uuid"]) for arq in new)
    for (profile, _), count in made.items():
        stored = groups[profile]
        parsed = parse_groups(json.loads(stored) if isinstance(stored, str) else stored)
        assert count == sum(len(group.classes()) for group in parsed), new
