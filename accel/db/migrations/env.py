"""Alembic runs this file, on the connection that `accel.db.schema` gives it."""

from alembic import context

from accel.db.tables import metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table="accel_version",
    render_as_batch=True,
)
with context.begin_transaction():
    context.run_migrations()
