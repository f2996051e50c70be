"""A large fleet: hosts that agents have really reported and filled, copied by the database."""

import sqlalchemy as sa

from accel.db.tables import capacity_rows, deployables, devices, host_rows, hosts, vans
from accel.sim.cards.intel_fpga import Fpga
from accel.sim.cards.mdev_gpu import Gpu, GpuType
from accel.sim.machine import Machine
from tests.support.api import function, new_uuid, vgpu

FILLS = ("idle", "half full", "nearly full")
BATCH = 100
LAST = "last"
"""The only host with the rare type, and with `inference` loaded. It has the highest id."""

SMALL, LARGE, OTHER = vgpu("simgpu-small"), vgpu("simgpu-large", 2), vgpu("other", 2)
GZIP = {**function("gzip"), "trait:CUSTOM_FPGA_WHOLE_REGION": "required"}
# The profiles, and what a bind must answer.
PROFILES = {
    "any vGPU": ([{"resources:VGPU": "1"}], 202),
    "a trait": ([SMALL], 202),
    "a common function": ([function("gzip")], 202),
    "a rare function": ([function("inference")], 202),
    "a rare type": ([vgpu("rare")], 202),
    "a vGPU and a function": ([SMALL, function("gzip")], 202),
    "a common and a rare type": ([SMALL, vgpu("rare")], 202),
    "refused: no such type": ([vgpu("absent")], 409),
    "refused: too many": ([vgpu("simgpu-small", 5)], 409),
    "refused: not on one host": ([vgpu("other"), vgpu("rare")], 409),
}
# What each template holds.
HELD = {
    "idle": {"gpus": [], "mixed": [], "others": []},
    "half full": {
        "gpus": [LARGE] * 3 + [SMALL],
        "mixed": [LARGE, LARGE, GZIP, function("gzip")],
        "others": [OTHER, OTHER, GZIP, GZIP],
    },
    "nearly full": {
        "gpus": [LARGE] * 8,
        "mixed": [LARGE] * 3 + [vgpu("simgpu-small", 3)] + [GZIP] * 3,
        "others": [OTHER] * 3 + [vgpu("other")] + [GZIP] * 4,
    },
}


def machine(*cards):
    """Return a machine whose cards are each a kind of GPU, or an FPGA with so many VFs.

    Half of the cards are on each NUMA node.
    """
    made = Machine()
    for n, card in enumerate(cards):
        where = {"address": f"0000:{16 + 2 * n:02x}:00.0", "numa_node": n % 2}
        if isinstance(card, int):
            made.fpgas.append(Fpga(total_vfs=card, **where))
        elif card == "simgpu":
            made.gpus.append(Gpu(**where))
        else:
            made.gpus.append(Gpu(types={card: GpuType(card.upper(), 2, 1, 512)}, **where))
    return made


TEMPLATES = {
    "gpus": ["simgpu"] * 8,
    "mixed": ["simgpu"] * 4 + [4] * 4,
    "others": ["other"] * 4 + [1] * 4,
}


def build(rig, size, fill="half full"):
    """Make `size` hosts of eight deployables, rounded down to a multiple of three plus one."""
    for name, cards in TEMPLATES.items():
        rig.start_agent(name, machine(*cards))
        if groups := HELD[fill][name]:
            rig.bind(*groups, hostname=name)
    copy(rig, (size - 1) // len(TEMPLATES) - 1)
    rig.start_agent(LAST, machine("rare", *["simgpu"] * 5, 4, 4))
    rig.release(rig.bind(function("inference"), hostname=LAST))


def copy(rig, times):
    """Add copies of every host, with their VANs. The JSON in them keeps the originals' names."""
    numbers = sa.Table("copies", sa.MetaData(), sa.Column("n", sa.Integer))
    n = numbers.c.n
    parents = {"host_id": hosts, "device_id": devices, "deployable_id": deployables}
    # The ledger's own connections give up on a statement that takes long.
    engine = sa.create_engine(rig.ledger.database.engine.url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        if connection.dialect.name == "mysql":
            connection.exec_driver_sql("SET foreign_key_checks = 0")
        numbers.create(connection)
        connection.execute(numbers.insert(), [{"n": each + 1} for each in range(times)])
        tables = hosts, devices, deployables, capacity_rows, host_rows, vans
        top = {t: connection.scalar(sa.select(sa.func.max(t.c.id))) or 0 for t in tables}

        def copied(table, column):
            digits = sa.cast(n + 10_000_000, sa.String)
            if column.name == "id" or column.name in parents:
                return column + n * top[parents.get(column.name, table)]
            if column.name.endswith("uuid"):
                return digits + sa.func.substr(column, 9, type_=sa.String)
            return digits + "-" + column if column.name in ("name", "node") else column

        for table in tables:
            rows = sa.select(*(copied(table, column) for column in table.c))
            rows = rows.select_from(numbers.join(table, table.c.id <= top[table]))
            for start in range(1, times + 1, BATCH):
                some = rows.where(n.between(start, start + BATCH - 1))
                connection.execute(table.insert().from_select(list(table.c), some))
            if connection.dialect.name == "postgresql" and top[table]:
                sequence = sa.func.pg_get_serial_sequence(table.name, "id")
                connection.execute(sa.select(sa.func.setval(sequence, sa.func.max(table.c.id))))
                connection.exec_driver_sql(f"ANALYZE {table.name}")
        numbers.drop(connection)


def try_bind(rig, profile):
    body = {"instance_uuid": new_uuid(), "device_profile_name": profile}
    return rig.api.send("POST", "/v2/bindings", body)


def undo(rig, reply):
    """Release a bind and delete its VANs: a copied host has no agent to clean them."""
    if reply.status == 202:
        rig.api.release(reply.json)
        theirs = vans.c.instance_uuid == reply.json["instance_uuid"]
        with rig.ledger.database.engine.begin() as connection:
            connection.execute(vans.delete().where(theirs))
    rig.messages.clear()
