"""Keeps transactions correct when a Galera cluster takes writes on several nodes.

The ledger orders its transactions with `SELECT ... FOR UPDATE`, and such a lock holds on one node
only: Galera compares just the rows that transactions write. So each transaction ends by writing
one common row, and starts again if another node has committed since it began. Transactions on the
same node still run side by side, and wait for each other only to commit.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from accel.db.database import Raced
from accel.db.server_engine import IS_GALERA
from accel.db.tables import last_commit

THIS_NODE = sa.literal_column("CONCAT_WS(' ', @@hostname, @@port, @@wsrep_node_address)", sa.Text)
LAST = last_commit.c
LAST_ELSEWHERE = sa.case((LAST.node == THIS_NODE, LAST.serial_elsewhere), else_=LAST.serial)
READ_SERIAL = sa.select(LAST.serial)
FIRST_COMMIT = last_commit.insert().values(id=1, node=THIS_NODE, serial=1, serial_elsewhere=0)
NEXT_COMMIT = (
    last_commit.update()
    .where(LAST.id == 1, sa.bindparam("began_at") >= LAST_ELSEWHERE)
    # MariaDB assigns from left to right, and later expressions see the new values.
    .ordered_values(
        (LAST.serial_elsewhere, LAST_ELSEWHERE),
        (LAST.serial, LAST.serial + 1),
        (LAST.node, THIS_NODE),
    )
)


@contextmanager
def excluding_other_nodes(connection: sa.Connection) -> Iterator[None]:
    """Raise Raced if the block wrote anything while another node committed.

    A commit that has not reached this node yet makes Galera refuse ours, as a deadlock.
    """
    if not connection.info.get(IS_GALERA):
        yield
        return
    began_at, wrote = connection.scalar(READ_SERIAL), False

    @sa.event.listens_for(connection, "after_execute", named=True)
    def note_write(clauseelement: sa.Executable, result: Any, **_: object) -> None:
        nonlocal wrote
        wrote |= clauseelement.is_insert or (clauseelement.is_dml and result.rowcount != 0)

    yield
    if not wrote:
        return
    if began_at is None:
        connection.execute(FIRST_COMMIT)
    elif not connection.execute(NEXT_COMMIT, {"began_at": began_at}).rowcount:
        raise Raced
