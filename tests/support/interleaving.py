"""Has another transaction commit between two statements of the one under test."""

from contextlib import contextmanager

import sqlalchemy as sa

LOCKING = ("BEGIN IMMEDIATE", "FOR UPDATE", "INSERT ", "UPDATE ", "DELETE ")


@contextmanager
def before_statement(rig, number, act, *, locks=LOCKING):
    """Run `act` before a statement, counting from 0; not after one that locks, as it would hang."""
    seen = []

    def note(_connection, _cursor, statement, *_rest):
        due = len(seen) == number and not any(word in each for each in seen for word in locks)
        seen.append(statement)
        if due and statement != LOCKING[0]:  # SQLite's writer has its turn by then.
            act()

    sa.event.listen(rig.ledger.database.engine, "before_cursor_execute", note)
    try:
        yield
    finally:
        sa.event.remove(rig.ledger.database.engine, "before_cursor_execute", note)
